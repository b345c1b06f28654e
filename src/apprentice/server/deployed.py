"""A recipe's agent, put to work on a caller's question, which comes with no reference answer."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NoReturn, cast

from apprentice.advice.policy import KeepsAsking
from apprentice.agents.calling import EndsEpisode, call
from apprentice.agents.context import STRATEGIES
from apprentice.agents.env import Env, EnvFactory, Transition, play
from apprentice.agents.policy import Policy, Reply
from apprentice.agents.tool import schemas
from apprentice.agents.tool_env import ToolEnv
from apprentice.chat.messages import ToolSchema
from apprentice.chat.normalising import normalized
from apprentice.episode import Message, Outcome
from apprentice.errors import BrokenReference
from apprentice.recipe import Recipe
from apprentice.server.answers import Replies
from apprentice.terminal import message_text

_REFERENCE = re.compile("answer|reference|expected|gold|label|solution|truth|^tests$", re.I)


class _Answered(EndsEpisode):
    """All that is left of the episode is grading."""


def final_answer(policy: Policy, text: str) -> str:
    """Name the agent's answer. A served episode ends here, and any other gets `text` back."""
    if not isinstance(text, str):
        raise TypeError(f"final_answer takes text, not {type(text).__name__}")
    if isinstance(policy, _Continuing):
        policy._deployed.finish(text)
    return text


class Deployed:
    """One episode's agent."""

    def __init__(self, recipe: Recipe, earlier: Sequence[Message], fewest_attempts: int = 0):
        """`earlier` is what the caller sent before the question."""
        self.recipe, self.earlier, self._fewest_attempts = recipe, earlier, fewest_attempts
        self.replies = Replies()
        self.answer: str | None = None
        self.reply: Reply | None = None
        """The reply that the answer is, unless the agent named a text of its own making."""
        self.keeps_asking = False
        self.tools: list[ToolSchema] = []
        self.missing: list[str] = []
        """Fields that the task lacks. A tool's failure to find one would not end the episode."""
        self.unanswered = 0
        """Turns that got no reply, as when a limit was reached."""

    async def play(self, policy: Policy, task: dict[str, Any]) -> Outcome:
        recipe, agent = self.recipe, self.recipe.agent
        if recipe.env:
            context = STRATEGIES[recipe.context](recipe.context_turns)
            agent = partial(play, partial(_ungraded, recipe.env), context)
        assert agent is not None
        try:
            await call(agent, cast(Policy, _Continuing(policy, self)), _Fields(task, self))
        except (Exception, _Answered, BaseExceptionGroup) as error:
            if self.answer is None and not (self.replies.all and _is_from_grading(error)):
                raise
        self._choose()
        return 0.0

    def finish(self, text: str) -> NoReturn:
        if self.answer is None:
            self.answer = text = text.strip()
            self.reply = next((r for r in self.replies.all[::-1] if r.text.strip() == text), None)
        raise _Answered

    def reads_reference(self) -> None:
        """After an answer, only a grader has a use for it. A draft is no answer."""
        if sum(not r.calls for r in self.replies.all) >= self._fewest_attempts and self._choose():
            raise _Answered

    def _choose(self) -> bool:
        if self.answer is None and not self.unanswered and (reply := self.replies.answer()):
            self.answer, self.reply = reply.text.strip(), reply
        return self.answer is not None


def _is_from_grading(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_from_grading, error.exceptions))
    return isinstance(error, BrokenReference) or bool(error and _is_from_grading(error.__cause__))


async def _ungraded(make_env: EnvFactory, task: dict[str, Any]) -> Env:
    env: Env = await call(make_env, task)
    if isinstance(env, ToolEnv):
        env.outcome, env.process = lambda answer: 0.0, None
        env.step = partial(_step, env, env.step)  # type: ignore[method-assign]
    return env


async def _step(
    env: ToolEnv, step: Callable[[Reply], Awaitable[Transition]], reply: Reply
) -> Transition:
    """A subclass may also grade in its `step`, before or after it has run the calls."""
    before = len(env.messages)
    try:
        return cast(Transition, await call(step, reply))
    except BrokenReference:
        if len(env.messages) == before:
            return await ToolEnv.step(env, reply)
        return Transition(env.messages, terminated=not reply.calls)


class _Fields(dict[str, Any]):
    def __init__(self, task: dict[str, Any], deployed: Deployed):
        super().__init__(deepcopy(task))
        self._deployed = deployed

    def __getitem__(self, name: str) -> Any:
        self._notice(name)
        if name not in self:
            self._deployed.missing.append(name)
        return self._standing_in(name, super().__getitem__(name))

    def get(self, name: str, default: Any = None) -> Any:
        self._notice(name)
        return self._standing_in(name, super().get(name, default))

    def __deepcopy__(self, _: object) -> _Fields:
        return _Fields(dict(self), self._deployed)

    def _standing_in(self, name: str, value: Any) -> Any:
        """A reward for a step on the way needs some reference, or the agent could not go on."""
        return "0" if name == "answer" and value == "" and self._deployed.replies.all else value

    def _notice(self, name: str) -> None:
        if name == "answer" or (name not in self and _REFERENCE.search(str(name))):
            self._deployed.reads_reference()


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
        messages = normalized(messages)
        if deployed.earlier:
            messages = _joined(deployed.earlier, messages)
        deployed.unanswered += 1
        try:
            reply: Reply = await self._policy.act(messages, **options)
        except KeepsAsking:
            deployed.keeps_asking = True
            raise
        deployed.unanswered = 0
        if not options.get("uses_turn", True):
            return reply
        return deployed.replies.add(reply, message_text(messages[-1]))


def _joined(earlier: Sequence[Message], own: Sequence[Message]) -> list[Message]:
    """Most templates take one system message, at the start."""
    rules = [m["content"] for m in (*own, *earlier) if m["role"] == "system"]
    system = [{"role": "system", "content": "\n\n".join(rules)}] if rules else []
    return [*system, *(m for m in (*earlier, *own) if m["role"] != "system")]
