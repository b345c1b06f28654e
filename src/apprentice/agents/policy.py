"""The model as an agent's code sees it. `Policy.act` is the only place where a step is recorded."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

from apprentice.agents.calling import EndsEpisode
from apprentice.agents.tool import Toolbox, ToolLike, schemas, with_errors
from apprentice.chat.conversation import Conversation, Prompt, Untokenized
from apprentice.chat.format import ChatFormat
from apprentice.chat.length import SMALL
from apprentice.chat.messages import Parsed, ToolCall, ToolSchema
from apprentice.chat.normalising import Normalizer
from apprentice.chat.reuse import Mapped
from apprentice.chat.screen import Screen
from apprentice.chat.steering import Steering
from apprentice.core.seeds import digest
from apprentice.episode import Ending, Episode, Message, Step

Tools = Sequence[ToolLike | ToolSchema]

_encoders = ThreadPoolExecutor(32, "encoder")
"""For long prompts. In asyncio's own few threads, other work would queue behind them."""
_reported: WeakKeyDictionary[asyncio.AbstractEventLoop, set[tuple[str, str]]] = WeakKeyDictionary()
"""What has been said about secrets in each run, which has one loop."""


@dataclass(frozen=True)
class Turn:
    """A request for one reply."""

    index: int
    prompt_ids: list[int]
    messages: list[Message]
    tools: list[ToolSchema]
    uses_turn: bool = True
    steering: Steering = field(default_factory=Steering)
    opening: list[int] = field(default_factory=list)
    """What a sampled reply must begin with. It is added to the step's prompt."""
    role: str = "agent"


@dataclass
class HostedStep(Step):
    """A reply that came as a message, with no ids. It can be scored, but not trained on."""

    parsed: Parsed = field(kw_only=True)


Speaker = Callable[[Turn], Awaitable[Step]]
"""Where replies come from: the sampler, a demonstrator, or a hosted model."""


class LimitReached(EndsEpisode):
    """The episode has used up its turns or its context."""

    def __init__(self, ending: Ending):
        super().__init__(ending.value)
        self.ending = ending


class PromptTooLong(ValueError):
    """An episode's first prompt does not fit."""


@dataclass(frozen=True)
class Reply:
    text: str
    """What the model said, without its reasoning and its tool calls."""
    calls: list[ToolCall]
    message: Message
    """The reply as a message, to append to the conversation."""
    step: Step

    @property
    def cut_off(self) -> bool:
        """Whether the reply reached `max_turn_tokens` before the model ended it."""
        return self.step.leaves_reply_cut_off

    def reward(self, value: float, name: str = "process") -> None:
        """Add a process reward to this step."""
        self.step.add_reward(value, name)


