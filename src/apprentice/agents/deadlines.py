"""Time limits that count only an episode's own work."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Self

running: ContextVar[tuple[Deadline, ...]] = ContextVar("deadlines", default=())


class Deadline:
    """An `asyncio.timeout` that stands still while the code inside it is `waiting`."""

    def __init__(self, seconds: float | None):
        self._timeout, self._loop = asyncio.timeout(seconds), asyncio.get_running_loop()
        self._left, self._waiters, self._is_over = seconds, 0, False

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._token = running.set((*running.get(), self))
        return self

    async def __aexit__(self, *failure: Any) -> None:
        self._is_over = True
        running.reset(self._token)
        await self._timeout.__aexit__(*failure)

    def expired(self) -> bool:
        return self._timeout.expired()

    def count_waiters(self, more: int) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # an abandoned thread may outlive the loop
            self._loop.call_soon_threadsafe(self._count, more)

    def _count(self, more: int) -> None:
        self._waiters += more
        if self._left is None or self._is_over or self.expired():
            return
        if (when := self._timeout.when()) is not None:
            self._left = when - self._loop.time()
        self._timeout.reschedule(None if self._waiters else self._loop.time() + self._left)


@contextmanager
def waiting() -> Iterator[None]:
    """Stop this episode's clocks, in sync or async code, while it queues behind others."""
    deadlines = running.get()
    for deadline in deadlines:
        deadline.count_waiters(1)
    try:
        yield
    finally:
        for deadline in deadlines:
            deadline.count_waiters(-1)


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
