"""Calls into users' code, which may be sync or async, may fail, and may never return."""

import asyncio
import ctypes
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from apprentice.agents import deadlines
from apprentice.errors import GraderFailed, InfrastructureError, Refusal, UserError

RETRY_DELAYS = (0.5, 2.0)
"""Seconds before each new attempt after an `InfrastructureError`."""

LONGEST_RETRY_AFTER = 600.0


class _Worker:
    """A daemon thread for sync code. A pool's threads would keep a hung process from exiting."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self.jobs = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()

    def _work(self) -> None:
        while job := self.jobs.get():
            future, function = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except (SystemExit, KeyboardInterrupt, StopIteration) as error:
                    # asyncio cannot carry these
                    future.set_exception(RuntimeError(f"raised {error!r}"))
                except BaseException as error:
                    future.set_exception(error)


class EndsEpisode(BaseException):
    """Like a cancellation it is no `Exception`, or an agent's retry loop would spin on it."""


class Blocked(BaseException):
    """Raised in async code that holds up the event loop. A retry loop must not swallow it."""


def raise_in(thread: threading.Thread, error: type[BaseException]) -> None:
    """It arrives with the thread's next line of Python."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(error)
    )


@dataclass
class _Scope:
    timeout: float | None = None
    idle: list[_Worker] = field(default_factory=list)
    closed: bool = False


_scope: ContextVar[_Scope] = ContextVar("scope")


@contextmanager
def episode_scope(timeout: float) -> Iterator[None]:
    """Set the deadline of tools and graders, and keep an episode's sync code on one thread.

    SQLite connections and browsers work only on the thread that made them.
    """
    scope = _Scope(timeout)
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)
        scope.closed = True
        for worker in scope.idle:
            worker.jobs.put(None)


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a sync or async function without blocking other episodes."""
    try:
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        result = await _on_thread(partial(function, *args, **kwargs))
        return await result if inspect.isawaitable(result) else result
    except Blocked as error:
        raise TimeoutError("it ran for too long without awaiting anything") from error
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("something that it waited for was cancelled") from error
    except (Exception, EndsEpisode, GeneratorExit):
        raise
    except BaseException as error:  # such as an exit, or a failing `pytest.raises`
        if isinstance(error, BaseExceptionGroup) and not error.split((Exception, EndsEpisode))[1]:
            raise
        raise RuntimeError(f"raised {error!r}") from error


async def _on_thread(function: Callable[[], Any]) -> Any:
    scope = _scope.get(_Scope(closed=True))
    worker = scope.idle.pop() if scope.idle else _Worker()
    future: Future[Any] = Future()
    own = deadlines.running.get()

    def job() -> Any:
        deadlines.running.set(own)
        return function()

    worker.jobs.put((future, job))
    try:
        return await asyncio.wrap_future(future)
    finally:
        if future.done() and not scope.closed:
            scope.idle.append(worker)
        else:
            worker.jobs.put(None)
            if future.running():  # if it spins, it holds the GIL and slows the rest of the run
                raise_in(worker.thread, SystemExit)


async def call_once(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call it within `tool_timeout`."""
    timeout = _scope.get(_Scope()).timeout
    try:
        async with deadlines.Deadline(timeout) as deadline:
            return await call(function, *args, **kwargs)
    except TimeoutError:
        if deadline.expired():
            raise TimeoutError(f"no result within {timeout:g} seconds") from None
        raise


async def call_with_retries(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For what is safe to run twice: as `call_once`, and again after an outage."""
    return await with_retries(lambda: call_once(function, *args, **kwargs), RETRY_DELAYS)


async def with_retries[T](attempt: Callable[[], Awaitable[T]], delays: Sequence[float | None]) -> T:
    """After an outage it waits for the next delay, or for as long as the service asks.

    With a delay of None, it tries again only if the service has named a time.
    """
    for delay in delays:
        try:
            return await attempt()
        except InfrastructureError as error:
            waits = [seconds for seconds in (delay, error.retry_after) if seconds is not None]
            if isinstance(error, Refusal) or not waits or max(waits) > LONGEST_RETRY_AFTER:
                raise
            with deadlines.waiting():
                await asyncio.sleep(max(waits))
    return await attempt()


async def grade(grader: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A grader that raises gets a second try, which tells a passing fault from a bad answer."""
    for is_last in (False, True):
        try:
            return await call_with_retries(grader, *args, **kwargs)
        except (InfrastructureError, TimeoutError, UserError):
            raise
        except Exception as error:
            if is_last:
                raise GraderFailed(f"{type(error).__name__}: {error}") from error
