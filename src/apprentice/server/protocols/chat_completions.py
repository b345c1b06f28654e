"""OpenAI's chat completion request, and the reply to it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from jinja2 import TemplateError
from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from apprentice.agents.policy import Policy, PromptTooLong
from apprentice.chat.messages import ToolSchema
from apprentice.chat.openai_layout import from_openai
from apprentice.chat.steering import Steering
from apprentice.episode import Message
from apprentice.errors import first_line
from apprentice.server.web import ApiError

_Stop = Annotated[str, Field(min_length=1, max_length=256)]

_UNSUPPORTED: dict[str, object] = {
    "n": 1,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    **dict.fromkeys(("logprobs", "functions", "audio", "web_search_options")),
}
"""Each with its one harmless value. Ignoring another would give the caller the wrong thing."""
PENALTIES = (
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "top_k",
    "min_p",
    "repetition_penalty",
)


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


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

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
    """Who calls. What the expert tells one user is recalled for that user."""
    task: dict[str, Any] | None = None
    """Ours: further fields for the served agent's task."""

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        for name, harmless in _UNSUPPORTED.items():
            if (value := getattr(self, name, None)) and value != harmless:
                raise ValueError(f"{name}={json.dumps(value):.80} is not supported.")
        names = [tool.function.name for tool in self.tools or []]
        if self.tool_choice == "required" and not names:
            raise ValueError("tool_choice needs tools.")
        if isinstance(self.tool_choice, _Tool) and self.tool_choice.function.name not in names:
            raise ValueError("tool_choice names a function that is not among the tools.")
        self.conversation()
        return self

    def conversation(self) -> list[Message]:
        given = (message.model_dump() for message in self.messages)
        return from_openai(m | {"content": m["content"] or ""} for m in given)

    def offered(self) -> list[ToolSchema]:
        tools = [] if self.tool_choice == "none" else self.tools or []
        return [tool.model_dump(exclude_none=True) for tool in tools]

    def steering(self) -> Steering:
        tools = self.tools or [] if self.tool_choice == "required" else [self.tool_choice]
        return Steering(
            self.max_completion_tokens or self.max_tokens,
            [self.stop] if isinstance(self.stop, str) else self.stop or [],
            [tool.function.name for tool in tools if isinstance(tool, _Tool)],
            checks_calls=False,
        )

    def penalties(self) -> list[str]:
        neutral = {"repetition_penalty": 1, "top_k": -1}
        return [n for n in PENALTIES if getattr(self, n, None) not in (None, 0, {}, neutral.get(n))]


@dataclass(frozen=True)
class Answer:
    message: Message
    cut_off: bool
    prompt_tokens: int
    completion_tokens: int


async def answer_with(policy: Policy, asked: ChatRequest) -> Answer:
    """One step. A malformed call comes back as the text that the model wrote."""
    try:
        reply = await policy.act(
            asked.conversation(), tools=asked.offered(), steering=asked.steering()
        )
    except PromptTooLong as error:
        message = f"The conversation is too long: {error}."
        raise ApiError(400, message, "context_length_exceeded", "messages") from error
    except TemplateError as error:
        message = f"The model's chat template refuses these messages: {first_line(error)}"
        raise ApiError(400, message, param="messages") from None
    said, step = dict(reply.message), reply.step
    if asked.parallel_tool_calls is False and "tool_calls" in said:
        said["tool_calls"] = said["tool_calls"][:1]
    return Answer(said, reply.cut_off, len(step.prompt_ids), len(step.action_ids))
