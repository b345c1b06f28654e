"""Plain JSON records from files and from the Hugging Face Hub."""

from __future__ import annotations

import csv
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from apprentice.errors import UserError, first_line
from apprentice.tasks.tables import read_table

HUB_PREFIX = "hf:"
MAX_RECORD = 16_000_000
"""In characters."""
MAX_NESTING = 64

Records = Iterator[dict[str, Any]]


def read_records(source: str | Path) -> Records:
    """The records of a JSON Lines, JSON, CSV or Parquet file, or of `hf:NAME[:CONFIG]:SPLIT`."""
    if str(source).startswith(HUB_PREFIX):
        yield from _hub(str(source))
        return
    path = Path(source)
    if not path.is_file():
        raise UserError(f"{path} is a folder, not a file." if path.is_dir() else f"No file {path}.")
    if path.suffix.lower() not in _READERS:
        raise UserError(f"Cannot read {path}: its name must end in {', '.join(_READERS)}.")
    try:
        yield from _READERS[path.suffix.lower()](path)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError, csv.Error, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from None


def _record(value: object, where: str, text: str | None = None) -> dict[str, Any]:
    """`text` is the record as JSON, where that is at hand."""
    if not isinstance(value, dict):
        raise UserError(f"{where}: a record must be a JSON object, not {value!r:.40}.")
    if text is None or text.count("[") + text.count("{") > MAX_NESTING:
        level: list[Any] = [value]
        size = 0
        for _ in range(MAX_NESTING):
            inside = [
                v for item in level for v in (item.values() if isinstance(item, dict) else item)
            ]
            size += len(inside) + sum(len(v) for v in inside if isinstance(v, str | bytes))
            if not (level := [v for v in inside if isinstance(v, dict | list)]):
                break
        if level or size > MAX_RECORD:
            raise _too_deep(where) if level else _too_large(where)
    return value


def _too_deep(where: str) -> UserError:
    return UserError(f"{where}: a record may nest {MAX_NESTING} deep at most.")


def _too_large(where: str) -> UserError:
    return UserError(f"{where}: a record may hold {MAX_RECORD:,} characters at most.")


def _json_lines(path: Path) -> Records:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_RECORD + 2), ""), 1):
            where = f"{path}, line {number}"
            if len(line) > MAX_RECORD + 1:
                raise _too_large(where)
            try:
                if not line.isspace():
                    yield _record(json.loads(line), where, line)
            except json.JSONDecodeError as error:
                raise UserError(f"{where}: not JSON ({error.msg}).") from None
            except RecursionError:
                raise _too_deep(where) from None


def _lines_or_array(path: Path) -> Records:
    with path.open(encoding="utf-8-sig") as file:
        is_array = file.read(64).lstrip().startswith("[")
    return _json(path) if is_array else _json_lines(path)


def _json(path: Path) -> Records:
    try:
        records = json.loads(path.read_bytes())
    except RecursionError:
        raise _too_deep(str(path)) from None
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UserError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
        yield from _json_lines(path)  # `datasets` and pandas write JSON Lines under this name
        return
    if not isinstance(records, list):
        raise UserError(f"{path} must hold a JSON array of records.")
    for number, record in enumerate(records, 1):
        yield _record(record, f"{path}, record {number}")


def _table(path: Path) -> Records:
    for line, row in read_table(path, MAX_RECORD):
        yield _record(row, f"{path}, line {line}")


def _parquet(path: Path) -> Records:
    import pyarrow.parquet

    batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
    for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield _record(record, f"{path}, record {number}")


def _hub(source: str) -> Records:
    import datasets

    *names, split = source.removeprefix(HUB_PREFIX).split(":")
    if len(names) not in (1, 2):
        raise UserError(f"Write {source!r} as hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT.")
    try:
        dataset = datasets.load_dataset(*names, split=split)
    except Exception as error:  # the Hub's clients share no base class
        raise UserError(f"Cannot load {source} from the Hub: {first_line(error)}") from None
    yield from dataset


_READERS: dict[str, Callable[[Path], Records]] = {
    ".jsonl": _lines_or_array,
    ".ndjson": _lines_or_array,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
RECORD_SUFFIXES = tuple(_READERS)
