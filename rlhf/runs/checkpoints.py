"""A run's checkpoints as folders: which there are, and whether each is as it was written."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from rlhf.runs.disk import digest, discard, refuse_newer

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"


class _Versioned(BaseModel):
    format_version: int = FORMAT_VERSION


class Manifest(_Versioned):
    """A checkpoint's checkpoint.json."""

    steps: int
    """The run's planned length."""
    processes: int
    files: dict[str, str]
    """The SHA-256 of each file, by name."""


@dataclass(frozen=True)
class Checkpoint:
    """The folder of one step's checkpoint."""

    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    def manifest(self) -> Manifest | None:
        """None if it cannot be read."""
        try:
            text = (self.path / MANIFEST).read_bytes()
            refuse_newer(self.path, _Versioned.model_validate_json(text).format_version, FORMAT_VERSION)
            return Manifest.model_validate_json(text)
        except (OSError, ValidationError):
            return None

    def damaged_files(self, part: int, parts: int) -> list[str]:
        """Among every `parts`th file, so that processes can share the reading."""
        if (manifest := self.manifest()) is None:
            return [MANIFEST]
        shard = sorted(manifest.files)[part::parts]
        return [
            name
            for name in shard
            if not (self.path / name).is_file() or digest(self.path / name) != manifest.files[name]
        ]


@dataclass(frozen=True)
class Checkpoints:
    """The folder that holds a run's checkpoints."""

    path: Path

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / f"step-{step}")

    def newest_first(self) -> list[Checkpoint]:
        found = [
            Checkpoint(path) for path in self.path.glob("step-*") if re.fullmatch(r"step-\d+", path.name)
        ]
        return sorted(found, key=lambda checkpoint: -checkpoint.step)

    def planned_steps(self) -> int:
        return max(
            (manifest.steps for found in self.newest_first() if (manifest := found.manifest())), default=0
        )

    def prune(self, keep: int) -> None:
        for old in self.newest_first()[keep:]:
            discard(old.path)

    def give_up_oldest(self, needed: int) -> Checkpoint | None:
        """Delete one to free the disk. The only one stays, unless that makes room for `needed` bytes."""
        if not (found := self.newest_first()):
            return None
        size = sum(file.stat().st_size for file in found[-1].path.iterdir())
        free = shutil.disk_usage(self.path).free
        # If a write failed with enough space free, a quota is the limit, and that space is of no use.
        if len(found) == 1 and size + free * (free < needed) < needed:
            return None
        discard(found[-1].path)
        return found[-1]

    def resume_hint(self) -> str:
        if found := self.newest_first():
            return f"The checkpoint of step {found[0].step:,} is whole, and the same command resumes from it."
        return "There is no checkpoint, so the same command starts from step 0."
