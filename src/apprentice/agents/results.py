"""What a tool returns, as the text that the model reads."""

import dataclasses
import json
import math
import sqlite3
from collections.abc import Iterable, Mapping, Set
from enum import Enum
from itertools import islice
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from apprentice.chat.messages import shorten
from apprentice.core.values import is_missing

MAX_RESULT_CHARS = 1_000_000
"""No more of a result is kept, even for a process reward to read."""


def as_text(result: object) -> str:
    """Text stays as it is, and anything else becomes JSON."""
    text = _plain(result)
    if not isinstance(result, str | bytes):
        text = json.dumps(text, ensure_ascii=False)
    # Tokenizers refuse lone surrogates.
    return shorten(text, MAX_RESULT_CHARS).encode(errors="replace").decode()


def _plain(value: Any) -> Any:
    """Containers are walked here, since pydantic gives up on a whole result at one odd byte."""
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, str | int):
        return value
    if is_missing(value):
        return None
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    if isinstance(value, sqlite3.Row):
        return _labelled(zip(value.keys(), value, strict=True))
    if isinstance(value, Mapping) or (hasattr(value, "iloc") and hasattr(value, "items")):
        return _labelled(value.items())
    if (dtype := str(getattr(value, "dtype", ""))) in ("datetime64[ns]", "timedelta64[ns]"):
        value = value.astype(dtype.replace("[ns]", "[us]"))  # or `tolist` gives integers
    if isinstance(value, BaseModel):  # its own serializers apply
        return _plain(to_jsonable_python(value, by_alias=False, fallback=_plain))
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value) if f.repr}
    for method in ("to_dict", "tolist"):  # tables and arrays
        if hasattr(value, method):
            return _plain(getattr(value, method)())
    if isinstance(value, Set):  # whose order differs from one process to the next
        return sorted(map(_plain, value), key=repr)
    if isinstance(value, Iterable):
        return [_plain(item) for item in islice(value, MAX_RESULT_CHARS)]
    return to_jsonable_python(value, fallback=_unknown)


def _labelled(pairs: Iterable[tuple[object, object]]) -> Any:
    """An object, or where a label repeats, as a table's may, a list of one object for each."""
    plain = [(_key(key), _plain(item)) for key, item in pairs]
    whole = dict(plain)
    return whole if len(whole) == len(plain) else [{key: item} for key, item in plain]


def _key(key: object) -> str:
    plain = _plain(key)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _unknown(value: object) -> Any:
    """Its own text if it has one. The default text is only an address in memory."""
    kind: Any = type(value)
    has_own_repr = kind.__repr__ not in (object.__repr__, SimpleNamespace.__repr__)
    if has_own_repr or kind.__str__ is not object.__str__:
        return str(value)
    fields = getattr(value, "__dict__", {})
    return _plain({name: item for name, item in fields.items() if not name.startswith("_")})
