"""The values that settings take, and reading one from the text of `--set key=value`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Part = Annotated[float, Field(gt=0, lt=1)]
_PATH_AS_TEXT = BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v)
Location = Annotated[str, _PATH_AS_TEXT, Field(min_length=1)]


class Typed(str):
    """A value as it was typed, for a setting of a recipe's own, whose type is not yet known."""


def read_as(annotation: Any, text: str) -> Any:
    """The first reading that the type takes. If none fits, the text, for the setting to refuse."""
    try:
        adapter = TypeAdapter(annotation)
    except pydantic.PydanticSchemaGenerationError:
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
