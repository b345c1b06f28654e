"""Ctrl-C waits while the weights and their records change, so that what is saved is whole."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from apprentice.errors import WorkerLost

log = logging.getLogger(__name__)


class Interrupts:
    def __init__(self) -> None:
        self._is_whole = True

    @contextmanager
    def saving(self, save: Callable[[], None]) -> Iterator[None]:
        """Save when stopped by anything but the loss of the weights."""
        try:
            yield
        except WorkerLost:
            raise
        except BaseException:
            if self._is_whole:
                save()
            raise

    @contextmanager
    def held(self) -> Iterator[None]:
        """A first interrupt takes effect after the block, and a second at once."""
        waiting = False

        def hold(*_: object) -> None:
            nonlocal waiting
            if waiting:
                raise KeyboardInterrupt
            waiting = True
            log.warning("Stopping after this step, to save it. Ctrl-C again stops at once.")

        # Only the main thread gets signals, and a program's own handlers are left alone.
        is_main = threading.current_thread() is threading.main_thread()
        signals = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        ours = [s for s in signals if signal.getsignal(s) is signal.default_int_handler]
        try:
            for number in ours:
                signal.signal(number, hold)
            self._is_whole = False
            yield
            self._is_whole = True
        except WorkerLost:
            if not waiting:  # or else the same signal has ended the learners
                raise
        finally:
            for number in ours:
                signal.signal(number, signal.default_int_handler)
        if waiting:
            raise KeyboardInterrupt
