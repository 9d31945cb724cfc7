"""Records from tables: delimited text and Excel workbooks. Rows are numbered as a spreadsheet shows them."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from rlhf.data.cells import MAX_ROW_CHARACTERS, Records, TableRow, plain_name
from rlhf.data.conversions import Conversion, converted
from rlhf.errors import UserError
from rlhf.terminal import note

OPENING_ROWS = 20
"""The headings are looked for among so many rows."""
MAX_WORKBOOK_BYTES = 500_000_000
_SEPARATORS = ",;\t|"
_HEADING = re.compile(r"[A-Za-z_][\w-]*")


def is_table(opening: list[str], known: Collection[str]) -> bool:
    """Whether a text file's first lines are headings and rows, rather than a prompt each."""
    rows = [_rough_cells(line) for line in opening if line.strip()]
    if not rows:
        return False
    tabbed = [line.strip().split("\t") for line in opening if line.strip()]
    if len(first := tabbed[0]) > 1 and (_known_count(first, known) or all(map(_HEADING.fullmatch, first))):
        return True
    headings = rows[0], tabbed[_heading_index(tabbed, known)]
    return any(_known_count(cells, known) >= 2 for cells in headings) or first in (["prompt"], ["Prompt"])


def read_csv(lines: Iterator[str], path: Path, known: Collection[str]) -> Records:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    opening = list(islice(lines, OPENING_ROWS))
    has_hint = bool(opening and re.fullmatch(r'"?sep=."?\s*', opening[0], re.IGNORECASE))  # Excel hides it.
    opening = opening[has_hint:]
    if not opening:
        return
    header = opening[_heading_index(list(map(_rough_cells, opening)), known)]
    # A tab wins a draw, since it is the least likely to be in a single column's text.
    separators = "\t" + _SEPARATORS if ".csv" not in path.name.lower() else _SEPARATORS
    separator = max(separators, key=header.count)
    # A completion's leading space matters, unless the header shows that every separator has one after it.
    is_spaced = header.count(f"{separator} ") == header.count(separator) > 0
    reader = csv.reader(chain(opening, lines), delimiter=separator, skipinitialspace=is_spaced, strict=True)

    def rows() -> Iterator[tuple[str, list[str]]]:
        number = 0
        while True:
            number, line = number + 1, reader.line_num + 1 + has_hint
            where = f"{path}, row {number}" + f" (line {line})" * (line != number)
            try:
                yield where, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                raise UserError(f"{where}: not valid CSV ({error}). Is a quote unpaired?") from None

    # Spreadsheets write semicolons where the comma is the decimal sign.
    yield from _records(rows(), known, has_decimal_commas=separator == ";")


def _rough_cells(line: str) -> list[str]:
    return [cell.strip(" \"'\n") for cell in re.split(f"[{_SEPARATORS}]", line)]


def _known_count(cells: Iterable[str], known: Collection[str]) -> int:
    return sum(len(cell) < 100 and plain_name(cell) in known for cell in cells)


def _heading_index(rows: list[list[str]], known: Collection[str]) -> int:
    """The first row that is not blank or, below a title, the first that names known columns."""
    filled = [index for index, cells in enumerate(rows) if any(map(str.strip, cells))] or [0]
    for index in filled:
        widths = [sum(bool(cell.strip()) for cell in rows[above]) for above in filled if above <= index]
        count = _known_count(rows[index], known)
        if 2 <= count == widths[-1] or (count and max(widths[:-1], default=0) < widths[-1]):
            return index
    return filled[0]


