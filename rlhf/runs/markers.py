"""The JSON file that says what a folder holds, and in which format."""

import json
from pathlib import Path
from typing import Any

from rlhf.errors import UserError
from rlhf.runs.disk import partial

LOCK = "run.lock"


def read_object(path: Path) -> dict[str, Any]:
    """Empty if the file is absent, or holds anything else."""
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return stored if isinstance(stored, dict) else {}


def refuse_newer(folder: Path, stored: int, known: int) -> None:
    if stored > known:
        raise UserError(f"{folder} was written by a newer version of rlhf. Upgrade to open it.")


def refuse_occupied(folder: Path, marker: str, kind: str) -> None:
    """For a folder without its `marker`. It may hold only what a crash leaves before that is written."""
    if folder.is_file() or set(folder.glob("*")) - {folder / LOCK, partial(folder / marker)}:
        raise UserError(f"{folder} holds something that is not a {kind}. Choose another --output.")
