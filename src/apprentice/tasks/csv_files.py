"""CSV and TSV files as spreadsheets and people write them. Cells stay the text that was typed."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path

from apprentice.errors import UserError
from apprentice.tasks.files import format_of
from apprentice.tasks.records import MAX_RECORD, Records, Row, check_names, checked_record, too_big
from apprentice.tasks.text_files import TextFile

log = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 8
_COLUMN_NAME = re.compile(r"[^\W\d][^.?!]{0,40}|[\w.]+")
_QUOTING = 'A cell that begins with a quote must be put in quotes, with its own quotes doubled ("")'


def read_csv(path: Path) -> Records:
    expects_tabs = format_of(path) != ".csv"
    return table_records(TextFile(path).lines(), f"{path}, line", expects_tabs=expects_tabs)


def table_records(
    lines: Iterable[str], place: str, separator: str | None = None, expects_tabs: bool = False
) -> Records:
    """`place`, followed by a line's number, is how messages name that line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    numbered = enumerate(lines, 1)
    top = _top(numbered)
    filled = [(number, line) for number, line in top if _has_text(line)]
    if not filled:
        return
    position = _header(filled)
    (start, header), below = filled[position], [line for _, line in filled[position + 1 :]]
    if position:
        log.warning("%s %d is taken as the header, under a title.", place, start)
    separator = separator or _separator(header)
    # In a TSV file of one column, the header may happen to hold a comma.
    is_other = "\t" not in header and all(separator in line for line in [header, *below[:1]])
    if expects_tabs and not is_other:
        separator = "\t"
    body = chain((entry for entry in top if entry[0] >= start), numbered)
    rows = _rows(body, place, separator, spaced=f"{separator} " in header)
    where, first = next(rows, (place, []))
    names = [name.strip() for name in first]
    check_names(names, where)
    for where, row in rows:
        if len(row) > 1 and [row[0].removeprefix("\ufeff"), *row[1:]] == first:
            log.warning("%s repeats the header, and is left out.", where)
        else:
            yield checked_record(_record(names, row, where), where)


def _rows(
    numbered: Iterable[tuple[int, str]], place: str, separator: str, spaced: bool
) -> Iterator[tuple[str, list[str]]]:
    """Each row with text, and the place where it begins."""
    where, size, width, has_warned = place, 0, 0, False
    taken: list[str] = []

    def lines() -> Iterator[str]:
        nonlocal where, size
        for number, line in numbered:
            if not taken:
                where, size = f"{place} {number}", 0
            taken.append(line)
            if (size := size + len(line)) > MAX_RECORD:
                raise too_big(where)
            yield line

    try:
        for row in csv.reader(lines(), delimiter=separator, skipinitialspace=spaced, strict=True):
            if len(taken) > 1 and _could_be_rows(taken, separator, width):
                doubt = f"{where}: a quote joins {len(taken)} lines that could each be a row"
                # Many TSV files quote nothing, and text seldom has tabs. Commas are common.
                if separator == "\t" and width > 1:
                    raise UserError(f"{doubt}. {_QUOTING}. If they are one row, save it as CSV.")
                if not has_warned and (width > 1 or separator == "\t"):
                    log.warning("%s. They are read as one.", doubt)
                    has_warned = True
            taken.clear()
            if any(cell.strip() for cell in row):
                width = width or len(row)
                yield where, row
    except csv.Error as error:
        raise UserError(f"{where}: {str(error).replace(chr(9), 'tab')}. {_QUOTING}.") from None


def _could_be_rows(lines: list[str], separator: str, width: int) -> bool:
    """Two lines that fit the header are enough with tabs. With commas, all must fit."""
    filled = [line for line in lines if line.strip()]
    fitting = sum(
        line.rstrip(separator + " \r\n").count(separator) < width <= line.count(separator) + 1
        for line in filled
        if line is filled[0] or not line.startswith("\t")  # which is indented code
    )
    return fitting >= (2 if separator == "\t" else len(filled))


def _record(names: list[str], row: list[str], where: str) -> Row:
    # Spreadsheets pad rows with empty cells, and pandas leaves its index unnamed.
    unnamed = [cell for i, cell in enumerate(row) if i and not "".join(names[i : i + 1])]
    if (len(row) < len(names) and any(names[len(row) :])) or any(unnamed):
        raise UserError(
            f"{where}: its {len(row)} cells do not fit the header {names}. The first row must "
            "name every column, and a cell with the separator in it needs quotes."
        )
    return Row((name, cell) for name, cell in zip(names, row, strict=False) if name)


def _separator(line: str) -> str:
    return max(_SEPARATORS, key=re.sub(r'"[^"]*"', "", line).count)


def _has_text(line: str) -> bool:
    return bool(line.strip(_SEPARATORS + " \r\n"))


def _top(numbered: Iterator[tuple[int, str]]) -> list[tuple[int, str]]:
    """From the first line with text, enough lines to find the header in."""
    top: list[tuple[int, str]] = []
    filled = 0
    for number, line in numbered:
        if filled := filled + _has_text(line):
            top.append((number, line))
        if filled == _MOST_TITLE_LINES + 2 or len(top) == 1000:
            break
    return top


def _header(filled: list[tuple[int, str]]) -> int:
    """The first line, unless that is plainly a title above a row of names."""
    lines = [line for _, line in filled]
    if lines[0].strip().isidentifier():  # one bare word may name the only column
        return 0
    for position, (line, below) in enumerate(pairwise(lines)):
        separator = _separator(line)
        if line.count('"') % 2:  # a cell that goes on over several lines
            break
        first, *others = (cell.strip() for cell in next(csv.reader([line], delimiter=separator)))
        if any(others):
            is_names = all(_COLUMN_NAME.fullmatch(name) for name in (first, *others) if name)
            # In a file of one column, a line of prose may happen to hold a comma.
            return position if is_names and separator in below and ", " not in line else 0
    return 0
