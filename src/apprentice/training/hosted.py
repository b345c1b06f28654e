"""Episodes played by a model behind an OpenAI-compatible API, for comparison with our own."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from apprentice.agents.policy import HostedStep, LimitReached, Turn
from apprentice.chat.messages import Parsed, assistant_message, call_id
from apprentice.chat.openai_layout import to_openai
from apprentice.chat.syntaxes import named_json
from apprentice.episode import Ending, Message, Step
from apprentice.errors import InfrastructureError, UserError
from apprentice.openai_client import PREFIX, client_options, without_key
from apprentice.recipe import Recipe
from apprentice.tasks import Splits
from apprentice.training import memories
from apprentice.training.agent_loop import AgentLoop
from apprentice.training.rollouts import LocalCollector
from apprentice.training.setup import prepared

log = logging.getLogger(__name__)

_RETRIES = 5


@contextmanager
def hosted(recipe: Recipe, splits: Splits) -> Iterator[HostedRollouts]:
    options = client_options(recipe.model.removeprefix(PREFIX), None, None)
    recipe = prepared(recipe, splits)
    memories.check(recipe, splits)
    with closing(AgentLoop(recipe)) as agents:
        rollouts = HostedRollouts(recipe, agents, options)
        try:
            yield rollouts
        finally:
            agents.run(rollouts.client.close())


class HostedRollouts(LocalCollector):
    def __init__(self, recipe: Recipe, agents: AgentLoop, options: dict[str, Any]):
        import openai

        super().__init__(recipe, None, agents, 2**31)
        self.client: Any = openai.AsyncOpenAI(**options, max_retries=_RETRIES)
        self._fatal: str | None = None
        self._takes_temperature = True

    async def sample(self, turn: Turn, temperature: float, seed: int) -> Step:
        import openai

        if self._fatal:  # every other request would fail in the same way
            raise UserError(self._fatal)
        sampling = {"temperature": temperature} if self._takes_temperature else {}
        try:
            completion = await self.client.chat.completions.create(
                **self._request(turn), **sampling
            )
        except openai.OpenAIError as error:
            if sampling and getattr(error, "param", None) == "temperature":
                if self._takes_temperature:
                    log.warning(
                        "%s refuses a temperature, so it samples at its own.", self.recipe.model
                    )
                self._takes_temperature = False
                return await self.sample(turn, temperature, seed)
            if getattr(error, "code", None) == "context_length_exceeded" and turn.index:
                raise LimitReached(Ending.OUT_OF_CONTEXT) from None
            message = f"{self.recipe.model} failed: {without_key(error, self.client.api_key)}"
            if isinstance(error, openai.AuthenticationError | openai.NotFoundError):
                self._fatal = message
            raise InfrastructureError(message) from None
        choice = completion.choices[0]
        cut_off = choice.finish_reason == "length"
        return HostedStep([], [], cut_off=cut_off, parsed=_parsed(choice.message))

    def _request(self, turn: Turn) -> dict[str, Any]:
        steering, longest = turn.steering, self.recipe.max_turn_tokens
        choice: object = "required" if steering.must_call else None
        if len(steering.must_call) == 1:
            choice = {"type": "function", "function": {"name": steering.must_call[0]}}
        request = {
            "model": self.recipe.model.removeprefix(PREFIX),
            "messages": _as_sent(turn.messages),
            "tools": turn.tools,
            "tool_choice": choice,
            "stop": list(steering.stop),
            "max_completion_tokens": min(steering.max_tokens or longest, longest),
        }
        return {name: value for name, value in request.items() if value}


def _parsed(message: Any) -> Parsed:
    text, calls, as_written = message.content or "", [], []
    for number, given in enumerate(message.tool_calls or []):
        name, arguments = given.function.name, given.function.arguments or "{}"
        calls.append(call := replace(named_json(name, arguments), id=given.id or call_id(number)))
        # Servers refuse a history with broken arguments. The result says what was wrong.
        as_written.append(replace(call, name=name or "unnamed"))
    return Parsed(text, calls, assistant_message(text, as_written))


def _as_sent(messages: Sequence[Message]) -> list[Message]:
    """Servers refuse a result without its call, which a context strategy may have cut."""
    sent: list[Message] = []
    open_calls: set[str] = set()
    for message in map(to_openai, messages):
        if message["role"] != "tool":
            open_calls = {call["id"] for call in message.get("tool_calls", [])}
        elif message.get("tool_call_id") in open_calls:
            message.pop("name", None)
        else:
            message = {"role": "user", "content": message["content"]}
        sent.append(message)
    return sent
