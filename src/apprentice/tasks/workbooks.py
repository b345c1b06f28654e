"""Excel workbooks, read as the CSV file that Excel would save."""

import csv
import datetime
import io
import logging
import re
import warnings
from contextlib import closing
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import islice
from pathlib import Path
from typing import Any

from apprentice.errors import UserError
from apprentice.tasks.csv_files import table_records
from apprentice.tasks.files import check_office_file, reading
from apprentice.tasks.records import Records

log = logging.getLogger(__name__)

# In a number format: quoted text, an escaped character, a currency, or what only lays a cell out.
_LITERAL = re.compile(r'"([^"]*)"|\\(.)|\[\$([^-\]]*)(?:-[^\]]*)?\]|\[[A-Za-z]+\d*\]|[_*].')
_TEXT = rf"(?:{_LITERAL.pattern}|[^\"\\\[_*0#?@/,.A-Za-z])*"
_NUMBER_FORMAT = re.compile(
    rf"(?P<before>{_TEXT})(?P<whole>[#,]*0+)(?:\.(?P<decimals>0+))?(?P<after>{_TEXT})"
)


def read_workbook(path: Path) -> Records:
    # openpyxl warns of each style that it would not save.
    with reading(path, "an Excel workbook"), warnings.catch_warnings(action="ignore"):
        check_office_file(path)
        rows = _sheet(path)
    filled = [row for row in rows if row]
    left = min((next(i for i, cell in enumerate(row) if cell) for row in filled), default=0)
    width = max(map(len, filled), default=0)

    def line(row: list[str]) -> str:
        text = io.StringIO()
        csv.writer(text).writerow((row + [""] * (width - len(row)))[left:] if row else [])
        return text.getvalue()

    return table_records(map(line, rows), f"{path}, row", separator=",")


def _sheet(path: Path) -> list[list[str]]:
    from openpyxl import load_workbook

    with (
        closing(load_workbook(path, read_only=True, data_only=True)) as values,
        closing(load_workbook(path, read_only=True)) as formulas,
    ):
        for sheet in (*values.worksheets, *formulas.worksheets):
            sheet.reset_dimensions()  # some programs record a wrong size, which would cut rows off
        if not (name := _only_table(formulas.worksheets, path)):
            return []
        pairs = zip(values[name].rows, formulas[name].rows, strict=True)
        return [_row(cells, typed, path) for cells, typed in pairs]


def _only_table(sheets: list[Any], path: Path) -> str | None:
    """The name of the sheet to read. Beside a table, a sheet of one column is taken for notes."""
    filled = [s for s in sheets if s.sheet_state == "visible" and _has_rows(s, 1)]
    tables = [sheet.title for sheet in [s for s in filled if _has_rows(s, 2)] or filled]
    if len(tables) > 1:
        raise UserError(
            f"{path} has a table in each of the sheets {tables}. "
            "Hide the others, or save the one that you want as a file of its own."
        )
    if others := [sheet.title for sheet in filled if sheet.title not in tables]:
        log.warning("%s: reading the sheet %r, and leaving out %s.", path, tables[0], others)
    return tables[0] if tables else None


def _has_rows(sheet: Any, size: int) -> bool:
    """Whether `size` rows have `size` cells each."""
    wide = (row for row in sheet.values if len(row) - row.count(None) >= size)
    return len(list(islice(wide, size))) == size


def _row(cells: Any, typed_cells: Any, path: Path) -> list[str]:
    for cell, typed in zip(cells, typed_cells, strict=True):
        if typed.data_type == "f" and cell.value is None and cell.data_type != "str":
            raise UserError(
                f"{path}, row {typed.row}: the formula in {typed.coordinate} was never worked "
                "out. Open the file in a spreadsheet program, and save it."
            )
    row = [_shown(cell.value, cell.number_format or "") for cell in cells]
    while row and not row[-1]:
        row.pop()
    return row


def _shown(value: Any, layout: str) -> str:
    from openpyxl.utils.escape import unescape

    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, layout)
        # How Excel writes a date depends on the computer's language, so ISO's order is used.
        case datetime.datetime() if value.time() == datetime.time():
            return str(value.date())
        case datetime.datetime() | datetime.time():
            return str(value) if "s" in layout.lower() else str(value)[:-3]
        case datetime.timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    # Excel escapes UTF-16 units one by one, so the halves of an emoji must be joined again.
    units = unescape(str(value)).encode("utf-16", "surrogatepass")
    return str(units.decode("utf-16", "surrogatepass"))


def _number(value: float, layout: str) -> str:
    """With its zeros, separators, currency and percent sign, or in full under a rarer format."""
    number = Decimal(str(value) if isinstance(value, int) else f"{value:.15g}")  # Excel keeps 15
    positive, *others = layout.split(";")
    has_own_sign = number < 0 and bool(others)
    section = others[0] if has_own_sign else positive
    if not (parts := _NUMBER_FORMAT.fullmatch(section)):
        return f"{number:f}"
    scale = 100 if "%" in _LITERAL.sub("", section) else 1
    comma, places = "," * ("," in parts["whole"]), len(parts["decimals"] or "")
    with localcontext(rounding=ROUND_HALF_UP):
        whole, point, decimals = f"{abs(number) * scale:{comma}.{places}f}".partition(".")
    before, after = (_LITERAL.sub(r"\1\2\3", parts[side]) for side in ("before", "after"))
    shown = f"{before}{whole.zfill(parts['whole'].count('0'))}{point}{decimals}{after}".strip()
    # A format may mark a loss by colour alone, which text cannot keep.
    return f"-{shown}" if number < 0 and not re.search(r"[-(]", before * has_own_sign) else shown
