"""Records from text files: JSON Lines, JSON, CSV, TSV and plain text, gzipped or not. Text stays text."""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from rlhf.data.cells import MAX_ROW_CHARACTERS, Records, check_size, parsed, plain_name
from rlhf.data.conversions import Conversion, converted
from rlhf.data.tables import OPENING_ROWS, is_table, read_csv
from rlhf.errors import UserError

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt")
_BLOCK, _DOCUMENT_BLOCKS = 1_000_000, 2000
MAX_DOCUMENT_CHARACTERS = _BLOCK * _DOCUMENT_BLOCKS
_NOT_SPACE = re.compile(r"\S")


def text_format(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in SUFFIXES else None


def read_text_file(path: Path, encoding: str, known: Collection[str], strict: bool = True) -> Records:
    """`known` holds the column names that have a meaning, which tell headings and rows from other text.

    Without `strict`, a JSON key that is repeated takes its last value.
    """
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats if strict else None)
    opener: Callable[..., Any] = gzip.open if path.name.lower().endswith(".gz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig" if encoding == "utf-8" else encoding) as file:
            if file.read(4096).count("\0") > 2:  # UTF-16 without its byte-order mark passes for UTF-8.
                raise UnicodeError
            file.seek(0)
            if text_format(path) in (".json", ".jsonl"):
                yield from _json(file, path, known, decoder)
            elif text_format(path) == ".txt":
                yield from _text(_lines(file, path), path, known, decoder)
            else:
                yield from read_csv(_lines(file, path), path, known)
    except UnicodeError:
        raise UserError(
            f'The encoding of {path} is not {encoding.upper()}. Save it as UTF-8 ("CSV UTF-8" in Excel), '
            "or name its encoding with data.encoding, as in cp1252 or utf-16."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            check_size(len(line), f"{path}, line {number}")
        yield line.removeprefix("\ufeff")  # Files that were joined each bring a byte-order mark.


def _json(file: TextIO, path: Path, known: Collection[str], decoder: json.JSONDecoder) -> Records:
    """The suffix does not tell JSON Lines from one document: `datasets` writes the former into .json."""
    opening = filter(None, map(str.strip, iter(lambda: file.readline(MAX_ROW_CHARACTERS), "")))
    first, second = next(opening, ""), next(opening, "")
    file.seek(0)
    is_lines = text_format(path) == ".jsonl" or (first.endswith("}") and second.startswith("{"))
    if is_lines and first != "{" and not first.startswith("["):
        return _json_lines(_lines(file, path), str(path), decoder)
    text = "".join(islice(iter(lambda: file.read(_BLOCK), ""), _DOCUMENT_BLOCKS + 1))
    return _document(text, str(path), known, decoder)


def _json_values(text: str, path: str, line: int, decoder: json.JSONDecoder) -> Records:
    """Each value in `text`, which starts at this `line` of the file."""
    first_line, start, end = line, 0, 0
    try:
        while found := _NOT_SPACE.search(text, end):
            line, start = line + text.count("\n", start, found.start()), found.start()
            value, end = decoder.raw_decode(text, start)
            yield f"{path}, line {line}", value
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}, column {error.colno}: not valid JSON ({error.msg}).") from None
    except RecursionError:
        raise UserError(f"{path}, line {line}: this JSON is nested too deeply.") from None
    except ValueError as error:
        raise UserError(f"{path}, line {line}: cannot read this JSON ({error}).") from None


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(members)
    for key, value in members if len(found) < len(members) else ():
        if found[key] != value:
            raise ValueError(f"the key {key} has two values")
    return found


def _json_lines(lines: Iterator[str], path: str, decoder: json.JSONDecoder) -> Records:
    for number, line in enumerate(lines, start=1):
        yield from _json_values(line.rstrip(), path, number, decoder)


def _document(text: str, path: str, known: Collection[str], decoder: json.JSONDecoder) -> Records:
    """An array of rows, an object that wraps one, or rows that follow each other."""
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise UserError(f"{path} is JSON of over {MAX_DOCUMENT_CHARACTERS:,} characters. Use JSON Lines.")
    items = 0
    for where, value in _json_values(text, path, 1, decoder):
        if not isinstance(rows := _unwrapped(value, where, known), list):
            yield where, rows
            continue
        yield from ((f"{path}, item {number}", row) for number, row in enumerate(rows, start=items + 1))
        items += len(rows)


def _unwrapped(value: Any, where: str, known: Collection[str]) -> Any:
    """The rows in an object such as {"data": […]}. An object with a known column is itself a row."""

    def is_row(item: Any) -> bool:
        return isinstance(item, dict) and any(plain_name(key) in known for key in item)

    if is_row(value):
        return _by_row(value) if all(map(_is_pandas_column, value.values())) else value
    if not isinstance(value, dict):
        return value
    inner = value | {
        f"{key}.{name}": item
        for key, section in value.items()
        if isinstance(section, dict) and not is_row(section)
        for name, item in section.items()
    }
    lists = [
        key for key, item in inner.items() if item and isinstance(item, list) and isinstance(item[0], dict)
    ]
    lists = [key for key in lists if is_row(inner[key][0])] or lists
    if len(lists) > 1:
        raise UserError(
            f"{where}: {', '.join(lists)} each hold a list of rows. Save each in a separate file."
        )
    return inner[lists[0]] if lists else value


def _is_pandas_column(cells: Any) -> bool:
    return isinstance(cells, dict) and "".join(cells).isdecimal()


def _by_row(columns: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """From pandas' default layout, which is by column and then by row."""
    indices = dict.fromkeys(chain.from_iterable(columns.values()))
    return [{name: cells.get(index) for name, cells in columns.items()} for index in indices]


def _text(lines: Iterator[str], path: Path, known: Collection[str], decoder: json.JSONDecoder) -> Records:
    """One prompt on each line, unless this is a table or JSON Lines under another suffix."""
    opening = list(islice(lines, OPENING_ROWS))
    lines = chain(opening, lines)
    first = parsed(next((line for line in opening if line.strip()), ""), str(path))
    if isinstance(first, dict) and any(plain_name(key) in known for key in first):
        converted(Conversion.TEXT_TABLE)
        yield from _json_lines(lines, str(path), decoder)
    elif is_table(opening, known):
        converted(Conversion.TEXT_TABLE)
        yield from read_csv(lines, path, known)
    else:
        for number, line in enumerate(lines, start=1):
            if prompt := line.rstrip():
                if prompt != line.rstrip("\n"):
                    converted(Conversion.TRAILING_SPACE)
                yield f"{path}, line {number}", {"prompt": prompt}
