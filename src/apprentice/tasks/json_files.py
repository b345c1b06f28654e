"""Records in JSON files, whose names often do not say whether they hold an array or lines."""

import json
import re
from pathlib import Path
from typing import Any

from apprentice.errors import UserError
from apprentice.tasks.records import MAX_NESTING, Records, checked_record, checked_records, too_deep
from apprentice.tasks.text_files import TextFile

_WRAPPERS = "data records rows items examples tasks questions demonstrations passages".split()
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def read_json_lines(path: Path) -> Records:
    file = TextFile(path)
    return _whole(file) if file.start().lstrip().startswith("[") else _lines(file)


def read_json(path: Path) -> Records:
    file = TextFile(path)
    # `datasets` and pandas write JSON Lines under this name.
    return _lines(file) if _holds_lines(file) else _whole(file)


def _holds_lines(file: TextFile) -> bool:
    try:
        first = json.loads(file.start())
    except (ValueError, RecursionError):
        return False
    filled = (line for line in file.lines() if not line.isspace())
    return isinstance(first, dict) and bool(next(filled) and next(filled, None))


def _lines(file: TextFile) -> Records:
    for number, line in enumerate(file.lines(), 1):
        # Files that were joined end to end each bring their byte-order mark.
        if text := line.removeprefix("\ufeff").rstrip():
            record = _parsed(text, file.path, number)
            is_plain = (  # told from the text, which is much quicker than walking the record
                isinstance(record, dict)
                and text.count("[") + text.count("{") <= MAX_NESTING
                and not _SURROGATE_ESCAPE.search(text)
            )
            yield record if is_plain else checked_record(record, f"{file.path}, line {number}")


def _whole(file: TextFile) -> Records:
    content = _parsed(file.read(), file.path)
    records = _unwrapped(content, file.path) if isinstance(content, dict) else content
    if not isinstance(records, list):
        raise UserError(f"{file.path} must hold a JSON array of records.")
    yield from checked_records(records, file.path)


def _unwrapped(content: dict[str, Any], path: Path) -> list[Any]:
    """The array in `{"version": 2, "data": [...]}`. A lone record may hold arrays too."""
    firsts = {name: v[0] for name, v in content.items() if isinstance(v, list) and v}
    arrays = [name for name, first in firsts.items() if isinstance(first, dict)]
    if len(arrays) == 1:
        records: list[Any] = content[arrays[0]]
        if arrays[0].lower() in _WRAPPERS or (len(content) == 1 and "role" not in records[0]):
            return records
    raise UserError(
        f'{path} must hold a JSON array of records, alone or under "data". '
        f"It holds one object, with the fields {list(content)!r:.200}."
    )


def _parsed(text: str, path: Path, line: int | None = None) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 20) : error.pos + 20]
        raise UserError(
            f"{path}, line {line or error.lineno}: not JSON ({error.msg}), near {near!r}."
        ) from None
    except RecursionError:
        raise too_deep(f"{path}, line {line}" if line else str(path)) from None
