"""Episodes played by a model behind an OpenAI-compatible API, for comparison with our own."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from apprentice.advice import memories
from apprentice.agents.policy import HostedStep, Turn
from apprentice.chat.messages import Parsed, assistant_message, call_id
from apprentice.chat.openai_layout import to_openai
from apprentice.chat.syntaxes import named_json
from apprentice.episode import Message, Step
from apprentice.errors import StopRun
from apprentice.models.openai_client import (
    PREFIX,
    client_options,
    failure,
    only_choice,
    spoken_text,
)
from apprentice.models.services import Barred, PromptOverflow, Service, with_retries
from apprentice.recipe import Recipe
from apprentice.rollouts.agent_loop import AgentLoop
from apprentice.tasks import Splits
from apprentice.training.overflow import out_of_context
from apprentice.training.rollouts import LocalCollector
from apprentice.training.setup import prepared

log = logging.getLogger(__name__)

RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0, 8.0)
_REASONING_FIELDS = {"reasoning", "reasoning_content", "reasoning_details", "thinking_blocks"}
_SIGNATURE = {"extra_content"}
"""Where Gemini signs its reasoning, on a message or a call."""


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
        # The client's own retries would hide a dead server, and give up on a long Retry-After.
        timeout = openai.Timeout(recipe.episode_timeout, connect=5)
        self.client: Any = openai.AsyncOpenAI(**options, timeout=timeout, max_retries=0)
        self._service = Service(recipe.model, options["api_key"])
        self._takes_temperature = True

    async def sample(self, turn: Turn, temperature: float, seed: int) -> Step:
        try:
            choice = await with_retries(lambda: self._choice(turn, temperature), RETRY_DELAYS)
        except PromptOverflow as error:
            raise out_of_context(turn, error) from None
        cut_off = choice.finish_reason == "length"
        return HostedStep([], [], cut_off=cut_off, parsed=_parsed(choice.message))

    async def _choice(self, turn: Turn, temperature: float) -> Any:
        import openai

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
                return await self._choice(turn, temperature)
            ours = failure(self._service, error)
            # Every other request would fail in the same way.
            raise (StopRun(str(ours)) if isinstance(ours, Barred) else ours) from None
        return only_choice(self._service, completion)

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
    text, calls, as_written = spoken_text(message), [], []
    for number, given in enumerate(message.tool_calls or []):
        name, arguments = given.function.name, given.function.arguments or "{}"
        calls.append(call := replace(named_json(name, arguments), id=given.id or call_id(number)))
        # Servers refuse a history with broken arguments. The result says what was wrong.
        as_written.append(replace(call, name=name or "unnamed"))
    # Models that reason between calls need it back as they sent it, and some servers insist.
    said = assistant_message(text, as_written) | _fields(message, _REASONING_FIELDS | _SIGNATURE)
    for written, given in zip(said.get("tool_calls", []), message.tool_calls or [], strict=True):
        written |= _fields(given, _SIGNATURE)
    if "</think>" in text or text.lstrip().startswith("<think>"):  # the server has no parser for it
        text = text.partition("</think>")[2].lstrip()
    return Parsed(text, calls, said)


def _fields(sent: Any, names: set[str]) -> dict[str, Any]:
    extra = sent.model_extra or {}
    return {name: value for name, value in extra.items() if name in names and value is not None}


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
