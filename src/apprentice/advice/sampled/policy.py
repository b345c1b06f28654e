"""A policy that is offered the expert as a tool, and reads the cost in its prompt."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

from apprentice.advice.experts import Declined, Question
from apprentice.advice.policy import LESSON_REQUEST, AdvisedPolicy
from apprentice.agents.policy import Reply, Tools
from apprentice.agents.tool import Tool, schemas
from apprentice.chat.json_schema import parameters_of
from apprentice.chat.messages import NOTE, ToolCall, assistant_message
from apprentice.core.text import message_text
from apprentice.episode import ASK_EXPERT, Consultation, Message, Step
from apprentice.errors import UserError

ASK = Tool(lambda: None, ASK_EXPERT, "Let the expert answer.")
AWAY = "The expert is away."


class KeepsAsking(UserError):
    """The expert is away, and the model asks whatever it is told, so it has no answer to grade."""


class SamplingPolicy(AdvisedPolicy):
    async def _reply(
        self, messages: list[Message], shown: list[Message], tools: Tools, options: dict[str, Any]
    ) -> Reply:
        """If the model asks, the reply's text is the expert's, and its step is the asking."""
        reply, offered = await super()._reply(messages, shown, tools, options), self._offered(tools)
        may_ask = self.briefing.expert and options.get("uses_turn", True)
        ask = next((call for call in reply.calls if call.name == ASK.name and not call.error), None)
        if not (may_ask and ask):
            return reply
        shown = [*shown, assistant_message(reply.text, [ask])]
        if not self.briefing.is_away:
            try:
                return await self._take_advice(messages, shown, offered, reply.step, ask)
            except Declined:
                self.briefing = replace(self.briefing, is_away=True)
        # First it is told, and then it gets the prompt of a recipe without an expert.
        told = [*shown, ask.result(f"{AWAY} Answer yourself.")]
        for prompt, own_tools in ((told, offered), (list(messages), tools)):
            self.turns_left += 1
            reply = await self.inner.act(prompt, tools=own_tools, **options)
            if ASK.name not in message_text(reply.message):
                return reply
        raise KeepsAsking("the model asks the expert even when there is none")

    async def _take_advice(
        self, messages: list[Message], shown: list[Message], tools: Tools, step: Step, ask: ToolCall
    ) -> Reply:
        record = Consultation(self.briefing.cost, step.role)
        advice = await self._consult(Question(self.briefing.task, messages), record)
        result = ask.result("\n".join(filter(None, [advice.text, advice.explanation])))
        if self.briefing.reflects:
            request = result | {NOTE: f"\n\n{LESSON_REQUEST}"}
            record.lesson = await self._reflect([*shown, request], tools)
        if self.briefing.bonus and record is self.episode.consultations[0]:
            step.add_reward(self.briefing.bonus, "memory")
        reply = advice.as_reply(step, tools, len(self.episode.consultations))
        read = self.as_shown(shown, schemas(tools))
        self.episode.messages = deepcopy([*read, result, reply.message])
        return reply

    def _offered(self, tools: Tools) -> Tools:
        own = super()._offered(tools)
        if self.briefing.expert and parameters_of(ASK.name, schemas(own)) is not None:
            raise UserError(f"A recipe with an expert cannot have its own tool {ASK.name}.")
        return [*own, ASK.schema] if self.briefing.expert else own

    def _last_lines(self) -> list[str]:
        """The cost comes last, so that prompts at different costs share all that is before it."""
        price = AWAY if self.briefing.is_away else f"Asking costs {self.briefing.cost:g}."
        return [price] if self.briefing.expert else []
