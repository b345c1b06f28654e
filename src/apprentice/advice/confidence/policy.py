"""A policy that drafts each reply, and hands the task to the expert if it is unsure of a draft.

Nothing in its prompt speaks of the expert. A draft is an answer, or a call that may have side
effects. Once the expert has the task, they see that role's later answers and every role's later
calls too, at no further cost.
"""

from collections.abc import Collection
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

from apprentice.advice.briefing import Briefing
from apprentice.advice.confidence.signs import signs_of
from apprentice.advice.experts import Advice, Declined, Question
from apprentice.advice.gate import ANSWER, kind_of, tool_of
from apprentice.advice.policy import LESSON_REQUEST, AdvisedPolicy
from apprentice.agents.policy import LimitReached, Policy, Reply, Tools
from apprentice.agents.tool import Tool, schemas
from apprentice.chat.messages import NOTE
from apprentice.episode import Consultation, Draft, Ending, Message, Step

CANNOT_ACT = "I am sorry, but I cannot do that."


class DraftingPolicy(AdvisedPolicy):
    quotes_answers = True

    def __init__(self, inner: Policy, briefing: Briefing, ask_before: Collection[str] = ()):
        super().__init__(inner, briefing)
        self._ask_before, self._drafts = ask_before, 0
        self._advised_role: str | None = None
        self._has_declined = False

    async def _reply(
        self, messages: list[Message], shown: list[Message], tools: Tools, options: dict[str, Any]
    ) -> Reply:
        """If the expert is asked, the reply is theirs, and its step is the draft."""
        briefing, tools = self.briefing, self._offered(tools)
        question, uses_turn = Question(briefing.task, messages), options.get("uses_turn", True)
        role = options.get("role", "agent")
        if briefing.skips_drafts and uses_turn:
            return await self._without_draft(question, shown, tools, role)
        try:
            reply = await super()._reply(messages, shown, tools, options)
        except LimitReached as limit:
            is_full = uses_turn and limit.ending is Ending.OUT_OF_CONTEXT
            kind = kind_of(False, role, ANSWER, self._drafts)
            if (
                is_full
                and briefing.gate
                and self._asks(kind, briefing.gate.confidence.lowest, role)
            ):
                with suppress(Declined):
                    return await self._without_draft(question, shown, tools, role)
            raise
        if not (uses_turn and briefing.gate and (tool := self._decides_on(reply, tools))):
            return reply
        actions = self.episode.actions
        so_far = actions[: 1 + next(n for n, step in enumerate(actions) if step is reply.step)]
        kind = kind_of(len(so_far) == 1, role, tool, self._drafts)
        signs = signs_of(so_far, messages, briefing.recalled, is_answer=tool == ANSWER)
        reply.step.draft = draft = Draft(kind, signs, briefing.gate.confidence.of(kind, signs))
        refusal = partial(Advice(CANNOT_ACT).as_reply, reply.step, tools, 0)
        if not self._asks(kind, draft.confidence, role):
            needs_approval = draft.confidence < briefing.gate.threshold(kind)
            return refusal() if needs_approval and tool in self._ask_before else reply
        drafted = Advice(reply.text.strip(), calls=reply.calls)
        question = Question(briefing.task, messages, drafted.text, draft.confidence, reply.calls)
        try:
            draft.is_replaced = True
            return await self._take_advice(question, shown, tools, reply.step)
        except Declined:
            draft.is_replaced = False
            # The expert has not approved the call, so it is not made.
            return refusal() if reply.calls else reply

    def _asks(self, kind: str, confidence: float, role: str) -> bool:
        gate, number = self.briefing.gate, self._drafts
        self._drafts += 1
        if not gate:
            return False
        is_urgent, is_call = tool_of(kind) in self._ask_before, tool_of(kind) != ANSWER
        if self._advised_role is None and gate.opens(kind, confidence, number, is_urgent):
            self._advised_role = role
        return self._advised_role is not None and (is_call or role == self._advised_role)

    async def _without_draft(
        self, question: Question, shown: list[Message], tools: Tools, role: str
    ) -> Reply:
        if self.turns_left <= 0:
            raise LimitReached(Ending.OUT_OF_TURNS)
        self.turns_left -= 1
        self._goes_on()
        return await self._take_advice(question, shown, tools, Step([], [], role=role))

    def _decides_on(self, reply: Reply, tools: Tools) -> str | None:
        """The tool that the reply would act with, `ANSWER`, or nothing for a mere lookup."""
        safe = {tool.name for tool in tools if isinstance(tool, Tool) and tool.read_only}
        called = [call.name for call in reply.calls if not call.error]
        named = [name for name in called if name in self._ask_before]
        # After the last turn it is too late to ask, whatever the agent was about to do.
        if not (named or (reply.calls and self.turns_left > 0)):
            return ANSWER
        return next(iter(named or [name for name in called if name not in safe]), None)

    async def _take_advice(
        self, question: Question, shown: list[Message], tools: Tools, step: Step
    ) -> Reply:
        asked = self.episode.consultations
        record = Consultation(0.0 if asked else self.briefing.cost, step.role)
        if self._has_declined:
            raise Declined
        try:
            advice = await self._consult(question, record)
        except Declined:
            self._has_declined = True
            raise
        reply = advice.as_reply(step, tools, len(asked))
        # The model's own prompt goes on with the right answer, as a demonstration's does.
        said = deepcopy([*self.as_shown(shown, schemas(tools)), reply.message])
        if self.briefing.reflects and not advice.calls:
            note = f"\n\n{LESSON_REQUEST}" if advice.explanation else LESSON_REQUEST
            request = {"role": "user", "content": advice.explanation, NOTE: note}
            record.lesson = await self._reflect([*shown, reply.message, request], tools)
        self.episode.messages = said
        return reply
