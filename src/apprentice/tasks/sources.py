"""Plain JSON records from files, from tables in memory and from the Hugging Face Hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

from apprentice.errors import UserError, first_line
from apprentice.tasks.csv_files import read_csv
from apprentice.tasks.files import COMPRESSIONS, files_at, format_of, is_compressed, reading
from apprentice.tasks.json_files import read_json, read_json_lines
from apprentice.tasks.records import Records, checked_records
from apprentice.tasks.typed_tables import is_table, read_parquet, records_in
from apprentice.tasks.workbooks import read_workbook

__all__ = ["HUB_PREFIX", "holds_records", "is_table", "read_records", "records_in"]

HUB_PREFIX = "hf:"

_TEXT_READERS: dict[str, Callable[[Path], Records]] = {
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_lines),
    ".json": read_json,
    **dict.fromkeys((".csv", ".tsv"), read_csv),
    ".txt": read_csv,  # Excel's "Unicode Text" and "Text (Tab delimited)"
}
_READERS = _TEXT_READERS | {".parquet": read_parquet, ".xlsx": read_workbook}
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")


def read_records(source: str | Path) -> Records:
    """The records of a file, a folder, a pattern of files, or `hf:NAME[:CONFIG]:SPLIT`."""
    path = Path(source)
    if str(source).startswith(HUB_PREFIX):
        yield from _hub(str(source))
    elif os.path.isfile(path):
        yield from _file(path)
    else:
        yield from _shards(path)


def holds_records(path: Path) -> bool:
    """Whether its name says so. A `.txt` file among others is more likely prose than a table."""
    return path.is_file() and format_of(path) != ".txt" and _reader(path) is not None


def _reader(path: Path) -> Callable[[Path], Records] | None:
    return (_TEXT_READERS if is_compressed(path) else _READERS).get(format_of(path))


def _file(path: Path) -> Records:
    if not (reader := _reader(path)):
        raise UserError(
            f"Cannot read {path}: its name must end in {', '.join(_READERS)}. "
            f"A text file may add {', '.join(COMPRESSIONS)}."
        )
    with reading(path):
        yield from reader(path)


def _shards(source: Path) -> Records:
    # Spark and Hadoop leave markers such as _SUCCESS.
    files = files_at(source, lambda f: holds_records(f) or f.suffix == source.suffix != "", "_")
    if not files:
        raise UserError(f"{source} holds no file of records ({', '.join(_READERS)}).")
    _check_is_one_split(source, files)
    for file in files:
        # A partitioned table keeps a column in the names of its folders: lang=en/part-0.parquet.
        folders = file.parent.parts[len(source.parts) :] if file.suffix == ".parquet" else ()
        pairs = (name.split("=", 1) for name in folders if "=" in name)
        shared = {unquote(column): unquote(value) for column, value in pairs}
        for record in _file(file):
            yield shared | record if shared else record


def _check_is_one_split(source: Path, files: list[Path]) -> None:
    """A downloaded data set keeps its test tasks beside those for training."""
    if source.is_dir():
        found = (_SPLIT.findall(str(file.relative_to(source)).lower()) for file in files)
        splits = {names[0] for names in found if names}
        if "train" in splits and len(splits) > 1:
            raise UserError(
                f"{source} holds several splits ({', '.join(sorted(splits))}), and would mix "
                f"them. Choose files with a pattern, such as {source / '**' / 'train*'}."
            )


def _hub(source: str) -> Records:
    import datasets

    *names, split = source.removeprefix(HUB_PREFIX).split(":")
    if len(names) not in (1, 2):
        raise UserError(f"Write {source!r} as hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT.")
    try:
        dataset = datasets.load_dataset(*names, split=split)
    except Exception as error:  # the Hub's clients share no base class
        raise UserError(f"Cannot load {source} from the Hub: {first_line(error)}") from None
    return checked_records(dataset, source)
