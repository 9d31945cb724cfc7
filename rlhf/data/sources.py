"""Records from whatever a recipe names: a file, a folder of them, a saved `datasets` folder or a Hub set."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rlhf.data.files import SUFFIXES, Records, check_size, read_text_file, text_format
from rlhf.errors import UserError
from rlhf.recipe.data import ReadingSettings
from rlhf.recipe.paths import is_hub_data

TRAIN_SPLITS = ("train", "train_prefs")
EVAL_SPLITS = ("validation", "test", "test_prefs", "eval", "dev")


def read_records(
    source: str, settings: ReadingSettings, splits: tuple[str, ...]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """`splits` are the names to try, in a data set that has several."""
    for where, record in _records(source, settings, splits):
        if not isinstance(record, dict):
            raise UserError(f'{where}: a row must be a JSON object, such as {{"prompt": "…"}}.')
        yield where, record


def _records(source: str, settings: ReadingSettings, splits: tuple[str, ...]) -> Records:
    path = Path(source)
    is_saved = any((path / name).is_file() for name in ("dataset_dict.json", "state.json"))
    if is_saved or is_hub_data(source):
        yield from _data_set(source, is_saved, settings.subset, splits)
    elif path.is_dir():
        files = sorted(file for file in path.iterdir() if _is_data(file) and not file.name.startswith("."))
        if len({file.suffix for file in files}) != 1:
            raise UserError(f"The folder {path} must hold data files of one kind. Name the file to read.")
        for file in files:
            yield from _file(file, settings.encoding)
    else:
        yield from _file(path, settings.encoding)


def _is_data(path: Path) -> bool:
    return path.is_file() and (text_format(path) is not None or path.suffix.lower() == ".parquet")


def _file(path: Path, encoding: str) -> Records:
    if not path.exists():
        raise UserError(f"There is no data file at {path}.")
    if not _is_data(path):
        kinds = ", ".join(SUFFIXES)
        raise UserError(f"Cannot read {path}. Data must be a {kinds} file, plain or gzipped, or Parquet.")
    try:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    return read_text_file(path, encoding) if text_format(path) else _parquet(path)


def _parquet(path: Path) -> Records:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        batches = ParquetFile(path).iter_batches(batch_size=256)
        yield from _numbered((row for batch in batches for row in batch.to_pylist()), str(path))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _data_set(name: str, is_saved: bool, subset: str | None, splits: tuple[str, ...]) -> Records:
    import datasets

    try:
        found = datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name, subset)
    except Exception as error:  # Its errors have no common base.
        what = f"the data set {name}" if is_saved else f"{name}, which is no file, as a Hub data set"
        raise UserError(f"Cannot load {what}: {error}") from None
    if isinstance(found, datasets.DatasetDict):
        split = next((split for split in splits if split in found), None)
        if split is None:
            raise UserError(
                f"{name} has no split called {splits[0]}, but has {', '.join(map(str, found))}. "
                "Name one with data.train_split or data.eval_split."
            )
        found, name = found[split], f"{name} ({split})"
    batches = found.with_format("arrow").iter(batch_size=256)
    yield from _numbered((row for batch in batches for row in batch.to_pylist()), name)


def _numbered(rows: Iterable[dict[str, Any]], name: str) -> Records:
    for number, row in enumerate(rows, start=1):
        where = f"{name}, row {number}"
        check_size(len(str(row)), where)
        yield where, row
