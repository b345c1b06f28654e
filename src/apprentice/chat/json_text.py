"""JSON as a model writes it: in the middle of a reply, and often broken."""

import json
import re
from typing import Any

from apprentice.core.values import levels

MAX_NESTING = 32

STRING = r'"(?:[^"\\]|\\.)*+"'
# No marker of a call can be spelt with these, so outside a string the next call ends the match.
_COULD_BE_JSON = re.compile(rf"(?:{STRING}|[\s\d{{}}\[\],:.+\-Eaeflnrstu])*+")
INVALID = "it is not valid JSON"


def load(text: str) -> Any:
    """The value that is the whole text. A `ValueError` tells the model what is off."""
    value, end = load_at(text, 0)
    if text[end:].strip():
        raise ValueError(INVALID)
    return value


def load_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends."""
    # The decoder gets a slice, since each of its errors counts all the lines before it.
    run = _COULD_BE_JSON.match(text, start)
    assert run is not None
    written = run[0].lstrip()
    try:
        value, length = json.JSONDecoder().raw_decode(written)
    except (ValueError, RecursionError):
        raise ValueError(INVALID) from None
    return storable(value), run.end() - len(written) + length


def storable(value: Any) -> Any:
    """The value as JSON that can be rendered again: not too deep, and with no lone surrogates."""
    try:
        value = json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (ValueError, TypeError, RecursionError):
        raise ValueError(INVALID) from None
    if len([*levels(value)]) > MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} deep")
    return value
