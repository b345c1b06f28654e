"""A policy that reads its memory and may hand a turn to the expert. Its caller need not know."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from apprentice.advice.experts import Advice, Declined, Expert, Question, consult
from apprentice.advice.memory import Entry
from apprentice.agents.ability import briefing_of, with_briefing
from apprentice.agents.policy import (
    LimitReached,
    Policy,
    PolicyWrapper,
    Reply,
    Tools,
    without_stalling,
)
from apprentice.agents.tool import Tool, ToolLike, schemas
from apprentice.chat.json_schema import parameters_of
from apprentice.chat.length import size_of
from apprentice.chat.messages import NOTE, ToolCall, ToolSchema, assistant_message, shorten
from apprentice.core.seeds import digest
from apprentice.core.text import message_text
from apprentice.episode import REFLECTION, Consultation, Episode, Message, Step
from apprentice.errors import UserError
from apprentice.tasks import Task


def ask_expert() -> None:
    """Let the expert answer."""


NAME = "advice"
ASK = Tool(ask_expert)
AWAY = "The expert is away."
ALIKE = " alike): "
"""In every line of a prompt that shows an entry of the memory."""
LESSON_REQUEST = "Write a short lesson for similar questions."
UNUSABLE_LESSON_COST = 0.1
_LONGEST_NOTE = 1000


class KeepsAsking(UserError):
    """The expert is away, and the model asks whatever it is told, so it has no answer to grade."""


@dataclass(frozen=True)
class Briefing:
    """All that a task's episodes know of the memory. It is read before any of them starts."""

    task: dict[str, Any]
    recalled: Sequence[tuple[Entry, float]] = ()
    """Entries with their similarity to the question."""
    expert: Expert | None = None
    """It travels without the recipe's expert, of which each process has its own."""
    cost: float = 0.0
    is_away: bool = False
    """The expert is on offer as in training, but will not answer."""
    reflects: bool = False
    bonus: float = 0.0
    """What storing this task's answer is worth to later tasks."""
    asked: dict[str, asyncio.Future[Advice]] = field(default_factory=dict, compare=False)

    async def advice(self, messages: Sequence[Message]) -> Advice:
        """The episodes of a group that ask the same thing trouble the expert once."""
        assert self.expert is not None
        if (key := digest(messages)) not in self.asked:
            question = Question(deepcopy(self.task), deepcopy(list(messages)))
            self.asked[key] = asyncio.ensure_future(consult(self.expert, question))
        try:
            return await asyncio.shield(asking := self.asked[key])
        except Exception as error:
            # An episode that is played again after an outage must be able to ask again.
            if self.asked.get(key) is asking and not isinstance(error, Declined):
                del self.asked[key]
            raise

    def note(self, most_entries: int) -> str:
        """The cost comes last, so that prompts at different costs share all that is before it."""
        lines = [recalled_line(*recalled) for recalled in self.recalled[:most_entries]]
        if self.expert:
            lines.append(AWAY if self.is_away else f"Asking costs {self.cost:g}.")
        return "\n\n" + "\n".join(lines) if lines else ""


def varied(task: Task, **changes: Any) -> Task:
    return with_briefing(task, NAME, replace(briefing_of(task, NAME), asked={}, **changes))


def recalled_line(entry: Entry, similarity: float) -> str:
    if entry.kind == "lesson":
        return f"Lesson ({similarity:.0%}{ALIKE}{_line(entry.text)}"
    return f"Earlier ({similarity:.0%}{ALIKE}{_line(entry.question)} Answer: {_line(entry.text)}"


def _line(text: str) -> str:
    """An entry stays on its own line, so that it cannot pose as another, or as the cost."""
    return shorten(" ".join(text.split()), _LONGEST_NOTE)


