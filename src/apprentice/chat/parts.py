"""A message's content, as typed parts."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal, TypedDict

from apprentice.errors import UserError


class BadMessage(UserError, ValueError):
    """A message that the model could not be shown, or taught, as it was given."""


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


Part = TextPart
"""Every kind of content that a model can be shown."""

_TEXT_FIELDS = dict.fromkeys(("text", "input_text", "output_text"), "text") | {"refusal": "refusal"}
"""The field that holds the text, by the type of the part."""
_MEDIA = re.compile(r"(input_)?(image|audio|video|file|document)(_url|_file)?")


def plain_data(value: Any) -> Any:
    """An SDK's object as its fields, and an array as a list."""
    for method in ("model_dump", "tolist"):
        if callable(convert := getattr(value, method, None)):
            return convert()
    return value


def parts_of(content: object, is_result: bool = False) -> list[Part]:
    """A tool's result may also be any JSON data."""
    content = plain_data(content)
    items = [*map(plain_data, content)] if isinstance(content, list | tuple) else [content]
    is_data = is_result and not isinstance(content, str) and not any(map(_is_typed, items))
    if is_data or isinstance(content, int | float):
        try:
            items = [json.dumps(content, ensure_ascii=False, allow_nan=False)]
        except (TypeError, ValueError):
            raise BadMessage(f"its content is neither text nor JSON: {content!r:.60}") from None
    return [_part(item) for item in items]


def as_content(parts: list[Part], is_reply: bool = False) -> str:
    """What a chat template takes. Many drop a list of parts, or show it as Python would.

    A new line keeps two parts from running together. A reply's parts are pieces of one text, which
    keeps its sampled ids only if nothing is added.
    """
    texts = [part["text"] for part in parts if part["text"]]
    return "".join(
        text if is_reply or before[-1].isspace() or text[0].isspace() else f"\n{text}"
        for before, text in pairwise([" ", *texts])
    )


def _is_typed(item: object) -> bool:
    kind = str(item.get("type")) if isinstance(item, Mapping) else ""
    return kind in _TEXT_FIELDS or bool(_MEDIA.fullmatch(kind))


def _part(item: object) -> Part:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    if not isinstance(item, Mapping):
        raise BadMessage(f"only text is supported, and its content holds a {type(item).__name__}")
    # Gemini and Bedrock name a part by its field.
    filled = [str(key) for key, value in item.items() if value is not None]
    kind = str(item.get("type") or ", ".join(filled))
    if kind not in _TEXT_FIELDS:
        raise BadMessage(f"only text is supported, and a part has the type {kind[:60]!r}")
    if not isinstance(text := item.get(_TEXT_FIELDS[kind]), str):
        raise BadMessage(f"a part of the type {kind!r} has no text")
    return {"type": "text", "text": text}
