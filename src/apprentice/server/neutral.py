"""A request to a model and its answer in no protocol's terms, and what translates them."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from jinja2 import TemplateError

from apprentice.agents.policy import Policy, PromptTooLong
from apprentice.chat.messages import ToolSchema
from apprentice.chat.steering import Steering
from apprentice.episode import Message
from apprentice.errors import first_line
from apprentice.server.web import ApiError, Json

Listener = Callable[[str], None]
"""Takes the next piece of an answer's content, on any thread."""


@dataclass(frozen=True)
class ModelRequest:
    model: str
    messages: list[Message]
    """As `normalized` returns them."""
    tools: Sequence[ToolSchema] = ()
    must_call: Sequence[str] = ()
    most_calls: int | None = None
    """With 0, the model is not shown the tools."""
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    penalties: Sequence[str] = ()
    """The names of any other options that would change the distribution. We apply none."""
    stream: bool = False
    user: str | None = None
    """Who calls. What the expert tells one user is recalled for that user."""
    task: dict[str, Any] = field(default_factory=dict)
    """Further fields for the served agent's task."""
    reply_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def offered(self) -> list[ToolSchema]:
        return [] if self.most_calls == 0 else list(self.tools)


@dataclass(frozen=True)
class Answer:
    message: Message
    cut_off: bool
    prompt_tokens: int
    completion_tokens: int


class Protocol(ABC):
    """An instance is one request, and writes the response to it."""

    path: ClassVar[str]
    """Where it is posted, below /v1."""
    asked: ModelRequest

    @abstractmethod
    def __init__(self, body: bytes):
        """Set `asked`, or raise an `ApiError` for what cannot be honoured."""

    @abstractmethod
    def whole(self, answer: Answer) -> Json:
        """The body of the response."""

    @abstractmethod
    def streamed(self, parts: AsyncIterator[str | Answer]) -> AsyncIterator[str]:
        """Server-sent events. The parts may begin with some of the content, in pieces.

        They end with the whole answer, or with an `ApiError`.
        """

    @staticmethod
    def variables(base_url: str, api_key: str) -> dict[str, str]:
        """The environment in which its clients find an endpoint."""
        return {}

    @staticmethod
    def refusal(error: ApiError) -> Json:
        """The body of an error."""
        return error.body


async def answer_with(policy: Policy, asked: ModelRequest) -> Answer:
    """One step. A malformed call comes back as the text that the model wrote."""
    steering = Steering(asked.max_tokens, asked.stop, asked.must_call, checks_calls=False)
    try:
        reply = await policy.act(asked.messages, tools=asked.offered, steering=steering)
    except PromptTooLong as error:
        message = f"The conversation is too long: {error}."
        raise ApiError(400, message, "context_length_exceeded", "messages") from error
    except TemplateError as error:
        message = f"The model's chat template refuses these messages: {first_line(error)}"
        raise ApiError(400, message, param="messages") from None
    said, step = dict(reply.message), reply.step
    if asked.most_calls and "tool_calls" in said:
        said["tool_calls"] = said["tool_calls"][: asked.most_calls]
    return Answer(said, reply.cut_off, len(step.prompt_ids), len(step.action_ids))
