"""Records from JSON Lines, JSON, CSV, TSV and text files, plain or gzipped. Text stays text."""

import csv
import gzip
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from rlhf.errors import UserError

Records = Iterator[tuple[str, Any]]


def read_records(path: str | Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record, with where it stands."""
    path = Path(path)
    name = path.name.lower()
    reader = _READERS.get(Path(name.removesuffix(".gz")).suffix)
    if not path.exists():
        raise UserError(f"There is no data file at {path}.")
    if reader is None or not path.is_file():
        raise UserError(f"Cannot read {path}. Data must be a {', '.join(_READERS)} file, plain or gzipped.")
    opener: Callable[..., Any] = gzip.open if name.endswith(".gz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            if file.readline(64).startswith("version https://git-lfs"):
                raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
            file.seek(0)
            for where, record in reader(file, path):
                if not isinstance(record, dict):
                    raise UserError(f'{where}: a row must be a JSON object, such as {{"prompt": "…"}}.')
                yield where, record
    except UnicodeDecodeError:
        raise UserError(
            f'The encoding of {path} is not UTF-8. Save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}, column {error.colno}: not valid JSON ({error.msg}).") from None


def _json_lines(file: TextIO, path: Path) -> Records:
    for number, line in enumerate(file, start=1):
        if line.strip():
            yield f"{path}, line {number}", _parse_json(line.rstrip(), path, number)


def _json(file: TextIO, path: Path) -> Records:
    text = file.read()
    if text.lstrip().startswith("["):
        for number, record in enumerate(_parse_json(text, path, 1), start=1):
            yield f"{path}, item {number}", record
    else:  # As `datasets` writes a .json file.
        file.seek(0)
        yield from _json_lines(file, path)


def _table(file: TextIO, path: Path) -> Records:
    csv.field_size_limit(2**31 - 1)
    header_line = next((line for line in file if line.strip(" \n,;\t")), "")
    file.seek(0)
    # Spreadsheets write semicolons where the comma is the decimal sign.
    separators = "\t" if ".tsv" in path.name.lower() else ",;\t"
    separator = max(separators, key=header_line.count)
    # A reply's leading space matters, unless the header shows that every separator has one after it.
    is_spaced = header_line.count(f"{separator} ") == header_line.count(separator) > 0
    reader = csv.reader(file, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    header: list[str] = []
    start = 1
    try:
        for cells in reader:
            where, start = f"{path}, line {start}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = cells
                _check_header(header, where)
            elif any(cells[len(header) :]):
                raise UserError(
                    f"{where}: {len(cells)} cells under {len(header)} headings. Is a quote missing?"
                )
            else:
                yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
    except csv.Error as error:
        raise UserError(f"{path}, line {start}: not valid CSV ({error}). Is a quote unpaired?") from None


def _check_header(header: list[str], where: str) -> None:
    names = [name.strip().lower() for name in header if name.strip()]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{where}: two columns are called {repeated[0]}.")


def _text(file: TextIO, path: Path) -> Records:
    for number, line in enumerate(file, start=1):
        if line.strip():
            yield f"{path}, line {number}", {"prompt": line.rstrip("\n")}


_READERS = {".jsonl": _json_lines, ".json": _json, ".csv": _table, ".tsv": _table, ".txt": _text}
