"""A model that has learned an environment's transitions, standing in for that environment."""

from collections.abc import Callable
from typing import Any

from apprentice.episode import Message
from apprentice.helper_models import HelperModel, helper_model


def transition_prompt(state: str, action: str) -> list[Message]:
    """What a world model is trained on, and later asked. Its reply is the next state."""
    return [
        {"role": "system", "content": "Give the next state."},
        {"role": "user", "content": f"State: {state}\nAction: {action}"},
    ]


class WorldModel:
    """It steps as a Gymnasium environment does, with text for states and actions, for `GymEnv`.

    Args:
        model: An exported run's folder, `openai:NAME` for a served one, or a `HelperModel`.
        reward: Takes a state, and returns its reward, and whether it is final.
    """

    def __init__(
        self, model: str | HelperModel, start: str, reward: Callable[[str], tuple[float, bool]]
    ):
        self.model, self.reward = helper_model(model), reward
        self.start = self.state = start

    def reset(self, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        self.state = self.start
        return self.state, {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self.state = self.model.say(transition_prompt(self.state, action)).strip()
        return self.state, *self.reward(self.state), False, {}

    def close(self) -> None:
        """The model is shared, and stays loaded."""
