"""Plain data, however JSON, a spreadsheet, NumPy or pandas gives it."""

from collections.abc import Iterator
from datetime import date
from numbers import Number


def levels(value: object) -> Iterator[list[object]]:
    """The value, then all that it holds, then all that those hold. No depth is too great."""
    level = [value]
    while level:
        yield level
        holders = (item for item in level if isinstance(item, dict | list | tuple))
        level = [item for h in holders for item in (h.values() if isinstance(h, dict) else h)]


def is_missing(value: object) -> bool:
    if isinstance(value, Number | date):
        return value != value  # NaN, or pandas' NaT
    return value is None or type(value).__name__ == "NAType"


def is_empty(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else is_missing(value)
