"""A policy that reads its memory, and what both ways of asking share. Its caller need not know."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from apprentice.advice.briefing import Briefing, recalled_line
from apprentice.advice.experts import Advice, Declined, Question
from apprentice.agents.policy import (
    LimitReached,
    Policy,
    PolicyWrapper,
    Reply,
    Tools,
    without_stalling,
)
from apprentice.agents.tool import schemas
from apprentice.chat.length import size_of
from apprentice.chat.messages import NOTE
from apprentice.episode import REFLECTION, Consultation, Episode, Message

LESSON_REQUEST = "Write a short lesson for similar questions."
UNUSABLE_LESSON_COST = 0.1


class AdvisedPolicy(PolicyWrapper):
    quotes_answers = False

    def __init__(self, inner: Policy, briefing: Briefing):
        super().__init__(inner)
        self.briefing = briefing
        self._note, self._note_at = "", -1

    def shown(self, messages: Sequence[Message], tools: Tools) -> tuple[list[Message], Tools]:
        return self._with_note(messages, offered := self._offered(tools)), offered

    async def act(self, messages: Sequence[Message], *, tools: Tools = (), **options: Any) -> Reply:
        messages, offered = self._normalized(messages), self._offered(tools)
        # Only placing the note, in the first prompt, encodes anything.
        size = size_of(messages, schemas(offered)) if self._note_at < 0 else 0
        shown = await without_stalling(partial(self._with_note, messages, offered), size)
        return await self._reply(messages, shown, tools, options)

    async def _reply(
        self, messages: list[Message], shown: list[Message], tools: Tools, options: dict[str, Any]
    ) -> Reply:
        """`shown` has the memory's note, and `messages` and `tools` are as the agent gave them."""
        reply = await self.inner.act(shown, tools=self._offered(tools), **options)
        self._goes_on()
        return reply

    def _offered(self, tools: Tools) -> Tools:
        """Functions stay functions, whose arguments are checked more leniently than a schema's."""
        return self._toolbox.of(tools)

    def _last_lines(self) -> list[str]:
        """Of the note, after what is recalled."""
        return []

    def _goes_on(self) -> None:
        for earlier in self.episode.consultations:
            earlier.is_final = False

    async def _consult(self, question: Question, record: Consultation) -> Advice:
        # Recorded first, so that an agent that swallows the expert's failure still goes unscored.
        self.episode.consultations.append(record)
        try:
            advice = await self.briefing.advice(question, len(self.episode.consultations))
        except Declined:
            self.episode.consultations = [c for c in self.episode.consultations if c.answer]
            raise
        record.answer, record.is_final = advice.text, not advice.calls
        return advice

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

    def _with_note(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        """The note stays where it first stood, so that a growing conversation keeps its prefix."""
        if self._note_at < 0:
            self._note_at, recalled = len(messages) - 1, self.briefing.recalled
            for count in reversed(range(len(recalled) + 1)):
                lines = [recalled_line(*one, self.quotes_answers) for one in recalled[:count]]
                lines += self._last_lines()
                self._note = "\n\n" + "\n".join(lines) if lines else ""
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
