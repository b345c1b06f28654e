"""Messages between OpenAI's layout and the one that chat templates take."""

from __future__ import annotations

import json
from collections.abc import Iterable
from copy import deepcopy

from apprentice.episode import Message

_ROLES = {"developer": "system"} | {r: r for r in ("system", "user", "assistant", "tool")}


def from_openai(messages: Iterable[Message]) -> list[Message]:
    """OpenAI has arguments as JSON text, content as null or as parts, and nameless results."""
    result, names = [], {}
    for given in messages:
        if given["role"] not in _ROLES:
            raise ValueError(f"{given['role']!r} is not a role")
        message = {key: value for key, value in deepcopy(given).items() if value is not None}
        content = message.get("content", "") if message.get("tool_calls") else message["content"]
        if isinstance(content, list):
            content = "".join(map(_text_of, content))
        for call in message.get("tool_calls", []):
            function = call["function"]
            names[call.get("id", "")] = function["name"]
            if isinstance(function["arguments"], str):
                function["arguments"] = json.loads(function["arguments"] or "{}")
        if message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])
        result.append(message | {"role": _ROLES[given["role"]], "content": content})
    return result


def to_openai(message: Message) -> Message:
    result = deepcopy(message)
    for call in result.get("tool_calls", []):
        if not isinstance(arguments := call["function"]["arguments"], str):
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    if result.get("tool_calls"):
        result["content"] = result["content"] or None
    return result


def _text_of(part: Message) -> str:
    if not isinstance(text := part.get("text", part.get("refusal")), str):
        raise ValueError(f"only text is supported, and a part has the type {part.get('type')!r}")
    return text
