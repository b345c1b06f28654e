"""Plain JSON records from files and from the Hugging Face Hub."""

from __future__ import annotations

import csv
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from apprentice.errors import UserError, first_line

HUB_PREFIX = "hf:"
_SEPARATORS = ",;\t|"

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


def _object(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f"{where}: a record must be a JSON object, not {value!r:.40}.")
    return value


def _json_lines(path: Path) -> Records:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    yield _object(json.loads(line), f"{path}, line {number}")
                except json.JSONDecodeError as error:
                    raise UserError(f"{path}, line {number}: not JSON ({error.msg}).") from None


def _json(path: Path) -> Records:
    try:
        records = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        yield from _json_lines(path)  # `datasets` and pandas write JSON Lines under this name
        return
    if not isinstance(records, list):
        raise UserError(f"{path} must hold a JSON array of records.")
    for number, record in enumerate(records, 1):
        yield _object(record, f"{path}, record {number}")


def _table(path: Path) -> Records:
    """Cells stay the text that was typed."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        header = next((line for line in file if line.strip(_SEPARATORS + " \r\n")), "")
        separator = "\t" if path.suffix.lower() == ".tsv" else max(_SEPARATORS, key=header.count)
        file.seek(0)
        csv.field_size_limit(2**31 - 1)
        spaced = f"{separator} " in header
        reader = csv.reader(file, delimiter=separator, skipinitialspace=spaced, strict=True)
        rows = (row for row in reader if any(cell.strip() for cell in row))
        names = [name.strip() for name in next(rows, [])]
        if len(set(filter(None, names))) < len(list(filter(None, names))):
            raise UserError(f"{path}: two columns have the same name in {names}.")
        for row in rows:
            # Spreadsheets pad rows with empty cells, and pandas leaves its index unnamed.
            unnamed = [c for i, c in enumerate(row) if i and not "".join(names[i : i + 1])]
            if (len(row) < len(names) and any(names[len(row) :])) or any(unnamed):
                raise UserError(
                    f"{path}, line {reader.line_num}: its {len(row)} cells do not fit the header "
                    f"{names}. The first row must name every column, with no title above it."
                )
            yield {name: cell for name, cell in zip(names, row, strict=False) if name}


def _parquet(path: Path) -> Records:
    import pyarrow.parquet

    for batch in pyarrow.parquet.ParquetFile(path).iter_batches():
        yield from batch.to_pylist()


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
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
RECORD_SUFFIXES = tuple(_READERS)
