"""The folder that a run writes. Nothing that the run did not write is ever deleted."""

import datetime
import filecmp
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.errors import UserError
from rlhf.hub import pinned_revisions
from rlhf.recipe.paths import RUN_MARKER, run_marker
from rlhf.recipe.schema import Recipe
from rlhf.recipe.stored import keys_set_by_user, keys_set_in_format_1, with_stored_defaults
from rlhf.recipe.yaml_text import to_yaml
from rlhf.runs.checkpoints import Checkpoints
from rlhf.runs.disk import (
    LOCK,
    commit,
    is_disk_full,
    partial,
    read_object,
    refuse_newer,
    refuse_occupied,
    sync,
    to_json,
    write_text,
)
from rlhf.runs.identity import (
    Identity,
    all_changes,
    changes_in_code,
    handles_failures,
    is_code,
    stored_keys,
    to_store,
    with_changed_variables,
)
from rlhf.terminal import note

FORMAT_VERSION = 2
LOGS = ("metrics.jsonl", "samples.jsonl", "evaluations.jsonl")
LENGTH_KEYS = {"steps", "epochs"}
CARD = "README.md"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


@dataclass(frozen=True)
class Run:
    """A run's folder: its model, logs, checkpoints and summary."""

    path: Path

    # What it holds.

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    @property
    def exists(self) -> bool:
        return bool(self._marker())

    @property
    def has_steps(self) -> bool:
        return (self.path / "metrics.jsonl").exists() or bool(self.checkpoints.newest_first())

    @property
    def has_begun(self) -> bool:
        """Until then, any recipe may take the folder."""
        return self.exists and (self.has_steps or (self.path / "summary.json").exists())

    @property
    def finished(self) -> bool:
        """The summary is written last. While a run is extended, it is that of the shorter run."""
        return self.exists and (self.path / "summary.json").exists() and not self._marker().get("extending")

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
    def identity(self) -> Identity:
        """As it was stored, by whichever release."""
        if not (marker := self._marker()):
            raise UserError(f"{self.path} is not a run's folder.")
        refuse_newer(self.path, marker["format_version"], FORMAT_VERSION)
        return marker["identity"]

    @property
    def revisions(self) -> dict[str, str]:
        """The commits of the Hub's models and data sets that the run and its stages began with."""
        runs = [*map(Run, sorted(self.path.glob("stages/*"))), self]
        return {name: pin for run in runs for name, pin in run._record().get("revisions", {}).items()}

    @property
    def date(self) -> datetime.date | None:
        """The run's first day, which its chat template takes for today."""
        day = self._record().get("date")
        return datetime.date.fromisoformat(day) if day else None

    @property
    def accepted_changes(self) -> list[dict[str, Any]]:
        """The `step` and the `keys` of each resume that changed the code, or how failures are handled."""
        return list(self._record().get("accepted_changes", []))

    def lines(self, log: str, holding: bytes = b"") -> Iterator[dict[str, Any]]:
        """Those with this text in them. One that is damaged, or still being written, is left out."""
        if (self.path / log).exists():
            with (self.path / log).open("rb") as file:
                for line in file:
                    if holding in line and line.endswith(b"\n") and (found := _parsed(line)) is not None:
                        yield found

    # Whether a recipe is this run's.

    def with_stored_defaults(self, recipe: Recipe) -> Recipe:
        """If this run has begun, `recipe` with the defaults that it began with. Each stage has its own.

        A stage that may yet be copied from the run in `start_from` takes those of that run's stage.
        """
        stages = {}
        for name, stage in recipe.stages.items():
            run = Run(self.path / "stages" / name)
            if recipe.start_from and not run.exists:
                run = Run(Path(recipe.start_from, "stages", name))
            stages[name] = run.with_stored_defaults(stage)
        recipe = recipe.model_copy(update={"stages": stages})
        if not self.has_begun:
            return recipe
        return with_stored_defaults(recipe, stored_keys(self.identity), self._set_keys())

    def changes(self, identity: Identity) -> list[str]:
        """The keys in which `identity` differs from this run's, except those that any resume may change."""
        return [key for key in all_changes(self.identity, identity) if not handles_failures(key, identity)]

    def is_done(self, identity: Identity, accept_changes: bool = False) -> bool:
        """Refuses a folder that holds anything but this run, a shorter one, or one that took no step."""
        if not self.exists:
            refuse_occupied(self.path, RUN_MARKER, "run")
            return False
        changed = [key for key in self.changes(identity) if not (accept_changes and is_code(key))]
        if not changed or not self.has_begun:
            return self.finished
        can_go_on = set(changed) <= LENGTH_KEYS | set(filter(is_code, changed)) and (
            self._is_shorter_than(identity) if LENGTH_KEYS & set(changed) else not self.finished
        )
        if not self.checkpoints.newest_first():
            advice = "It has no checkpoint to go on from. Choose another --output, or delete that folder."
        elif not can_go_on:
            advice = f"Choose another --output, and add --from={self.path} to start from its checkpoint."
        elif any(map(is_code, changed)):
            advice = "To go on with the code as it is now, add --accept_changes."
        else:
            return False
        where = "".join(self._changes_in_code(identity, key) for key in changed)
        raise UserError(f"{self.path} holds a run that differs in {', '.join(changed)}. {where}{advice}")

    def _changes_in_code(self, identity: Identity, key: str) -> str:
        """A sentence that names the functions and variables, or nothing."""
        paths = [re.sub(r"#.*|/\[\w+\]", "", name) for name in changes_in_code(self.identity, identity, key)]
        names = dict.fromkeys(path.rpartition("/")[2] for path in paths if "/" in path)
        return f"In {key}, that is {', '.join(list(names)[:5])}. " if names else ""

    def _is_shorter_than(self, identity: Identity) -> bool:
        stored = self.identity
        if identity["steps"] is None:
            return stored["steps"] is None and (identity["epochs"] or 1) > (stored["epochs"] or 1)
        return identity["steps"] > (stored["steps"] or self.checkpoints.planned_steps())

    # Writing it, in the order of a run.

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
            if is_disk_full(error):
                raise
            raise UserError(f"Cannot write to the output folder {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            if is_new and not self.exists:
                with suppress(OSError):
                    (self.path / LOCK).unlink()
                    self.path.rmdir()
            lock.release()

    def claim(self, recipe: Recipe, identity: Identity, day: datetime.date, step: int = 0) -> None:
        """From here on, the folder holds this run, unfinished. `step` is the one that it goes on from."""
        self.path.mkdir(parents=True, exist_ok=True)
        before = self._record()
        changed = all_changes(self.identity, identity) if before else []
        accepted = [key for key in changed if key not in LENGTH_KEYS]
        self._write_marker(
            {
                "rlhf_run": True,
                "format_version": FORMAT_VERSION,
                "path": str(self.path.resolve()),
                "date": day.isoformat(),
                "extending": (self.path / "summary.json").exists(),
                "revisions": pinned_revisions(),
                "accepted_changes": self.accepted_changes
                + [{"step": step, "keys": accepted}] * bool(accepted),
                "set_keys": sorted({*self._set_keys(), *changed}) if before else keys_set_by_user(recipe),
                "identity": to_store(identity, before.get("identity", {})),
            }
        )
        # Without `output`, so that a copy of the file cannot write to this run.
        write_text(self.path / "recipe.yaml", to_yaml(recipe.model_dump(mode="json", exclude={"output"})))

    def record_variables(self, callables: dict[str, Callable[..., Any]]) -> None:
        """What the user's code has changed as it ran, such as a counter, will not count on a resume."""
        if (identity := with_changed_variables(self.identity, callables)) != self.identity:
            with suppress(OSError):  # The run's next write reports it.
                self._write_marker(self._marker() | {"identity": identity})

    def rewind(self, log_sizes: Mapping[str, int]) -> None:
        """Drop what an earlier attempt wrote after its logs had these sizes."""
        for log in LOGS:
            if log not in log_sizes:
                (self.path / log).unlink(missing_ok=True)
            elif (self.path / log).exists():
                _truncate_to_line(self.path / log, log_sizes[log])
        for leftover in [*self.path.glob("*.partial"), *self.checkpoints.path.glob("*.partial")]:
            shutil.rmtree(leftover, ignore_errors=True)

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

    @property
    def partial_model(self) -> Path:
        """Where the model is written. `keep_model` moves it once it is whole."""
        return partial(self.model)

    def keep_model(self) -> None:
        (self.path / "eval.json").unlink(missing_ok=True)  # It measured the model that goes.
        folders = [self.model]
        if (self.partial_model / "adapter").exists():
            folders.append(self.path / "adapter")
            (self.partial_model / "adapter").rename(partial(folders[-1]))
        for folder in folders:
            self._replace_files(folder) if folder.exists() else commit(folder)

    def _replace_files(self, folder: Path) -> None:
        """File by file, so that what the user has put there stays."""
        written = [path for path in partial(folder).rglob("*") if path.is_file()]
        new = {folder / path.relative_to(partial(folder)): path for path in written}
        for path in written:
            sync(path)
        for old in sorted(folder.iterdir()):
            if _WEIGHTS.fullmatch(old.name):
                old.unlink()
            elif old in new or old.name == CARD:
                self._set_aside_if_edited(old, new.get(old))
        for old, path in new.items():
            old.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, old)
        sync(folder)
        shutil.rmtree(partial(folder))

    def _set_aside_if_edited(self, old: Path, new: Path | None) -> None:
        """A file that is newer than the summary has been edited by the user."""
        summary = self.path / "summary.json"
        is_edited = summary.exists() and old.stat().st_mtime > summary.stat().st_mtime
        copy = old.with_name(f"step-{read_object(summary).get('steps')}.{old.name}")
        if is_edited and not copy.exists() and not (new and filecmp.cmp(old, new, shallow=False)):
            note(f"Your edited {old.name} is now {old.rename(copy)}")
        old.unlink(missing_ok=True)

    def finish(self, summary: dict[str, Any]) -> None:
        write_text(self.path / "summary.json", to_json(summary, indent=2))
        if self._marker()["extending"]:
            self._write_marker(self._marker() | {"extending": False})

    def copy_result(self, source: "Run") -> None:
        """Become a copy of a finished run, without its checkpoints."""
        shutil.rmtree(partial(self.path), ignore_errors=True)
        shutil.copytree(source.path, partial(self.path), ignore=shutil.ignore_patterns("checkpoints"))
        commit(self.path)

    # run.json.

    def _marker(self) -> dict[str, Any]:
        return run_marker(self.path)

    def _record(self) -> dict[str, Any]:
        """The marker, once it binds the run."""
        return self._marker() if self.has_begun else {}

    def _set_keys(self) -> list[str]:
        """Those that the user set."""
        keys, marker = stored_keys(self.identity), self._marker()
        return keys_set_in_format_1(keys) if marker["format_version"] == 1 else marker["set_keys"]

    def _write_marker(self, marker: dict[str, Any]) -> None:
        write_text(self.path / RUN_MARKER, to_json(marker, indent=2))


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _truncate_to_line(path: Path, size: int) -> None:
    """To the last whole line within `size` bytes. A copy that was cut short may end in half of one."""
    if path.stat().st_size < size:
        with path.open("rb") as file:
            size = sum(len(line) for line in file if line.endswith(b"\n"))
    os.truncate(path, size)
