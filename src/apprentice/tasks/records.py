"""What every record must satisfy, wherever it comes from."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from apprentice.errors import UserError

MAX_RECORD = 16_000_000
"""In characters."""
MAX_NESTING = 64

Records = Iterator[dict[str, Any]]

_SURROGATE = re.compile("[\ud800-\udfff]")


def checked_record(value: object, where: str) -> dict[str, Any]:
    """`value` itself, if it is an object within the limits whose text a tokenizer can take."""
    if not isinstance(value, dict):
        raise UserError(f"{where}: a record must be a JSON object, not {value!r:.40}.")
    level: list[Any] = [value]
    size = 0
    for _ in range(MAX_NESTING):
        below = []
        for holder in level:
            size += len(holder)
            if isinstance(holder, dict):
                check_text("".join(name for name in holder if isinstance(name, str)), where)
            for item in holder.values() if isinstance(holder, dict) else holder:
                if isinstance(item, str | bytes):
                    size += len(item)
                    if isinstance(item, str) and size <= MAX_RECORD:
                        check_text(item, where)
                elif isinstance(item, dict | list | tuple):
                    below.append(item)
            if size > MAX_RECORD:
                raise too_large(where)
        if not (level := below):
            return value
    raise too_deep(where)


def check_text(text: str, where: str) -> None:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        before = text[max(0, half.start() - 30) : half.start()]
        raise UserError(
            f"{where}: after {before!r} stands half of an emoji or other character (the lone "
            f"surrogate {half[0]!r}), as when text is cut short. Remove it, or restore the rest."
        )


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: a record may nest {MAX_NESTING} deep at most.")


def too_large(where: str) -> UserError:
    return UserError(f"{where}: a record may hold {MAX_RECORD:,} characters at most.")
