"""A model behind an OpenAI-compatible API. Its replies have no ids to train on."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from apprentice.agents.calling import with_retries
from apprentice.agents.policy import HostedStep, Turn
from apprentice.chat.messages import Parsed, assistant_message, call_id, to_openai
from apprentice.chat.parts import Text, parts_of
from apprentice.chat.syntaxes import named_json
from apprentice.engine.sampling.params import SamplingParams
from apprentice.episode import Message
from apprentice.errors import StopRun
from apprentice.models.backend import Backend
from apprentice.models.openai_client import PREFIX, client_options, failure
from apprentice.models.services import Barred, Service

log = logging.getLogger(__name__)

RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0, 8.0)
_REASONING_FIELDS = {"reasoning", "reasoning_content", "reasoning_details", "thinking_blocks"}
_SIGNATURE = {"extra_content"}
"""Where Gemini signs its reasoning, on a message or a call."""


class HostedBackend(Backend):
    def __init__(
        self,
        name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        timeout: float = 600,
    ):
        self.name, options = name, client_options(name.removeprefix(PREFIX), base_url, api_key)
        import openai

        # The client's own retries would hide a dead server, and give up on a long Retry-After.
        patience = openai.Timeout(timeout, connect=5)
        self._client: Any = openai.AsyncOpenAI(**options, timeout=patience, max_retries=0)
        self._service = Service(name, options["api_key"])
        self._takes_temperature = True

    async def sample(self, prompt: Turn, params: SamplingParams) -> HostedStep:
        try:
            return await with_retries(lambda: self.attempt(prompt, params), RETRY_DELAYS)
        except Barred as error:  # every other request would fail in the same way
            raise StopRun(str(error)) from None

    async def attempt(self, prompt: Turn, params: SamplingParams | None) -> HostedStep:
        """One request. Without `params`, the server samples as it sees fit."""
        import openai

        request = self._request(prompt, params)
        try:
            completion = await self._client.chat.completions.create(**request)
        except openai.OpenAIError as error:
            if "temperature" not in request or getattr(error, "param", None) != "temperature":
                raise failure(self._service, error) from None
            if self._takes_temperature:
                log.warning("%s refuses a temperature, so it samples at its own.", self.name)
            self._takes_temperature = False
            return await self.attempt(prompt, params)
        # Gateways send errors, and web servers their pages, with the status 200.
        if not (getattr(completion, "choices", None) and (choice := completion.choices[0]).message):
            raise self._service.failure("its response holds no reply", 200)
        self._service.answered()
        cut_off = choice.finish_reason in ("length", "content_filter")
        return HostedStep([], [], cut_off=cut_off, parsed=_parsed(choice.message))

    async def close(self) -> None:
        await self._client.close()

    def _request(self, prompt: Turn, params: SamplingParams | None) -> dict[str, Any]:
        must_call = prompt.steering.must_call
        choice: object = "required" if must_call else None
        if len(must_call) == 1:
            choice = {"type": "function", "function": {"name": must_call[0]}}
        request = {
            "model": self.name.removeprefix(PREFIX),
            "messages": _as_sent(prompt.messages),
            "tools": prompt.tools or None,
            "tool_choice": choice,
            "stop": list(prompt.steering.stop) or None,
            "max_completion_tokens": params and params.max_tokens,
            "temperature": params.temperature if params and self._takes_temperature else None,
        }
        return {name: value for name, value in request.items() if value is not None}


def _parsed(message: Any) -> Parsed:
    parts = parts_of(message.content or "")  # some servers send the reasoning as a part
    text, calls, as_written = "".join(p.text for p in parts if isinstance(p, Text)), [], []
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
