"""What every record must satisfy, wherever it comes from."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from apprentice.core.values import levels
from apprentice.errors import UserError

MAX_RECORD = 16_000_000
"""In characters."""
MAX_NESTING = 64

Records = Iterator[dict[str, Any]]

_SURROGATE = re.compile("[\ud800-\udfff]")


class Row(dict[str, Any]):
    """A record whose fields are found in any letter case, as in a spreadsheet."""

    def _name(self, wanted: Any) -> Any:
        if isinstance(wanted, str) and not super().__contains__(wanted):
            alike = [name for name in self if name.casefold() == wanted.casefold()]
            return alike[0] if len(alike) == 1 else wanted
        return wanted

    def __getitem__(self, name: Any) -> Any:
        return super().__getitem__(self._name(name))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self._name(name))

    def get(self, name: Any, default: Any = None) -> Any:
        return super().get(self._name(name), default)


def checked_records(values: Iterable[object], source: object) -> Records:
    for number, value in enumerate(values, 1):
        yield checked_record(value, f"{source}, record {number}")


def checked_record(value: object, where: str) -> dict[str, Any]:
    """`value` itself, if it is an object within the limits whose text a tokenizer can take."""
    if not isinstance(value, dict):
        raise UserError(f"{where}: a record must be a JSON object, not {value!r:.40}.")
    size = 0
    for depth, level in enumerate(levels(value)):
        for item in (it for it in level if isinstance(it, (str, bytes, dict, list, tuple))):
            if (size := size + len(item)) > MAX_RECORD:
                raise too_big(where)
            if isinstance(item, str):
                _check_text(item, where)
            elif depth == MAX_NESTING and not isinstance(item, bytes):
                raise too_deep(where)
            elif isinstance(item, dict):
                _check_text("".join(name for name in item if isinstance(name, str)), where)
    return value


def _check_text(text: str, where: str) -> None:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        before = text[max(0, half.start() - 30) : half.start()]
        raise UserError(
            f"{where}: after {before!r} stands half of an emoji or other character (the lone "
            f"surrogate {half[0]!r}), as when text is cut short. Remove it, or restore the rest."
        )


def check_names(names: Sequence[str], where: str) -> None:
    if len(set(filter(None, names))) < len(list(filter(None, names))):
        raise UserError(f"{where}: two columns have the same name in {names}.")


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: a record may nest {MAX_NESTING} deep at most.")


def too_big(where: str) -> UserError:
    return UserError(f"{where}: a record may hold {MAX_RECORD:,} characters at most.")
