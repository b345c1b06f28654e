"""How an agent says which text is its answer, in code that both trains and is served."""

from abc import ABC, abstractmethod
from typing import NoReturn

from apprentice.agents.policy import Policy


class EndsAtAnswer(ABC):
    """The policy of an episode that is played for its answer, and not for a score."""

    @abstractmethod
    def finish(self, answer: str) -> NoReturn:
        """End the episode."""


def final_answer(policy: Policy, text: str) -> str:
    """Name the agent's answer. A served episode ends here, and any other gets `text` back."""
    if not isinstance(text, str):
        raise TypeError(f"final_answer takes text, not {type(text).__name__}")
    if isinstance(policy, EndsAtAnswer):
        policy.finish(text)
    return text
