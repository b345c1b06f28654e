"""Rules for text from models, tools and files: where its words end, and how to show it."""

import json
import re

from rich.text import Text

from apprentice.episode import Message

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Line_Break=Complex_Context}"
"""For a set in `regex`: Chinese, Japanese, and the scripts such as Thai that have no spaces."""

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain_text(text: str) -> str:
    """Never a command to the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def plain(text: str, style: str = "") -> Text:
    """Never markup either."""
    return Text(plain_text(text), style)


def folded(text: str) -> str:
    """For comparing, whatever the letter case and spacing."""
    return " ".join(text.casefold().split())


def message_text(message: Message) -> str:
    functions = (call["function"] for call in message.get("tool_calls") or [])
    calls = [f"{f['name']} {json.dumps(f['arguments'], ensure_ascii=False)}" for f in functions]
    return "\n".join(filter(None, [str(message.get("content") or ""), *calls]))
