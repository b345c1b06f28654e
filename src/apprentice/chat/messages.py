"""Tool calls, and the messages that carry them."""

import json
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from apprentice.episode import Message

ToolSchema = dict[str, Any]
Schemas = Sequence[ToolSchema]

NOTE = "note"
"""A message's key for text that follows its content and is never shortened."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    error: str | None = None
    """Why the call could not be read, in words meant for the model."""

    def result(self, text: str) -> Message:
        """The message that answers this call."""
        return {"role": "tool", "name": self.name, "tool_call_id": self.id, "content": text}


@dataclass(frozen=True)
class Parsed:
    """A reply as the agent's code sees it."""

    text: str
    calls: list[ToolCall]
    message: Message


def tool_schema(name: str, description: str, parameters: dict[str, Any]) -> ToolSchema:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def call_id(number: int) -> str:
    return f"call{number:05d}"  # Mistral's templates insist on nine characters


def assistant_message(content: str, calls: Sequence[ToolCall] = ()) -> Message:
    message: Message = {"role": "assistant", "content": content}
    for number, call in enumerate(calls):
        function = {"name": call.name, "arguments": call.arguments}
        written = {"type": "function", "id": call.id or call_id(number), "function": function}
        message.setdefault("tool_calls", []).append(written)
    return message


def shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    earlier = re.search(r"\.\.\. \[shortened from (\d+) characters\]$", text[-60:])
    return f"{text[:limit]}... [shortened from {earlier[1] if earlier else len(text)} characters]"


def to_openai(message: Message) -> Message:
    """OpenAI's layout has arguments as JSON text."""
    result = deepcopy(message)
    for call in result.get("tool_calls", []):
        if not isinstance(arguments := call["function"]["arguments"], str):
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    if result.get("tool_calls"):
        result["content"] = result["content"] or None
    return result
