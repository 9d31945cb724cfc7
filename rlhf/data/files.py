"""Records from text files: JSON Lines, JSON, CSV, TSV and plain text, gzipped or not. Text stays text."""

import csv
import gzip
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rlhf.errors import UserError

Records = Iterator[tuple[str, Any]]
"""Each record, with where it stands."""

MAX_ROW_CHARACTERS = 10_000_000
_BLOCK, _ARRAY_BLOCKS = 1_000_000, 2000
MAX_ARRAY_CHARACTERS = _BLOCK * _ARRAY_BLOCKS


def text_format(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in SUFFIXES else None


def read_text_file(path: Path, encoding: str) -> Records:
    opener: Callable[..., Any] = gzip.open if path.name.lower().endswith(".gz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig" if encoding == "utf-8" else encoding) as file:
            opening = file.read(4096)
            if "\0" in opening:  # UTF-16 without its byte-order mark passes for UTF-8.
                raise UnicodeError
            file.seek(0)
            if text_format(path) in (".json", ".jsonl") and opening.lstrip().startswith("["):
                yield from _array(
                    "".join(islice(iter(lambda: file.read(_BLOCK), ""), _ARRAY_BLOCKS + 1)), path
                )
            else:
                lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
                yield from _READERS[str(text_format(path))](_within_limit(lines, path), path)
    except UnicodeError:
        raise UserError(
            f'The encoding of {path} is not {encoding.upper()}. Save it as UTF-8 ("CSV UTF-8" in Excel), '
            "or name its encoding with data.encoding, as in cp1252 or utf-16."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def check_size(characters: int, where: str) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise UserError(f"{where}: this row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")


def _within_limit(lines: Iterable[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(lines, start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            check_size(len(line), f"{path}, line {number}")
        yield line


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}, column {error.colno}: not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, line {first_line}: cannot read this JSON ({error}).") from None


def _json_lines(lines: Iterator[str], path: Path) -> Records:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            yield f"{path}, line {number}", _parse_json(line.rstrip(), path, number)


def _array(text: str, path: Path) -> Records:
    if len(text) > MAX_ARRAY_CHARACTERS:
        raise UserError(
            f"{path} is a JSON array of over {MAX_ARRAY_CHARACTERS:,} characters. Use JSON Lines."
        )
    for number, record in enumerate(_parse_json(text, path, 1), start=1):
        where = f"{path}, item {number}"
        check_size(len(str(record)), where)
        yield where, record


def _table(lines: Iterator[str], path: Path) -> Records:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    opening = []
    for line in lines:
        opening.append(line)
        if line.strip(" \n,;\t"):
            break
    header_line = opening[-1] if opening else ""
    # Spreadsheets write semicolons where the comma is the decimal sign.
    separators = "\t" if text_format(path) == ".tsv" else ",;\t"
    separator = max(separators, key=header_line.count)
    if header_line.strip().lower() == f"sep={separator}":  # A hint for Excel.
        opening[-1] = "\n"
    # A completion's leading space matters, unless the header shows that every separator has one after it.
    is_spaced = header_line.count(f"{separator} ") == header_line.count(separator) > 0
    reader = csv.reader(chain(opening, lines), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    header: list[str] = []
    start = 1
    try:
        for cells in reader:
            where, start = f"{path}, line {start}", reader.line_num + 1
            check_size(sum(map(len, cells)), where)
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = cells
                _check_header(header, where)
            elif any(cells[len(header) :]):
                raise UserError(
                    f"{where}: {len(cells)} cells under {len(header)} headings. "
                    "Is a quote missing, or is there a title above the headings?"
                )
            else:
                yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
    except csv.Error as error:
        raise UserError(f"{path}, line {start}: not valid CSV ({error}). Is a quote unpaired?") from None


def _check_header(header: list[str], where: str) -> None:
    names = Counter(name.strip().lower() for name in header if name.strip())
    if repeated := [name for name, count in names.items() if count > 1]:
        raise UserError(f"{where}: two columns are called {repeated[0]}.")


def _text(lines: Iterator[str], path: Path) -> Records:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            yield f"{path}, line {number}", {"prompt": line.rstrip("\n")}


# `datasets` writes JSON Lines into a .json file.
_READERS = {".jsonl": _json_lines, ".json": _json_lines, ".csv": _table, ".tsv": _table, ".txt": _text}
SUFFIXES = tuple(_READERS)
