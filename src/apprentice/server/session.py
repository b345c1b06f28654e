"""One episode's requests, as steps. It runs on the agents' loop."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass
from functools import cache

from apprentice.agents.policy import LimitReached, Policy
from apprentice.core.seeds import digest
from apprentice.episode import Ending
from apprentice.errors import StopRun, first_line
from apprentice.server.protocols.chat_completions import Answer, ChatRequest, answer_with
from apprentice.server.web import ApiError

log = logging.getLogger(__name__)

_FREE_DISCONNECTS = 8
"""Beyond these they use up turns, or a client that always gives up would never end."""


@dataclass(frozen=True)
class Attempt:
    """What a request's headers say about whether it has been sent before."""

    idempotency_key: str | None = None
    is_retry: bool = False


class Session:
    def __init__(self, policy: Policy):
        self.policy = policy
        self.limit: LimitReached | None = None
        self.failure: Exception | None = None
        self.refusal: ApiError | None = None
        """Why the last request to the policy was not taken."""
        self._work: dict[asyncio.Task[Answer], int] = {}
        """Each with the number of questions that the expert had been asked before it."""
        self._latest: dict[str, asyncio.Task[Answer]] = {}
        self._waiters: Counter[asyncio.Task[Answer]] = Counter()
        self._abandoned: Counter[str] = Counter()
        self._disconnects = 0
        self._is_closed = False

    async def answer(self, asked: ChatRequest, attempt: Attempt) -> Answer:
        """A retry gets the reply that was recorded. An equal request without the mark is new."""
        if self._is_closed:
            raise ApiError(404, "This episode has ended.")
        key = attempt.idempotency_key or digest(asked.model_dump_json())
        is_repeat = bool(attempt.idempotency_key or attempt.is_retry) and key in self._latest
        if not is_repeat or self._abandoned[key]:
            self._abandoned[key] -= is_repeat
            self._latest[key] = asyncio.create_task(self._act(asked))
            self._work[self._latest[key]] = len(self.policy.episode.consultations)
        work = self._latest[key]
        self._waiters[work] += 1
        try:
            return await asyncio.shield(work)
        finally:
            self._waiters[work] -= 1
            # A reply that nobody saw is no step. Asking the expert already is, so a retry joins it.
            has_asked = len(self.policy.episode.consultations) > self._work[work]
            if not (self._waiters[work] or has_asked) and work.cancel():
                self._abandoned[key] += 1

    def fail(self, error: Exception) -> None:
        """The episode ends with it, even if the agent swallows the error that it is sent."""
        if not isinstance(self.failure, StopRun):
            self.failure = error

    def close(self) -> None:
        self._is_closed = True
        for work in self._work:
            work.cancel()

    async def _act(self, asked: ChatRequest) -> Answer:
        try:
            answer = await answer_with(self.policy, asked)
        except asyncio.CancelledError:
            self._disconnects += 1
            self.policy.turns_left += self._disconnects <= _FREE_DISCONNECTS
            raise
        except LimitReached as limit:
            self.limit = limit
            code = (
                "context_length_exceeded" if limit.ending is Ending.OUT_OF_CONTEXT else "max_turns"
            )
            raise ApiError(400, f"The episode is {limit}.".replace("_", " "), code) from None
        except ApiError as error:
            self.refusal = error
            raise
        except Exception as error:
            self.fail(error)
            raise ApiError(500, first_line(error)) from None
        self.refusal = None
        if self.policy.turns_left:
            self.limit = None  # the agent has shortened its history, and goes on
        return answer


def overruled(asked: ChatRequest) -> list[str]:
    """Settings under which replies would not come from the distribution that is trained."""
    given = {
        "temperature": asked.temperature is not None,
        "top_p": asked.top_p not in (None, 1),
        "seed": asked.seed is not None,
    }
    names = [name for name, is_given in given.items() if is_given] + asked.penalties()
    for name in names:
        _say_once(name)
    return names


@cache
def _say_once(name: str) -> None:
    log.warning(
        "The agent's requests set %s, which would bias training, so it is not applied. "
        "The recipe's temperature, eval_temperature and seed decide how replies are sampled.",
        name,
    )
