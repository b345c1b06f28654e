"""How an episode ends when a server finds its prompt too long."""

from __future__ import annotations

from apprentice.agents.policy import LimitReached, PromptTooLong, Turn
from apprentice.episode import Ending


def out_of_context(turn: Turn, error: Exception) -> BaseException:
    """A first prompt is the task's doing. A later one has grown by the agent's own turns."""
    return LimitReached(Ending.OUT_OF_CONTEXT) if turn.index else PromptTooLong(str(error))
