"""Things that are costly to make, such as browser pages, lent to one episode at a time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from weakref import WeakKeyDictionary

from apprentice.agents import deadlines
from apprentice.agents.calling import call_with_retries
from apprentice.agents.policy import LimitReached

_borrowers: list[object] = []
"""For each loan from any pool, the deadline of the episode that has it."""


class Pool[T]:
    """At most `size` exist. One that was out during an exception is closed, and made anew."""

    def __init__(
        self, make: Callable[[], T | Awaitable[T]], size: int, close: Callable[[T], object]
    ):
        self._make, self._size, self._close = make, size, close
        self._idle: list[T] = []
        # A pool may outlive a run, and a semaphore belongs to one run's loop.
        self._places: WeakKeyDictionary[object, asyncio.Semaphore] = WeakKeyDictionary()

    @asynccontextmanager
    async def borrowed(self) -> AsyncIterator[T]:
        async with self._place():
            item: T = self._idle.pop() if self._idle else await call_with_retries(self._make)
            try:
                yield item
            except LimitReached:  # an ordinary end of an episode
                self._idle.append(item)
                raise
            except BaseException:
                with suppress(Exception):  # the first failure is the one to report
                    await call_with_retries(self._close, item)
                raise
            self._idle.append(item)

    @asynccontextmanager
    async def _place(self) -> AsyncIterator[None]:
        places = self._places.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self._size))
        episode = deadlines.running.get()[:1]
        # Episodes that want a second loan may wait for each other. Only a deadline ends that.
        with nullcontext() if episode in _borrowers else deadlines.waiting():
            await places.acquire()
        _borrowers.append(episode)
        try:
            yield
        finally:
            _borrowers.remove(episode)
            places.release()
