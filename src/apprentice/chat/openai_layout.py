"""Messages between OpenAI's layout and the one that chat templates take."""

from __future__ import annotations

import json
from collections.abc import Iterable
from copy import deepcopy

from apprentice.chat.normalising import normalized
from apprentice.episode import Message


def from_openai(messages: Iterable[Message]) -> list[Message]:
    """OpenAI has arguments as JSON text, content as null or as parts, and nameless results."""
    return normalized(messages)


def to_openai(message: Message) -> Message:
    result = deepcopy(message)
    for call in result.get("tool_calls", []):
        if not isinstance(arguments := call["function"]["arguments"], str):
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    if result.get("tool_calls"):
        result["content"] = result["content"] or None
    return result
