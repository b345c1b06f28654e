"""The text of `--set key=value`, read as its setting's type."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError


class Typed(str):
    """A value as it was typed, for a setting of a recipe's own, whose type is not yet known."""


def read_as(annotation: Any, text: str) -> Any:
    """The first reading that the type takes. If none fits, the text, for the setting to refuse."""
    try:
        adapter = TypeAdapter(annotation)
    except PydanticSchemaGenerationError:
        return str(text)
    bare, readings = text.strip(), list[Any]()
    if bare.lower() in ("none", "null"):
        readings += [None, [], {}]
    elif bare.startswith(("[", "{")) or bare.lower() in ('"none"', '"null"'):
        with suppress(ValueError):
            readings.append(json.loads(bare))
    parts = [part.strip() for part in bare.split(",") if part.strip()]
    readings += [str(text), bare, *[parts] * (not bare.startswith(("[", "{")))]
    with suppress(ValueError):
        readings.append(json.loads(bare))  # as for a choice among numbers
    for reading in readings:
        with suppress(ValidationError):
            adapter.validate_python(reading)
            return reading
    return str(text)
