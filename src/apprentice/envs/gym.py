"""Any Gymnasium environment, as text."""

import json
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from apprentice.agents.env import Env, Transition
from apprentice.agents.policy import Reply
from apprentice.envs.observations import as_text
from apprentice.episode import Ending, Message


class GymEnv(Env):
    """Each prompt is the instructions and the latest observation, so repeated states share credit.

    The outcome is the sum of the environment's rewards.

    Args:
        env: It is closed with the episode.
        seed: From the task, so that a group's episodes start alike.
        describe: An observation as text. By default it is shown as it is, laid out like JSON.
        actions: By name. Without them, the reply is an action of the space, in JSON.
        invalid_cost: What a reply that is no action costs. A random action is taken in its place.
    """

    def __init__(
        self,
        env: Any,
        seed: int,
        instructions: str,
        describe: Callable[[Any], str] = as_text,
        actions: Mapping[str, Any] | None = None,
        invalid_cost: float = 0.1,
    ):
        self.env, self.seed, self.describe = env, seed, describe
        self.actions = actions and {name.lower(): action for name, action in actions.items()}
        self.invalid_cost = invalid_cost
        choices = ", ".join(actions) if actions else f"an element of {env.action_space}, in JSON"
        self.instructions = f"{instructions} Reply with {'one of: ' * bool(actions)}{choices}."
        self._seen, self._total, self._chance = "", 0.0, random.Random(seed)

    def reset(self) -> list[Message]:
        self._seen = self.describe(self.env.reset(seed=self.seed)[0])
        return self._prompt()

    def step(self, reply: Reply) -> Transition:
        rewards = {}
        if (action := self._action(reply.text)) is None:
            # Or, where every step costs something, never acting would be the best policy.
            action, rewards = self._any_action(), {"invalid": -self.invalid_cost}
        observation, reward, terminated, truncated, _ = self.env.step(action)
        self._seen, self._total = self.describe(observation), self._total + float(reward)
        # Each reward is credited to its own step. The last takes their sum back, as the outcome.
        timing = float(reward) - self._total * bool(terminated or truncated)
        rewards |= {"timing": timing} if timing else {}
        return Transition(self._prompt(), rewards, bool(terminated), bool(truncated), self._total)

    def limit_rewards(self, ending: Ending) -> Mapping[str, float]:
        return {"timing": -self._total} if self._total else {}

    def close(self) -> None:
        self.env.close()

    def _prompt(self) -> list[Message]:
        return [
            {"role": "system", "content": self.instructions},
            {"role": "user", "content": self._seen},
        ]

    def _any_action(self) -> Any:
        if self.actions:
            return self._chance.choice(list(self.actions.values()))
        self.env.action_space.seed(self._chance.getrandbits(32))
        return self.env.action_space.sample()

    def _action(self, text: str) -> Any:
        if self.actions:
            return self.actions.get(text.strip().rstrip(".").lower())
        space = self.env.action_space
        try:
            given = json.loads(text)
            (action,) = space.from_jsonable(_batch_of_one(space, given))
            is_rounded = np.issubdtype(space.dtype or float, np.integer) and np.any(action != given)
            return action if space.contains(action) and not is_rounded else None
        except (ValueError, TypeError, KeyError, IndexError, OverflowError, RecursionError):
            return None


def _batch_of_one(space: Any, value: Any) -> Any:
    """Gymnasium reads batches, and those of composite spaces part by part."""
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        return {name: _batch_of_one(part, value[name]) for name, part in parts.items()}
    return [_batch_of_one(*pair) for pair in zip(parts, value, strict=True)] if parts else [value]