class Policy:
    def __init__(
        self,
        episode: Episode,
        chat: ChatFormat | None,
        speaker: Speaker,
        max_turns: int,
        max_prompt_tokens: int,
        secrets: Sequence[str] = (),
    ):
        self.episode = episode
        self.turns_left = max_turns
        self.max_prompt_tokens = max_prompt_tokens
        self._chat = chat
        screen = Screen(secrets)
        self._conversation = Conversation(chat, screen) if chat else Untokenized(screen)
        self._speaker = speaker
        self._turns = 0
        self._in_order = asyncio.Lock()
        self._steps: dict[int, Step] = {}
        self._copies = Mapped()

    @cached_property
    def _toolbox(self) -> Toolbox:
        return Toolbox()

    async def act(
        self,
        messages: Sequence[Message],
        *,
        tools: Tools = (),
        role: str = "agent",
        state: Hashable | None = None,
        uses_turn: bool = True,
        steering: Steering | None = None,
    ) -> Reply:
        """Get one reply, and record it as a step.

        Steps of a group with equal `state`, by default equal prompts, are compared with each other.
        Without `uses_turn` the step, such as a summary, does not count towards `max_turns`.
        """
        steering = steering or Steering()
        async with self._in_order:  # a short prompt must not overtake a long one
            if self.turns_left <= 0:
                raise LimitReached(Ending.OUT_OF_TURNS)
            offered = schemas(tools := self._toolbox.of(tools))
            opening = steering.opening(self._chat, offered) if self._chat else []
            prompt = await self._fit(messages, offered, self.max_prompt_tokens - len(opening))
            self._copies = self._copies.copied(prompt.messages)
            shown = [*self._copies.results]
            turn = Turn(
                self._turns, prompt.ids, shown, prompt.tools, uses_turn, steering, opening, role
            )
            self._turns += 1
            self.turns_left -= uses_turn
        step = await self._speaker(turn)
        parsed = step.parsed if isinstance(step, HostedStep) else self._read(turn, step)
        step.role, step.text = role, parsed.text
        step.message, step.place = deepcopy(parsed.message), len(turn.messages)
        step.called = [call.name for call in parsed.calls if not call.error]
        # The message keeps a call with bad arguments, so an HTTP client still gets it as a call.
        calls = with_errors(parsed.calls, tools) if steering.checks_calls else parsed.calls
        step.malformed = sum(bool(call.error) for call in calls)
        prompts = self._conversation.prompts
        step.state = prompts.digest(prompt.ids) if state is None else digest(state)
        step.hold_prompt(prompts.add(step.prompt_ids))
        # Concurrent turns finish in any order, and are recorded in the order they were asked.
        self._steps[turn.index] = step
        self.episode.steps = [self._steps[index] for index in sorted(self._steps)]
        if step is self.episode.steps[-1]:
            self.episode.messages = [*turn.messages, deepcopy(parsed.message)]
        return Reply(parsed.text, calls, parsed.message, step)

    async def _fit(self, messages: Sequence[Message], tools: list[ToolSchema], room: int) -> Prompt:
        conversation, loop = self._conversation, asyncio.get_running_loop()
        messages = conversation.normalized(messages)
        size = conversation.size_of_news(messages, tools)
        prompt = await without_stalling(partial(conversation.fit, messages, tools, room), size)
        where = f"A prompt of task {self.episode.task_id!r}"
        conversation.screen.report(where, _reported.setdefault(loop, set()))
        if prompt.ids:
            return prompt
        if not self._turns:  # the task's doing, not the agent's, so it is not scored
            raise PromptTooLong(too_long(prompt.tokens, room))
        raise LimitReached(Ending.OUT_OF_CONTEXT)

    def _read(self, turn: Turn, step: Step) -> Parsed:
        opening = step.prompt_ids[len(turn.prompt_ids) :]
        said = opening + turn.steering.before_stop(self._conversation.chat, step.action_ids)
        return self._conversation.read(turn.prompt_ids, said, turn.tools)

    def as_shown(self, messages: Sequence[Message], tools: list[ToolSchema]) -> list[Message]:
        """The messages as the model would read them."""
        return deepcopy(self._conversation.fit(messages, tools, self.max_prompt_tokens).messages)

    def prompt_ids(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """The prompt that `act` would build, or nothing if it would not fit."""
        return self._conversation.fit(messages, schemas(tools), self.max_prompt_tokens).ids


class PolicyWrapper(Policy):
    """A policy around another, which still records the steps. Override `shown`, or `act`."""

    def __init__(self, inner: Policy):
        self.inner, self.episode = inner, inner.episode
        self.max_prompt_tokens = inner.max_prompt_tokens

    @cached_property
    def _normalized(self) -> Normalizer:
        return Normalizer(lent=True)

    @property
    def turns_left(self) -> int:
        return self.inner.turns_left

    @turns_left.setter
    def turns_left(self, turns: int) -> None:
        self.inner.turns_left = turns

    def shown(self, messages: Sequence[Message], tools: Tools) -> tuple[Sequence[Message], Tools]:
        """What the model gets in place of the agent's messages and tools."""
        return messages, tools

    async def act(self, messages: Sequence[Message], *, tools: Tools = (), **options: Any) -> Reply:
        # Calls that overlap must share no message, since `shown` may change what it is given.
        own, self._normalized = self._normalized, Normalizer(lent=True)
        try:
            messages, tools = self.shown(own(messages), tools)
            return await self.inner.act(messages, tools=tools, **options)
        finally:
            self._normalized = own

    def as_shown(self, messages: Sequence[Message], tools: list[ToolSchema]) -> list[Message]:
        return self.inner.as_shown(messages, tools)

    def prompt_ids(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        return self.inner.prompt_ids(*self.shown(self._normalized(messages), tools))


async def without_stalling[T](encode: Callable[[], T], size: int) -> T:
    """Many bytes are encoded on a thread, since all episodes and callers share the loop."""
    if size <= SMALL:
        return encode()
    return await asyncio.get_running_loop().run_in_executor(_encoders, encode)


def too_long(tokens: int, limit: int) -> str:
    return (
        f"its first prompt takes {tokens} tokens, tools included, and only {limit} fit "
        "beside a reply of max_turn_tokens"
    )
