"""A recipe's agent, put to work on a caller's question, which comes with no reference answer."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NoReturn, cast

from apprentice.agents.calling import call
from apprentice.agents.context import STRATEGIES
from apprentice.agents.env import Env, EnvFactory, play
from apprentice.agents.policy import Policy, Reply
from apprentice.agents.tool import schemas
from apprentice.agents.tool_env import ToolEnv
from apprentice.chat.messages import ToolSchema
from apprentice.episode import Message, Outcome
from apprentice.recipe import Recipe


class Deployed:
    """One episode's agent."""

    def __init__(self, recipe: Recipe, earlier: Sequence[Message]):
        """`earlier` is what the caller sent before the question."""
        self.recipe, self.earlier = recipe, earlier
        self.last_reply: Reply | None = None
        self.has_run_out = False
        self.tools: list[ToolSchema] = []
        self.missing: list[str] = []
        """Fields that the task lacks. A tool's failure to find one would not end the episode."""

    async def play(self, policy: Policy, task: dict[str, Any]) -> Outcome:
        recipe, agent = self.recipe, self.recipe.agent
        if recipe.env:
            context = STRATEGIES[recipe.context](recipe.context_turns)
            agent = partial(play, partial(_ungraded, recipe.env), context)
        assert agent is not None
        await call(agent, cast(Policy, _Continuing(policy, self)), _Fields(task, self.missing))
        return 0.0


async def _ungraded(make_env: EnvFactory, task: dict[str, Any]) -> Env:
    env: Env = await call(make_env, task)
    if isinstance(env, ToolEnv):
        env.outcome, env.process = lambda answer: 0.0, None
    return env


class _Fields(dict[str, Any]):
    def __init__(self, task: dict[str, Any], missing: list[str]):
        super().__init__(deepcopy(task))
        self._missing = missing

    def __missing__(self, name: str) -> NoReturn:
        self._missing.append(name)
        raise KeyError(name)


class _Continuing:
    """The policy, with the caller's earlier turns in front of every prompt."""

    def __init__(self, policy: Policy, deployed: Deployed):
        vars(self).update(_policy=policy, _deployed=deployed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._policy, name, value)

    async def act(self, messages: Sequence[Message], **options: Any) -> Reply:
        deployed: Deployed = self._deployed
        deployed.tools[:] = schemas(options.get("tools", ()))
        if deployed.earlier:
            messages = _joined(deployed.earlier, messages)
        deployed.has_run_out = True
        reply: Reply = await self._policy.act(messages, **options)
        deployed.has_run_out = False
        if options.get("uses_turn", True):
            deployed.last_reply = reply
        return reply


def _joined(earlier: Sequence[Message], own: Sequence[Message]) -> list[Message]:
    """Most templates take one system message, at the start."""
    rules = [m["content"] for m in (*own, *earlier) if m["role"] == "system"]
    system = [{"role": "system", "content": "\n\n".join(rules)}] if rules else []
    return [*system, *(m for m in (*earlier, *own) if m["role"] != "system")]