def _records(
    rows: Iterable[tuple[str, list[str]]], known: Collection[str], has_decimal_commas: bool
) -> Records:
    filled = ((where, cells) for where, cells in rows if any(map(str.strip, cells)))
    opening = list(islice(filled, OPENING_ROWS))
    if not opening:
        return
    start = _heading_index([cells for _, cells in opening], known)
    where, header = opening[start]
    if start:
        note(f"The headings are in {where}. The text above them is skipped.")
    names = list(map(plain_name, header))
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{where}: two columns are called {repeated[0]}.")
    for where, cells in chain(opening[start + 1 :], filled):
        if any(map(str.strip, cells[len(header) :])):
            raise UserError(
                f"{where}: {len(cells)} cells under {len(header)} headings. "
                "Is a quote missing, or is there a title above the headings?"
            )
        if _known_count(cells, known) and list(map(plain_name, cells)) == names:
            converted(Conversion.REPEATED_HEADINGS)
            continue  # Files that were joined each bring their headings.
        row = TableRow()
        row.has_decimal_commas = has_decimal_commas
        for index, (name, cell) in enumerate(zip(header, cells, strict=False)):
            if names[index]:
                row[name] = cell
            elif cell.strip() and not (index == 0 and cell.isdigit()):  # That is the index of a DataFrame.
                row[f"column_{index + 1}"] = cell
        yield where, row


def read_workbook(path: Path, known: Collection[str], pick: Callable[[list[str]], str]) -> Records:
    """Where several sheets hold rows, they are splits, and `pick` names the one to read."""
    values, formulas = _open_workbook(path)
    openings = {
        sheet.title: [
            [str(cell or "") for cell in row]
            for row in sheet.iter_rows(max_row=min(OPENING_ROWS, sheet.max_row), values_only=True)
        ]
        for sheet in values.worksheets
        if sheet.sheet_state == "visible"
    }
    filled = [name for name, rows in openings.items() if any(map(any, rows))]
    names = [name for name in filled if _known_count(chain(*openings[name]), known)] or filled
    if not names:
        return
    name = pick(names if len(names) > 1 else []) or names[0]
    width = max(index for row in openings[name] for index, cell in enumerate(row, start=1) if cell)
    place = f"{path} ({name})" if len(openings) > 1 else str(path)
    yield from _records(_sheet_rows(values[name], formulas[name], width, place), known, False)


def _open_workbook(path: Path) -> tuple[Any, Any]:
    """With each formula's saved result, and with the formulas themselves."""
    from openpyxl import load_workbook

    try:
        with ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise ValueError(f"it unpacks to over {MAX_WORKBOOK_BYTES:,} bytes")
        with warnings.catch_warnings(action="ignore"):  # They concern styles and charts.
            return load_workbook(path, data_only=True), load_workbook(path)
    except Exception as error:  # Its errors have no common base.
        raise UserError(f'Cannot read {path} as a workbook ({error}). Save it as "CSV UTF-8".') from None


def _sheet_rows(sheet: Any, formulas: Any, width: int, place: str) -> Iterator[tuple[str, list[str]]]:
    # A cell that is merged downward, such as a prompt beside its completions, belongs to each of its rows.
    merged = {
        (row, area.min_col): area.start_cell
        for area in sheet.merged_cells.ranges
        for row in range(area.min_row + 1, area.max_row + 1)
    }
    for number, cells in enumerate(sheet.iter_rows(max_col=width), start=1):
        where = f"{place}, row {number}"
        for cell in cells:
            is_missing = cell.value is None and cell.data_type == "n"
            if cell.data_type == "e":
                raise UserError(f"{where}: cell {cell.coordinate} holds the error {cell.value}.")
            if is_missing and formulas.cell(number, cell.column).data_type == "f":
                raise UserError(
                    f"{where}: cell {cell.coordinate} holds a formula with no saved result. "
                    "Save the workbook from a spreadsheet program, or store the cell as text."
                )
        yield where, [_shown(merged.get((number, cell.column), cell)) for cell in cells]


def _shown(cell: Any) -> str:
    """A cell as text. Numbers keep all their digits, and dates are written as in ISO 8601."""
    value = cell.value
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if cell.number_format.endswith("%"):
            return f"{100 * value:.15g}%"
        digits = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return (str(value) if isinstance(value, int) else f"{value:.15g}").zfill(digits)
    return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)
