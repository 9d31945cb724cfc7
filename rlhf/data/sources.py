"""Records from whatever a recipe names: a file, a folder of them, a saved `datasets` folder or a Hub set."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rlhf.data.cells import Records, check_limits, plain_name
from rlhf.data.files import SUFFIXES, read_text_file, text_format
from rlhf.data.record import COMPLETION_COLUMNS, KNOWN_COLUMNS, mapped_names
from rlhf.data.tables import read_workbook
from rlhf.errors import UserError
from rlhf.hub import load_hub_dataset
from rlhf.recipe.data import ReadingSettings
from rlhf.recipe.paths import is_hub_data

TRAIN_SPLITS = ("train", "train_prefs")
EVAL_SPLITS = ("validation", "test", "test_prefs", "eval", "dev", "val", "valid")
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|eval|dev)(_prefs|_sft|_gen)?(?![a-z])")
_TOOL_FIELDS = {"tools", "functions", "tool_calls", "function_call", "arguments", "args", "content", "parts"}
PickSplit = Callable[[list[str]], str]


def read_records(
    source: str, settings: ReadingSettings, split: str | None, usual: tuple[str, ...]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Where there are several splits, it reads `split` or else the first of the `usual` ones."""
    for where, record in _records(source, settings, partial(_pick_split, source, split, usual)):
        if not isinstance(record, dict):
            raise UserError(f'{where}: a row must be a JSON object, such as {{"prompt": "…"}}.')
        check_limits(record, where)
        yield where, record


def _pick_split(source: str, wanted: str | None, usual: tuple[str, ...], names: list[str]) -> str:
    """The empty string for a source that has no splits."""
    if not names and wanted is None:
        return ""
    for name in usual if wanted is None else [wanted]:
        if found := [given for given in names if name in (given, plain_name(given))]:
            return found[0]
    has = f"Its splits are {', '.join(names)}" if names else "It has no splits"
    raise UserError(
        f"{source} has no split called {wanted or usual[0]}. {has}: see data.train_split and data.eval_split."
    )


def _records(source: str, settings: ReadingSettings, pick: PickSplit) -> Records:
    path = Path(source)
    is_saved = any((path / name).is_file() for name in ("dataset_dict.json", "state.json"))
    if is_saved or is_hub_data(source):
        yield from _data_set(source, is_saved, settings.subset, pick)
        return
    mapped = {
        plain_name(part) for name in mapped_names(settings.columns) for part in (name, name.split(".")[0])
    }
    known = {*KNOWN_COLUMNS, *COMPLETION_COLUMNS, "text", *mapped}
    if not path.is_dir():
        yield from _file(path, settings, known, pick)
    for file in _files_in(path, pick) if path.is_dir() else ():
        yield from _file(file, settings, known, partial(_pick_split, str(file), None, TRAIN_SPLITS))


def _files_in(folder: Path, pick: PickSplit) -> list[Path]:
    """Names such as test.jsonl or train-0001.parquet mark splits, which must not be read as one."""
    files = sorted(file for file in folder.iterdir() if _is_data(file) and file.name[0] not in ".~")
    if len({file.suffix for file in files}) != 1:
        raise UserError(f"The folder {folder} must hold data files of one kind. Name the file to read.")
    splits = {file: found[0] if (found := _SPLIT_NAME.search(file.name.lower())) else "" for file in files}
    names = sorted(set(splits.values()))
    if "" in names and len(names) > 1:
        raise UserError(f"Only some files in {folder} are named for a split. Name the file to read.")
    split = pick([name for name in names if name])
    return [file for file in files if splits[file] == split]


def _is_data(path: Path) -> bool:
    return path.is_file() and (text_format(path) is not None or path.suffix.lower() in (".parquet", ".xlsx"))


def _file(path: Path, settings: ReadingSettings, known: Collection[str], pick: PickSplit) -> Records:
    if not path.exists():
        raise UserError(f"There is no data file at {path}.")
    if not _is_data(path):
        kinds = ", ".join(SUFFIXES)
        advice = ' Save the sheet as .xlsx or "CSV UTF-8".' * (path.suffix.lower() in (".xls", ".ods"))
        raise UserError(
            f"Cannot read {path}. Data must be a {kinds} file, plain or gzipped, Parquet or .xlsx.{advice}"
        )
    try:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if path.suffix.lower() == ".xlsx":
        return read_workbook(path, known, pick)
    pick([])
    if text_format(path):
        return read_text_file(path, settings.encoding, known, settings.strict)
    return _parquet(path)


def _parquet(path: Path) -> Records:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        yield from _arrow_rows(ParquetFile(path).iter_batches(batch_size=256), str(path))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _data_set(name: str, is_saved: bool, subset: str | None, pick: PickSplit) -> Records:
    import datasets

    try:
        found = datasets.load_from_disk(name) if is_saved else load_hub_dataset(name, subset)
    except Exception as error:  # Its errors have no common base.
        what = f"the data set {name}" if is_saved else f"{name}, which is no file, as a Hub data set"
        raise UserError(f"Cannot load {what}: {error}") from None
    if split := pick(list(map(str, found)) if isinstance(found, datasets.DatasetDict) else []):
        found, name = found[split], f"{name} ({split})"
    yield from _arrow_rows(found.with_format("arrow").iter(batch_size=256), name)


def _arrow_rows(batches: Iterable[Any], name: str) -> Records:
    import pyarrow

    number = 0
    for batch in batches:
        decode = _decoder(pyarrow.struct(batch.schema), drops_nulls=False)
        for row in batch.to_pylist(maps_as_pydicts="lossy"):
            where = f"{name}, row {(number := number + 1)}"
            try:
                yield where, decode(row) if decode else row
            except (ValueError, RecursionError) as error:
                raise UserError(f"{where}: cannot read a JSON column ({error}).") from None


def _decoder(kind: Any, drops_nulls: bool) -> Callable[[Any], Any] | None:
    """What restores a value of this Arrow type, if anything must.

    The `Json` feature of `datasets` is stored as text. And a struct gives each tool call the arguments of all
    the others, as nulls.
    """
    import pyarrow

    if isinstance(kind, pyarrow.JsonType):
        return json.loads
    if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        if (inner := _decoder(kind.value_type, drops_nulls)) is None:
            return None
        return lambda items: [None if item is None else inner(item) for item in items]
    if not isinstance(kind, pyarrow.StructType):
        return None
    fields = {field.name: _decoder(field.type, drops_nulls or field.name in _TOOL_FIELDS) for field in kind}
    if not (drops_nulls or any(fields.values())):
        return None
    return lambda struct: {
        key: decode(value) if (decode := fields[key]) and value is not None else value
        for key, value in struct.items()
        if value is not None or not drops_nulls
    }
