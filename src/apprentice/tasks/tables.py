"""CSV and TSV files as spreadsheets and people write them. Cells stay the text that was typed."""

from __future__ import annotations

import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, TextIO

from apprentice.errors import UserError

log = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 8
_COLUMN_NAME = re.compile(r"[^\W\d][^.?!]{0,40}|[\w.]+")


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


def read_table(path: Path, longest_cell: int) -> Iterator[tuple[int, Row]]:
    """Each record, with its line."""
    csv.field_size_limit(max(csv.field_size_limit(), longest_cell))
    with path.open(encoding="utf-8-sig", newline="") as file:
        header_line, header = _header(file)
        separator = "\t" if path.suffix.lower() == ".tsv" else _separator(header)
        file.seek(0)
        lines = islice(file, header_line, None)
        spaced = f"{separator} " in header
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
        rows = (row for row in reader if any(cell.strip() for cell in row))
        try:
            names = [name.strip() for name in next(rows, [])]
            if len(set(filter(None, names))) < len(list(filter(None, names))):
                raise csv.Error(f"two columns have the same name in {names}")
            for row in rows:
                yield header_line + reader.line_num, _record(names, row)
        except csv.Error as error:
            raise UserError(f"{path}, line {header_line + reader.line_num}: {error}.") from None


def _record(names: list[str], row: list[str]) -> Row:
    # Spreadsheets pad rows with empty cells, and pandas leaves its index unnamed.
    unnamed = [cell for i, cell in enumerate(row) if i and not "".join(names[i : i + 1])]
    if (len(row) < len(names) and any(names[len(row) :])) or any(unnamed):
        raise csv.Error(
            f"its {len(row)} cells do not fit the header {names}. The first row must name every "
            "column, and a cell with the separator in it needs quotes"
        )
    return Row((name, cell) for name, cell in zip(names, row, strict=False) if name)


def _separator(line: str) -> str:
    return max(_SEPARATORS, key=line.count)


def _header(file: TextIO) -> tuple[int, str]:
    """The first line with text, unless that is plainly a title above a row of names."""
    filled = ((n, line) for n, line in enumerate(file) if line.strip(_SEPARATORS + " \r\n"))
    top = list(islice(filled, _MOST_TITLE_LINES + 2))
    if not top or top[0][1].strip().isidentifier():  # one bare word may name the only column
        return top[0] if top else (0, "")
    for (number, line), (_, below) in pairwise(top):
        separator = _separator(line)
        first, *others = (cell.strip() for cell in next(csv.reader([line], delimiter=separator)))
        if line.count('"') % 2:  # a cell that goes on over several lines
            break
        if any(others):
            is_names = all(_COLUMN_NAME.fullmatch(name) for name in (first, *others) if name)
            # In a file of one column, a line of prose may happen to hold a comma.
            if number > top[0][0] and is_names and separator in below and ", " not in line:
                log.warning(
                    "%s: taking line %d as the header, under a title.", file.name, number + 1
                )
                return number, line
            break
    return top[0]
