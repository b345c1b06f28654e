"""A recipe's agent, put to work on a caller's question, which comes with no reference answer."""

from __future__ import annotations

import dis
import re
import sys
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from functools import partial
from types import FrameType
from typing import Any, NoReturn, cast

from apprentice.advice.sampled.policy import KeepsAsking
from apprentice.agents.calling import EndsEpisode, call
from apprentice.agents.context import STRATEGIES
from apprentice.agents.env import Env, EnvFactory, Transition, play
from apprentice.agents.policy import Policy, Reply
from apprentice.agents.tool import schemas
from apprentice.agents.tool_env import ToolEnv
from apprentice.chat.messages import ToolSchema
from apprentice.chat.normalising import normalized
from apprentice.core.text import message_text
from apprentice.episode import Message, Outcome
from apprentice.errors import BrokenReference
from apprentice.recipe import Recipe
from apprentice.rewards.references import Placeholder
from apprentice.serving.answers import Replies
from apprentice.tasks.records import Row

_REFERENCE = re.compile(
    r"((correct|expected|final|gold|reference|true)_)?(answer|label|solution)s?"
    r"|expected(_output|_result)?|gold|references?|(ground_)?truth|tests",
    re.IGNORECASE,
)
_BUILT_IN_GRADERS = ("exact_match", "f1", "math_match", "squad_exact_match", "squad_f1")

STAND_IN = "0"
"""A reward for a step on the way needs some reference, or the agent could not go on."""


class _Answered(EndsEpisode):
    """All that is left of the episode is grading."""


class Deployed:
    """One episode's agent."""

    def __init__(self, recipe: Recipe, earlier: Sequence[Message], fewest_attempts: int = 0):
        """`earlier` is what the caller sent before the question."""
        self.recipe, self.earlier, self._fewest_attempts = recipe, earlier, fewest_attempts
        self.replies, self.reference = Replies(), UnknownAnswer()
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
        self.reference.on_use = self.grades
        try:
            await call(agent, cast(Policy, _Continuing(policy, self)), _Fields(task, self))
        except (Exception, _Answered, BaseExceptionGroup) as error:
            if self.answer is None and not (self.replies.all and _is_from_grading(error)):
                raise
        finally:
            self.reference.on_use = lambda graded: None  # the agent may have kept it
        self._choose()
        return 0.0

    def finish(self, text: str) -> NoReturn:
        if self.answer is None:
            self.answer, self.reply = text.strip(), self.replies.saying(text)
        raise _Answered

    @property
    def has_answer(self) -> bool:
        """Then only a grader has a use for the reference. A draft is no answer."""
        is_whole = sum(not r.calls for r in self.replies.all) >= self._fewest_attempts
        return is_whole and not self.unanswered and self.replies.answer() is not None

    def grades(self, text: str | None = None) -> None:
        """The reference is in use, to grade `text` if that is known."""
        if not self.has_answer:
            return
        if text is not None and (reply := self.replies.saying(text)) and not reply.calls:
            self.replies.graded = reply
            if reply is not self.replies.all[-1]:  # a draft may be graded before its revision
                return
        self._choose()
        raise _Answered

    def _choose(self) -> None:
        if self.answer is None and not self.unanswered and (reply := self.replies.answer()):
            self.answer, self.reply = reply.text.strip(), reply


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


class _Fields(Row):
    def __init__(self, task: dict[str, Any], deployed: Deployed):
        super().__init__(deepcopy(task))
        self._deployed = deployed
        if super().get("answer") == "":
            self["answer"] = deployed.reference

    def __getitem__(self, name: str) -> Any:
        if self._is_for_grader(name, sys._getframe(1)):
            return self._deployed.reference
        if name not in self:
            self._deployed.missing.append(name)
        return self._standing_in(super().__getitem__(name))

    def get(self, name: str, default: Any = None) -> Any:
        is_optional = default is not None and name not in self
        if not is_optional and self._is_for_grader(name, sys._getframe(1)):
            return self._deployed.reference
        return self._standing_in(super().get(name, default))

    def __deepcopy__(self, _: object) -> _Fields:
        return _Fields(dict(self), self._deployed)

    def _standing_in(self, value: Any) -> Any:
        deployed = self._deployed
        return STAND_IN if value is deployed.reference and deployed.replies.all else value

    def _is_for_grader(self, name: str, reader: FrameType) -> bool:
        """Grading ends the episode here, unless a built-in grader is about to tell the answer."""
        deployed = self._deployed
        is_reference = name == "answer" or (name not in self and _REFERENCE.fullmatch(str(name)))
        if not (is_reference and deployed.has_answer):
            return False
        has_choice = sum(not reply.calls for reply in deployed.replies.all) > 1
        if not (has_choice and _names_built_in_grader(reader)):
            deployed.grades()
        return True


def _names_built_in_grader(frame: FrameType) -> bool:
    """Whether the running line does.

    In `grade(text, task["answer"])` the reference is read before the call. A user's own grader must
    not be entered, while a built-in one must be, since only it can tell which reply it was handed.
    The stand-in learns of either too late, so nothing but the reader's code tells them apart.
    """
    return any(
        step.argval in _BUILT_IN_GRADERS
        for step in dis.get_instructions(frame.f_code)
        if step.positions and step.positions.lineno == frame.f_lineno and "LOAD" in step.opname
    )


class _Continuing:
    """The policy, with the caller's earlier turns in front of every prompt.

    `final_answer` calls its `end_with`.
    """

    def __init__(self, policy: Policy, deployed: Deployed):
        vars(self).update(_policy=policy, _deployed=deployed, end_with=deployed.finish)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._policy, name, value)

    async def act(self, messages: Sequence[Message], **options: Any) -> Reply:
        deployed: Deployed = self._deployed
        if deployed.replies.graded:
            deployed.finish(deployed.replies.graded.text)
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


def _telling(method: Callable[..., Any]) -> Any:
    def use(self: UnknownAnswer, *arguments: Any, **options: Any) -> Any:
        self.on_use(None)
        result = method(self, *arguments, **options)
        return self if isinstance(result, str) and not result else result

    return use


class UnknownAnswer(Placeholder):
    """The `answer` of a served task: an empty text that tells when it is compared or converted.

    An agent may take it early, so its use shows that it grades.
    """

    def __init__(self) -> None:
        self.on_use: Callable[[str | None], None] = lambda graded: None
        """A built-in grader also tells which text it grades."""

    def for_grading(self, answer: str) -> str:
        self.on_use(answer)
        return STAND_IN

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ()

    __hash__ = object.__hash__  # a cache must not compare it with another episode's
    __eq__, __ne__ = _telling(str.__eq__), _telling(str.__ne__)
    __contains__, __iter__ = _telling(str.__contains__), _telling(str.__iter__)
    __str__, __format__ = _telling(str.__str__), _telling(str.__format__)
    __int__, __float__ = _telling(lambda _: int(STAND_IN)), _telling(lambda _: float(STAND_IN))
    strip, split, replace = _telling(str.strip), _telling(str.split), _telling(str.replace)
    lower, upper, casefold = _telling(str.lower), _telling(str.upper), _telling(str.casefold)
