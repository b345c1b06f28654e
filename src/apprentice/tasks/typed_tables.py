"""Records from typed columns: Parquet files, and tables in memory."""

import datetime
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import count
from pathlib import Path
from typing import Any
from uuid import UUID

from apprentice.core.values import is_missing
from apprentice.errors import UserError
from apprentice.tasks.files import reading
from apprentice.tasks.records import Records, Row, check_names, checked_record, too_deep

_BATCH = 1024


def read_parquet(path: Path) -> Records:
    import pyarrow.parquet

    with reading(path, "Parquet"), pyarrow.parquet.ParquetFile(path) as file:
        yield from _arrow_records(file.iter_batches(_BATCH), str(path))


def is_table(value: object) -> bool:
    """Whether it is a pandas `DataFrame`, a `datasets.Dataset`, or a table in Arrow's layout."""
    is_arrow = hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")
    datasets = sys.modules.get("datasets")  # if it was never imported, this is none of its objects
    is_dataset = datasets and isinstance(value, datasets.Dataset | datasets.IterableDataset)
    return bool(is_arrow or is_dataset or hasattr(value, "itertuples"))


def records_in(table: Any) -> list[Row]:
    """The rows of anything that `is_table`, as plain JSON. A missing value is None."""
    name, records = f"The {type(table).__name__}", []
    rows: Iterable[Any] = table
    if hasattr(table, "itertuples"):
        rows = _frame_rows(table, name)
    elif hasattr(table, "__arrow_c_stream__"):
        import pyarrow

        rows = _arrow_records(pyarrow.table(table).to_batches(_BATCH), name)
    for number, row in enumerate(rows, 1):
        where = f"{name}, record {number}"
        try:
            records.append(Row(checked_record(_plain(row), where)))
        except RecursionError:
            raise too_deep(where) from None
    return records


def _frame_rows(frame: Any, name: str) -> Records:
    # An index with a name is a column that was set aside. One without only counts the rows.
    if named := [n for n in frame.index.names if n is not None and n not in frame.columns]:
        frame = frame.reset_index(named)
    names = [str(column) for column in frame.columns]
    check_names(names, name)
    return (dict(zip(names, row, strict=True)) for row in frame.itertuples(False, None))


def _plain(value: Any) -> Any:
    if type(value) is str:  # most are, and the tests below are slow
        return value
    if is_missing(value):
        return None
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal | UUID):
        return str(value)
    if hasattr(value, "tolist"):  # numpy's and torch's arrays and scalars
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value


def _arrow_records(batches: Iterable[Any], source: str) -> Records:
    numbers = count(1)
    for batch in batches:
        check_names(batch.schema.names, source)
        rows = _rows(batch)
        for _ in range(len(batch)):
            where = f"{source}, record {next(numbers)}"
            try:
                yield checked_record(next(rows), where)
            except UnicodeDecodeError:
                raise UserError(f"{where}: its text is not UTF-8, or has half an emoji.") from None


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    try:
        rows = batch.to_pylist()
    except UnicodeDecodeError:  # one at a time, so that the error comes at its own record
        rows = (batch.slice(index, 1).to_pylist()[0] for index in range(len(batch)))
    encoded = [field for field in batch.schema if _encodes_objects(field.type)]
    for row in rows:
        yield row | {field.name: _decoded(row[field.name], field.type) for field in encoded}


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _encodes_objects(kind: Any) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return _is_json(kind) or hasattr(kind, "key_type") or any(map(_encodes_objects, inner))


def _decoded(value: Any, kind: Any) -> Any:
    """Objects whose keys differ are stored exactly as maps or as JSON, and come back as written.

    A struct has every key in every row, so its padding cannot be told from a true null.
    """
    if value is None or not _encodes_objects(kind):
        return value
    if _is_json(kind):
        return json.loads(value)
    if hasattr(kind, "key_type"):
        return {name: _decoded(item, kind.item_type) for name, item in value}
    if isinstance(value, dict):
        return {name: _decoded(item, kind.field(name).type) for name, item in value.items()}
    return [_decoded(item, kind.value_type) for item in value]