class AdvisedPolicy(PolicyWrapper):
    def __init__(self, inner: Policy, briefing: Briefing):
        super().__init__(inner)
        self.briefing = briefing
        self._note, self._note_at = "", -1

    def shown(self, messages: Sequence[Message], tools: Tools) -> tuple[list[Message], Tools]:
        return self._with_note(messages, offered := self._with_expert(tools)), offered

    async def act(self, messages: Sequence[Message], *, tools: Tools = (), **options: Any) -> Reply:
        """If the model asks, the reply's text is the expert's, and its step is the asking."""
        act: Callable[..., Awaitable[Reply]] = partial(self.inner.act, **options)
        messages, offered = self._normalized(messages), self._with_expert(tools)
        # Only placing the note, in the first prompt, encodes anything.
        size = size_of(messages, schemas(offered)) if self._note_at < 0 else 0
        shown = await without_stalling(partial(self._with_note, messages, offered), size)
        reply = await act(shown, tools=offered)
        for earlier in self.episode.consultations:
            earlier.is_final = False
        may_ask = self.briefing.expert and options.get("uses_turn", True)
        ask = next((call for call in reply.calls if call.name == ASK.name and not call.error), None)
        if not (may_ask and ask):
            return reply
        shown = [*shown, assistant_message(reply.text, [ask])]
        if not self.briefing.is_away:
            try:
                return await self._take_advice(messages, shown, offered, reply.step, ask)
            except Declined:
                self.episode.consultations = [c for c in self.episode.consultations if c.answer]
                self.briefing = replace(self.briefing, is_away=True)
        # First it is told, and then it gets the prompt of a recipe without an expert.
        told = [*shown, ask.result(f"{AWAY} Answer yourself.")]
        for prompt, own_tools in ((told, offered), (list(messages), tools)):
            self.turns_left += 1
            reply = await act(prompt, tools=own_tools)
            if ASK.name not in message_text(reply.message):
                return reply
        raise KeepsAsking("the model asks the expert even when there is none")

    async def _take_advice(
        self, messages: list[Message], shown: list[Message], tools: Tools, step: Step, ask: ToolCall
    ) -> Reply:
        # Recorded first, so that an agent that swallows the expert's failure still goes unscored.
        self.episode.consultations.append(record := Consultation(self.briefing.cost, step.role))
        advice = await self.briefing.advice(messages)
        record.answer = advice.answer
        result = ask.result("\n".join(filter(None, [advice.answer, advice.explanation])))
        if self.briefing.reflects:
            request = result | {NOTE: f"\n\n{LESSON_REQUEST}"}
            record.lesson = await self._reflect([*shown, request], tools)
        if self.briefing.bonus and record is self.episode.consultations[0]:
            step.add_reward(self.briefing.bonus, "memory")
        answer = assistant_message(advice.answer)
        self.episode.messages = deepcopy([*self.as_shown(shown, schemas(tools)), result, answer])
        return Reply(advice.answer, [], answer, step)

    async def _reflect(self, messages: list[Message], tools: Tools) -> str:
        self.turns_left += 1  # asking may have used the last turn
        try:
            lesson = await self.inner.act(messages, tools=tools, role=REFLECTION, uses_turn=False)
        except LimitReached:  # no room for a lesson, which does not spoil the answer
            return ""
        finally:
            self.turns_left -= 1
        if lesson.cut_off or lesson.calls or not lesson.text.strip():
            lesson.reward(-UNUSABLE_LESSON_COST, "lesson")
            return ""
        return lesson.text.strip()

    def _with_expert(self, tools: Tools) -> list[ToolLike | ToolSchema]:
        """Functions stay functions, whose arguments are checked more leniently than a schema's."""
        own = self._toolbox.of(tools)
        if self.briefing.expert and parameters_of(ASK.name, schemas(own)) is not None:
            raise UserError(f"A recipe with an expert cannot have its own tool {ASK.name}.")
        return [*own, ASK.schema] if self.briefing.expert else [*own]

    def _with_note(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        """The note stays where it first stood, so that a growing conversation keeps its prefix."""
        if self._note_at < 0:
            self._note_at = len(messages) - 1
            for count in reversed(range(len(self.briefing.recalled) + 1)):
                self._note = self.briefing.note(count)
                if not count or self.inner.prompt_ids(self._with_note(messages, tools), tools):
                    break
        places = [i for i, message in enumerate(messages) if message["role"] != "assistant"]
        at = self._note_at if self._note_at in places else places[-1]
        noted = {**messages[at], NOTE: self._note + messages[at].get(NOTE, "")}
        return [*messages[:at], noted, *messages[at + 1 :]]


def charge_for_advice(episode: Episode) -> None:
    """Turn a scored episode's outcome into its score. A role pays only for its own questions."""
    assert episode.outcome is not None
    asked = episode.consultations
    episode.metrics.setdefault("accuracy", episode.outcome)
    episode.metrics["advice_rate"] = float(bool(asked))
    roles = {step.role for step in episode.steps} - {REFLECTION}
    for role in sorted(roles) if len(roles) > 1 or episode.role_outcomes else ():
        own = sum(consultation.cost for consultation in asked if consultation.role == role)
        episode.role_outcomes[role] = episode.role_outcomes.get(role, episode.outcome) - own
    episode.outcome -= sum(consultation.cost for consultation in asked)
