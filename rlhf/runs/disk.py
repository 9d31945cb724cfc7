"""Files that a crash leaves whole or absent, and the JSON marker that says what a folder holds."""

import errno
import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlhf.errors import RunFailed, UserError

LOCK = "run.lock"


def partial(path: Path) -> Path:
    """Where `path` is written until it is whole. Nothing ever reads it there."""
    return path.with_name(f"{path.name}.partial")


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk. Windows cannot open a folder."""
    if os.name == "posix" or path.is_file():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def commit(path: Path) -> None:
    """Give `partial(path)` its final name."""
    for written in [*partial(path).rglob("*"), partial(path)]:
        sync(written)
    if path.is_dir():
        discard(path)
    partial(path).replace(path)
    sync(path.parent)


def discard(folder: Path) -> None:
    """It loses its name first, so that no half of it is taken for the whole."""
    doomed = folder.with_name(f"{folder.name}.old.partial")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def write_text(path: Path, text: str) -> None:
    partial(path).write_text(text, "utf-8")
    commit(path)


def is_disk_full(error: Exception) -> bool:
    """Libraries that are written in Rust give only the system's words."""
    codes = (errno.ENOSPC, errno.EDQUOT)
    return getattr(error, "errno", None) in codes or any(os.strerror(code) in str(error) for code in codes)


@contextmanager
def explained_write_errors(folder: Path, advice: Callable[[], str] = str) -> Iterator[None]:
    try:
        yield
    except (BrokenPipeError, UserError, RunFailed):
        raise
    except Exception as error:
        if not (isinstance(error, OSError) or is_disk_full(error) or "(os error " in str(error)):
            raise
        cause = getattr(error, "strerror", None) or error
        raise RunFailed(f"Cannot write to {folder}: {cause}. {advice()}".strip()) from error


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def to_json(content: dict[str, Any], indent: int | None = None) -> str:
    """With a line's end. JSON has no NaN or infinity, so they become null."""
    return json.dumps(_finite(content), indent=indent) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_object(path: Path) -> dict[str, Any]:
    """Empty if the file is absent, or holds anything else."""
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return stored if isinstance(stored, dict) else {}


def refuse_newer(folder: Path, stored: int, known: int) -> None:
    if stored > known:
        raise UserError(f"{folder} was written by a newer version of rlhf. Upgrade to open it.")


def refuse_occupied(folder: Path, marker: str, kind: str) -> None:
    """For a folder without its `marker`. It may hold only what a crash leaves before that is written."""
    if folder.is_file() or set(folder.glob("*")) - {folder / LOCK, partial(folder / marker)}:
        raise UserError(f"{folder} holds something that is not a {kind}. Choose another --output.")
