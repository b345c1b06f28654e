"""The one interface to a model: the policy, a judge, a simulated user or a world model."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from apprentice.agents.policy import Turn
from apprentice.engine.sampling.params import SamplingParams
from apprentice.episode import Step
from apprentice.errors import UserError


class Backend(ABC):
    """Many requests may be under way at once, all on one event loop. Only `sample` is required."""

    context: tuple[int, str] = (2**31, "")
    """The most tokens in a prompt and its reply, and what sets that limit."""
    tokens_computed = 0

    @abstractmethod
    async def sample(self, prompt: Turn, params: SamplingParams) -> Step:
        """One reply. A server that finds the prompt too long raises `PromptOverflow`."""

    async def score(self, steps: Sequence[Step], temperature: float = 1.0) -> list[list[float]]:
        """The log-probs of each step's action tokens."""
        raise UserError(f"A {type(self).__name__} cannot score given text.")

    def adopt(self, weights: Any, version: int) -> None:
        """Take the learner's newest weights. A backend that shares them has nothing to do."""

    def expect(self, more_callers: int) -> None:
        """Count the callers that are about to ask, or with a negative number, that are done."""

    def work(self, until: Future[Any], earlier: Iterable[list[int]] = ()) -> None:
        """Use the calling thread while requests come. `earlier` replies help to guess new ones."""

    async def guarding[T](self, callers: Awaitable[T]) -> T:
        """Their result, unless the backend itself breaks down first."""
        return await callers

    async def close(self) -> None:
        """Let go of its connections and threads."""
