"""An empty cell, however JSON, a spreadsheet, NumPy or pandas gives it."""

from datetime import date
from numbers import Number


def is_missing(value: object) -> bool:
    if isinstance(value, Number | date):
        return value != value  # NaN, or pandas' NaT
    return value is None or type(value).__name__ == "NAType"


def is_empty(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else is_missing(value)
