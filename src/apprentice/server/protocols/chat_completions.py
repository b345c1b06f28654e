"""OpenAI's chat completions."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, JsonValue

from apprentice.chat.messages import to_openai
from apprentice.chat.normalising import normalized
from apprentice.server.neutral import Answer, ModelRequest, Protocol
from apprentice.server.web import ApiError, Json, parsed

_Stop = Annotated[str, Field(min_length=1, max_length=256)]

_UNSUPPORTED: dict[str, object] = {
    "n": 1,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    **dict.fromkeys(("logprobs", "functions", "audio", "web_search_options")),
}
"""Each with its one harmless value. Ignoring another would give the caller the wrong thing."""
_PENALTIES = "frequency_penalty presence_penalty logit_bias top_k min_p repetition_penalty".split()
_NO_PENALTY = {"repetition_penalty": 1, "top_k": -1}
_AS_THEY_ARE = {"model", "temperature", "top_p", "seed", "stream", "user", "task"}


class _Call(BaseModel):
    name: str
    arguments: str


class _ToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: _Call


class _Message(BaseModel):
    role: str
    content: str | list[dict[str, JsonValue]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Body(BaseModel, extra="allow", allow_inf_nan=False):
    model: str = ""
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: Annotated[str, Field(max_length=1000)] | None = None
    task: dict[str, Any] | None = None


class ChatCompletions(Protocol):
    path = "/chat/completions"

    def __init__(self, body: bytes):
        given = parsed(body, _Body)
        try:
            self.asked = asked = _neutral(given)
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        self._head = {"id": asked.reply_id, "created": int(time.time()), "model": asked.model}
        self._streams_usage = given.stream_options and given.stream_options.include_usage

    def whole(self, answer: Answer) -> Json:
        choice = _choice(finish_reason=_finish_reason(answer), message=to_openai(answer.message))
        return self._head | {"object": "chat.completion", **choice, "usage": _usage(answer)}

    async def streamed(self, parts: AsyncIterator[str | Answer]) -> AsyncIterator[str]:
        head = self._head | {"object": "chat.completion.chunk"}
        try:
            async for chunk in self._chunks(parts):
                yield f"data: {json.dumps(head | chunk)}\n\n"
        except ApiError as error:
            yield f"data: {json.dumps(error.body)}\n\n"
        yield "data: [DONE]\n\n"

    @staticmethod
    def variables(base_url: str, api_key: str) -> dict[str, str]:
        return {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": api_key}

    async def _chunks(self, parts: AsyncIterator[str | Answer]) -> AsyncIterator[Json]:
        yield _choice(delta={"role": "assistant", "content": ""})
        sent = 0
        while isinstance(part := await anext(parts), str):
            yield _choice(delta={"content": part})
            sent += len(part)
        rest = to_openai(part.message) | {"role": None, "content": part.message["content"][sent:]}
        for index, call in enumerate(rest.get("tool_calls") or []):
            call["index"] = index
        yield _choice(delta={key: value for key, value in rest.items() if value})
        yield _choice(delta={}, finish_reason=_finish_reason(part))
        if self._streams_usage:
            yield {"choices": [], "usage": _usage(part)}


def _neutral(given: _Body) -> ModelRequest:
    for name, harmless in _UNSUPPORTED.items():
        if (value := getattr(given, name, None)) and value != harmless:
            raise ValueError(f"{name}={json.dumps(value):.80} is not supported.")
    tools, choice = given.tools or [], given.tool_choice
    names = [tool.function.name for tool in tools]
    if choice == "required" and not names:
        raise ValueError("tool_choice needs tools.")
    if isinstance(choice, _Tool) and choice.function.name not in names:
        raise ValueError("tool_choice names a function that is not among the tools.")
    named = [choice.function.name] if isinstance(choice, _Tool) else []
    penalties = ((name, getattr(given, name, None)) for name in _PENALTIES)
    messages = given.model_dump(include={"messages"}, exclude_none=True)["messages"]
    return ModelRequest(
        messages=normalized(m | {"content": m.get("content") or ""} for m in messages),
        tools=[tool.model_dump(exclude_none=True) for tool in tools],
        must_call=names if choice == "required" else named,
        most_calls=0 if choice == "none" else 1 if given.parallel_tool_calls is False else None,
        max_tokens=given.max_completion_tokens or given.max_tokens,
        stop=[given.stop] if isinstance(given.stop, str) else given.stop or [],
        penalties=[n for n, value in penalties if value not in (None, 0, {}, _NO_PENALTY.get(n))],
        reply_id=f"chatcmpl-{uuid.uuid4().hex}",
        **given.model_dump(include=_AS_THEY_ARE, exclude_none=True),
    )


def _choice(**fields: Any) -> Json:
    return {"choices": [{"index": 0, "logprobs": None, "finish_reason": None} | fields]}


def _finish_reason(answer: Answer) -> str:
    if answer.cut_off:  # also between two calls, where those before it are whole
        return "length"
    return "tool_calls" if "tool_calls" in answer.message else "stop"


def _usage(answer: Answer) -> Json:
    counts = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
    return counts | {"total_tokens": sum(counts.values())}
