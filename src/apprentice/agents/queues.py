"""Taking turns at something that episodes share, such as a core or a helper process."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from apprentice.agents.deadlines import waiting


@contextmanager
def in_turn(lock: threading.Lock | threading.Semaphore) -> Iterator[None]:
    """Hold the lock. The time in its queue is others' work, and counts against no deadline."""
    if not lock.acquire(blocking=False):
        with waiting():
            while not lock.acquire(timeout=0.05):  # in short waits, between which it can be stopped
                pass
    try:
        yield
    finally:
        lock.release()
