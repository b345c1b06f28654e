"""One episode's requests, as steps. It runs on the agents' loop."""

import asyncio
import logging
from collections import Counter
from functools import cache

from apprentice.agents.policy import LimitReached, Policy, PromptTooLong
from apprentice.episode import Ending
from apprentice.errors import StopRun, UserError, first_line
from apprentice.server.neutral import Answer, ModelRequest, answer_with
from apprentice.server.web import ApiError

log = logging.getLogger(__name__)

_FREE_DISCONNECTS = 8
"""Beyond these they use up turns, or a client that always gives up would never end."""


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

    async def answer(self, asked: ModelRequest, key: str, may_repeat: bool) -> Answer:
        """A request that is marked as one that `may_repeat` gets the reply recorded for its key."""
        if self._is_closed:
            raise ApiError(404, "This episode has ended.")
        is_repeat = may_repeat and key in self._latest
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

    @property
    def fault(self) -> Exception | None:
        """No score can be trusted after a failure, or if we did not take the last request."""
        if self.failure or not self.refusal:
            return self.failure
        if isinstance(self.refusal.__cause__, PromptTooLong):
            return self.refusal.__cause__
        return UserError(f"The endpoint refused a request: {self.refusal}")

    def close(self) -> None:
        self._is_closed = True
        for work in self._work:
            work.cancel()

    async def _act(self, asked: ModelRequest) -> Answer:
        try:
            answer = await answer_with(self.policy, asked)
        except asyncio.CancelledError:
            self._disconnects += 1
            self.policy.turns_left += self._disconnects <= _FREE_DISCONNECTS
            raise
        except LimitReached as limit:
            self.limit = limit
            is_full = limit.ending is Ending.OUT_OF_CONTEXT
            code = "context_length_exceeded" if is_full else "max_turns"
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


def overruled(asked: ModelRequest) -> list[str]:
    """Settings under which replies would not come from the distribution that is trained."""
    top_p = None if asked.top_p == 1 else asked.top_p
    given = {"temperature": asked.temperature, "top_p": top_p, "seed": asked.seed}
    names = [name for name, value in given.items() if value is not None] + [*asked.penalties]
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
