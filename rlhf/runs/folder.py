"""The folder that a run writes. Nothing that the run did not write is ever replaced."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.errors import UserError
from rlhf.recipe.schema import Recipe
from rlhf.recipe.stored import differences, keys_set_by_user, keys_set_in_format_1, with_stored_defaults
from rlhf.recipe.yaml_text import to_yaml
from rlhf.runs.checkpoints import Checkpoints
from rlhf.runs.disk import (
    LOCK,
    commit,
    discard,
    partial,
    read_object,
    refuse_newer,
    refuse_occupied,
    sync,
    to_json,
    write_text,
)
from rlhf.runs.identity import stored_keys, upgraded

FORMAT_VERSION = 2
MARKER = "run.json"
LOGS = ("metrics.jsonl", "samples.jsonl", "evaluations.jsonl")


@dataclass(frozen=True)
class Run:
    """A run's folder: its model, logs, checkpoints and summary."""

    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    @property
    def exists(self) -> bool:
        return self._marker() is not None

    @property
    def has_steps(self) -> bool:
        return (self.path / "metrics.jsonl").exists() or bool(self.checkpoints.newest_first())

    @property
    def finished(self) -> bool:
        """The summary is written last."""
        return self.exists and (self.path / "summary.json").exists()

    @property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.path / "summary.json").read_text("utf-8"))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return list(self.lines("metrics.jsonl"))

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        return list(self.lines("evaluations.jsonl"))

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def identity(self) -> dict[str, Any]:
        """As it was stored, by whichever release."""
        marker = self._marker()
        if marker is None:
            raise UserError(f"{self.path} is not a run's folder.")
        refuse_newer(self.path, marker["format_version"], FORMAT_VERSION)
        return marker["identity"]

    def lines(self, log: str, holding: bytes = b"") -> Iterator[dict[str, Any]]:
        """Those with this text in them. A last line that is still being written is left out."""
        if (self.path / log).exists():
            with (self.path / log).open("rb") as file:
                yield from (json.loads(line) for line in file if holding in line and line.endswith(b"\n"))

    def changes(self, identity: dict[str, Any]) -> list[str]:
        """The keys in which `identity` differs from this run's."""
        return differences(upgraded(self.identity), identity)

    def with_stored_defaults(self, recipe: Recipe) -> Recipe:
        """If this run has begun, `recipe` with the defaults that it began with. Each stage has its own."""
        stages = {
            name: Run(self.path / "stages" / name).with_stored_defaults(stage)
            for name, stage in recipe.stages.items()
        }
        recipe = recipe.model_copy(update={"stages": stages})
        if (set_then := self._set_keys()) is None:
            return recipe
        return with_stored_defaults(recipe, stored_keys(self.identity), [*set_then, "steps", "epochs"])

    def is_done(self, identity: dict[str, Any]) -> bool:
        """Refuses a folder that holds anything but this run, a shorter one, or one that took no step."""
        if not self.exists:
            refuse_occupied(self.path, MARKER, "run")
            return False
        changed = self.changes(identity)
        if not changed or not (self.finished or self.has_steps):
            return self.finished
        if not self.checkpoints.newest_first():
            advice = "It has no checkpoint to go on from. Choose another --output, or delete that folder."
        elif set(changed) <= {"steps", "epochs"} and self._is_shorter_than(identity):
            return False
        else:
            advice = f"Choose another --output, and add --from={self.path} to start from its checkpoint."
        raise UserError(f"{self.path} holds a run that differs in {', '.join(changed)}. {advice}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process ends, however that happens."""
        from filelock import FileLock, Timeout

        is_new, lock = not self.path.exists(), FileLock(self.path / LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another run is using {self.path}. Stop it, or choose another --output."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write to the output folder {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            if is_new and not self.exists:
                with suppress(OSError):
                    (self.path / LOCK).unlink()
                    self.path.rmdir()
            lock.release()

    def claim(self, recipe: Recipe, identity: dict[str, Any]) -> None:
        """From here on, the folder holds this run, unfinished."""
        self.path.mkdir(parents=True, exist_ok=True)
        set_keys = self._set_keys() or keys_set_by_user(recipe)
        for result in ("summary.json", "eval.json"):
            (self.path / result).unlink(missing_ok=True)
        marker = {"rlhf_run": True, "format_version": FORMAT_VERSION, "identity": identity}
        marker["set_keys"] = set_keys
        write_text(self.path / MARKER, to_json(marker, indent=2))
        write_text(self.path / "recipe.yaml", to_yaml(recipe.model_dump(mode="json")))

    def append(self, log: str, lines: Iterable[dict[str, Any]]) -> None:
        if text := "".join(map(to_json, lines)):
            with (self.path / log).open("a", encoding="utf-8") as file:
                file.write(text)

    def log_sizes(self) -> dict[str, int]:
        """In bytes, all of which are then on the disk."""
        written = [self.path / log for log in LOGS if (self.path / log).exists()]
        for path in written:
            sync(path)
        return {path.name: path.stat().st_size for path in written}

    def rewind(self, log_sizes: Mapping[str, int]) -> None:
        """Drop what an earlier attempt wrote after its logs had these sizes."""
        for log in LOGS:
            if log not in log_sizes:
                (self.path / log).unlink(missing_ok=True)
            elif (self.path / log).exists() and (self.path / log).stat().st_size > log_sizes[log]:
                os.truncate(self.path / log, log_sizes[log])
        for leftover in [*self.path.glob("*.partial"), *self.checkpoints.path.glob("*.partial")]:
            shutil.rmtree(leftover, ignore_errors=True)

    @property
    def partial_model(self) -> Path:
        """Where the model is written. `keep_model` renames it once it is whole."""
        return partial(self.model)

    def keep_model(self) -> None:
        adapter = self.path / "adapter"
        if (self.partial_model / "adapter").exists():
            (self.partial_model / "adapter").rename(partial(adapter))
            commit(adapter)
        elif adapter.exists():
            discard(adapter)
        commit(self.model)

    def finish(self, summary: dict[str, Any]) -> None:
        write_text(self.path / "summary.json", to_json(summary, indent=2))

    def copy_result(self, source: "Run") -> None:
        """Become a copy of a finished run, without its checkpoints."""
        shutil.rmtree(partial(self.path), ignore_errors=True)
        shutil.copytree(source.path, partial(self.path), ignore=shutil.ignore_patterns("checkpoints"))
        commit(self.path)

    def _is_shorter_than(self, identity: dict[str, Any]) -> bool:
        stored = self.identity
        if identity["steps"] is None:
            return stored["steps"] is None and (identity["epochs"] or 1) > (stored["epochs"] or 1)
        return identity["steps"] > (stored["steps"] or self.checkpoints.planned_steps())

    def _set_keys(self) -> list[str] | None:
        """Those that the user set, if the run has begun."""
        if (marker := self._marker()) is None or not (self.finished or self.has_steps):
            return None
        if marker["format_version"] == 1:
            return keys_set_in_format_1(stored_keys(self.identity))
        refuse_newer(self.path, marker["format_version"], FORMAT_VERSION)
        return marker["set_keys"]

    def _marker(self) -> dict[str, Any] | None:
        marker = read_object(self.path / MARKER)
        return marker if marker.get("rlhf_run") else None
