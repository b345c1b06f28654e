"""An environment's observation as text, with nothing rounded, converted or escaped."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np


def as_text(observation: Any) -> str:
    """Text is itself, and an array of characters is its rows. The rest is laid out like JSON."""
    text = _own_text(observation)
    return _laid_out(observation) if text is None else text


def _own_text(value: Any) -> str | None:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "US" and value.ndim <= 2:
        rows = [[as_text(cell) for cell in row] for row in np.atleast_2d(value)]
        if not value.ndim or all(len(cell) == 1 for row in rows for cell in row):
            return "\n".join(map("".join, rows))
    return None


def _laid_out(value: Any) -> str:
    if (text := _own_text(value)) is not None:
        return f'"{text}"'
    if isinstance(value, Mapping):
        return "{" + ", ".join(f'"{key}": {_laid_out(item)}' for key, item in value.items()) + "}"
    if isinstance(value, np.ndarray) and not value.ndim:
        return _laid_out(value[()])
    if isinstance(value, list | tuple | np.ndarray):
        return f"[{', '.join(map(_laid_out, value))}]"
    if value is None or isinstance(value, bool | np.bool_):
        return json.dumps(None if value is None else bool(value))
    return str(value)  # for NumPy's floats, the fewest digits that tell it from its neighbours
