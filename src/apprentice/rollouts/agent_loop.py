"""The event loop that agents run on, in a thread of its own.

The calling thread runs the model. So a slow tool stalls nobody, a notebook's loop is left alone,
and Ctrl-C reaches the caller.
"""

import asyncio
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any

from apprentice.agents.calling import Blocked, raise_in
from apprentice.errors import UserError
from apprentice.settings import Settings

_CLEAN_UP_SECONDS = 10.0
_TICK = 0.1
_SHORTEST_BLOCK = 3.0
"""In seconds. Our own work on the loop, such as a template's first use, can take almost this."""


class AgentLoop:
    """One loop for a whole run, since users' async clients are tied to the loop that made them."""

    def __init__(self, settings: Settings) -> None:
        self.loop = asyncio.new_event_loop()
        shortest = min(settings.tool_timeout, settings.episode_timeout)
        self._interrupt_after = max(_SHORTEST_BLOCK, shortest)
        self._give_up_after = max(2 * self._interrupt_after, settings.episode_timeout)
        # Its clock leaves out the time that one episode blocked it, or all would seem late.
        self._lost = 0.0
        self.loop.time = lambda: time.monotonic() - self._lost  # type: ignore[method-assign]
        self._results: set[Future[Any]] = set()
        self._failure: UserError | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run_forever, daemon=True)
        self._thread.start()
        self._watchdog = threading.Thread(target=self._watch, daemon=True)
        self._watchdog.start()

    def run[T](
        self,
        work: Coroutine[Any, Any, T],
        meanwhile: Callable[[Future[T]], None] = lambda until: None,
    ) -> T:
        meanwhile(future := self.submit(work))
        return future.result()

    def submit[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        self._results.add(future := asyncio.run_coroutine_threadsafe(work, self.loop))
        future.add_done_callback(self._results.discard)
        if self._failure:
            raise self._failure
        return future

    def close(self) -> None:
        """Cancel what still runs, and give environments a moment to close."""

        async def cancel_all() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                if not task.cancelling():
                    task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        if self._watchdog.is_alive():
            wait([asyncio.run_coroutine_threadsafe(cancel_all(), self.loop)], _CLEAN_UP_SECONDS)
        self._closed.set()
        self._watchdog.join()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(1)
        with suppress(RuntimeError):  # an agent still blocks it
            self.loop.close()

    def _run_forever(self) -> None:
        """asyncio lets a task's exit end the loop, though the task has it as its result too."""
        while True:
            with suppress(SystemExit, KeyboardInterrupt):
                return self.loop.run_forever()

    def _watch(self) -> None:
        """No deadline can reach async code that never awaits, so it is interrupted from outside."""
        while not self._closed.wait(_TICK):
            answered, holder, ticks = threading.Event(), None, 0
            self.loop.call_soon_threadsafe(answered.set)
            patience = round(self._interrupt_after / _TICK)
            while not (answered.wait(_TICK) or self._closed.is_set()):
                # Counted in ticks, so that a machine that slept is not taken for a hang.
                running = asyncio.current_task(self.loop)
                holder, ticks = running, ticks + 1 if running is holder else 1
                if ticks * _TICK > self._give_up_after:
                    return self._give_up()
                if ticks >= patience:
                    self._lost += _TICK * (patience + 2 if ticks == patience else 1)
                if ticks == patience and holder:
                    raise_in(self._thread, Blocked)

    def _give_up(self) -> None:
        frame = sys._current_frames().get(self._thread.ident or 0)
        place = "".join(traceback.format_stack(frame, 6)) if frame else ""
        message = (
            f"Async code has blocked every episode for {self._give_up_after:g} seconds, here:\n"
            f"{place}Await what it waits for, or make it a plain function, which gets a thread."
        )
        self._failure = UserError(message)
        for result in list(self._results):
            with suppress(InvalidStateError):
                result.set_exception(self._failure)
