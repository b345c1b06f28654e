"""A message's content, as typed parts. A new kind of content is a class and a row of `_READERS`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product
from typing import Any

from apprentice.errors import UserError


class BadMessage(UserError, ValueError):
    """A message that the model could not be shown, or taught, as it was given."""


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Unsupported:
    """A part that the model cannot be shown, such as an image."""

    kind: str

    @property
    def text(self) -> str:
        """What stands for it where it is left out, and not refused."""
        return f"[{self.kind}]"


Part = Text | Unsupported


def _text(field: str, kind: str, item: Mapping[str, Any]) -> Part:
    if not isinstance(text := item.get(field), str):
        raise BadMessage(f"a part of the type {kind!r} has no text")
    return Text(text)


def _unsupported(kind: str, item: Mapping[str, Any]) -> Part:
    return Unsupported(kind)


_MEDIA = ("image", "audio", "video", "file", "document")
_MEDIA_TYPES = [*map("".join, product(("", "input_"), _MEDIA, ("", "_url", "_file")))]
_READERS: dict[str, Callable[[str, Mapping[str, Any]], Part]] = {
    **dict.fromkeys(("text", "input_text", "output_text"), partial(_text, "text")),
    "refusal": partial(_text, "refusal"),
    **dict.fromkeys(_MEDIA_TYPES, _unsupported),
}
"""By the `type` that an API gives the part."""


def plain_data(value: Any) -> Any:
    """An SDK's object as its fields, and an array as a list."""
    for method in ("model_dump", "tolist"):
        if callable(convert := getattr(value, method, None)):
            return convert()
    return value


def part_of(item: object) -> Part:
    if isinstance(item := plain_data(item), str):
        return Text(item)
    if not isinstance(item, Mapping):
        return Unsupported(type(item).__name__)
    # Gemini and Bedrock name a part by its field.
    filled = [str(key) for key, value in item.items() if value is not None]
    kind = str(item.get("type") or ", ".join(filled))
    return _READERS.get(kind, _unsupported)(kind, item)


def parts_of(content: object, is_result: bool = False) -> list[Part]:
    """A tool's result may also be any JSON data."""
    content = plain_data(content)
    items = [*map(plain_data, content)] if isinstance(content, list | tuple) else [content]
    has_parts = any(isinstance(i, Mapping) and str(i.get("type")) in _READERS for i in items)
    is_data = is_result and not isinstance(content, str) and not has_parts
    if is_data or isinstance(content, int | float):
        try:
            return [Text(json.dumps(content, ensure_ascii=False, allow_nan=False))]
        except (TypeError, ValueError):
            raise BadMessage(f"its content is neither text nor JSON: {content!r:.60}") from None
    return [*map(part_of, items)]


def as_content(parts: list[Part], is_reply: bool = False) -> str:
    """What a chat template takes. Many drop a list of parts, or show it as Python would.

    A new line keeps two parts from running together. A reply's parts are pieces of one text, which
    keeps its sampled ids only if nothing is added.
    """
    for part in parts:
        if isinstance(part, Unsupported):
            raise BadMessage(f"only text is supported, and a part has the type {part.kind[:60]!r}")
    texts = [part.text for part in parts if part.text]
    return "".join(
        text if is_reply or before[-1].isspace() or text[0].isspace() else f"\n{text}"
        for before, text in pairwise([" ", *texts])
    )
