"""Text from models, tools and files, made fit to show."""

from __future__ import annotations

import json
import re

from rich.text import Text

from apprentice.episode import Message

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain_text(text: str) -> str:
    """Never a command to the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def plain(text: str, style: str = "") -> Text:
    """Never markup either."""
    return Text(plain_text(text), style)


def message_text(message: Message) -> str:
    functions = (call["function"] for call in message.get("tool_calls") or [])
    calls = [f"{f['name']} {json.dumps(f['arguments'], ensure_ascii=False)}" for f in functions]
    return "\n".join(filter(None, [str(message.get("content") or ""), *calls]))
