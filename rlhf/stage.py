"""One stage of a job: its folder, and how its trainer starts, resumes or takes over from another run."""

import gc
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf.errors import UserError
from rlhf.preparing import prepare
from rlhf.recipe.schema import Recipe
from rlhf.runs.disk import discard
from rlhf.runs.folder import Run
from rlhf.runs.group import agreed
from rlhf.runs.identity import run_identity
from rlhf.terminal import is_main_process, note

if TYPE_CHECKING:
    from rlhf.tasks.base import Trainer


class Stage:
    def __init__(self, recipe: Recipe, written: Recipe, made_here: Collection[str]) -> None:
        """`written` still says `stage:NAME`, so that the folder's recipe.yaml repeats the run anywhere."""
        self.recipe, self.written, self.run = recipe, written, Run(Path(str(recipe.output)))
        self.prepared = prepare(recipe, made_here)
        self.source = Run(Path(recipe.start_from)) if recipe.start_from else None

    @cached_property
    def identity(self) -> dict[str, Any]:
        return run_identity(self.written)

    @property
    def is_done(self) -> bool:
        return self.run.is_done(self.identity)

    def check_source(self) -> None:
        """A run with a checkpoint of its own no longer needs the one that it started from."""
        source = self.source
        if source is None or self.run.finished or self.run.checkpoints.newest_first():
            return
        if not source.exists:
            raise UserError(f"--from: {source.path} is not a run's folder.")
        changed = source.changes(self.identity)
        if "task" in changed:
            raise UserError(f"--from: {source.path} is a run of another task.")
        if key := next((key for key in changed if key in ("lora", "lora.rank")), None):
            raise UserError(
                f"--from: with another {key}, this run would not train the same weights as {source.path}. "
                f"To start from its model, use --model={source.model}."
            )
        if not source.checkpoints.newest_first():
            model = f" To start from its model, use --model={source.model}." if source.finished else ""
            raise UserError(f"--from: {source.path} has no checkpoint.{model}")

    def describe_start(self) -> str:
        if found := self.run.checkpoints.newest_first():
            return f"It would resume from step {found[0].step:,}."
        return f"It would start from {self.source.path}." if self.source else "It would start from step 0."

    def new_trainer(self) -> "Trainer":
        from rlhf.tasks.checkpointing import newest_whole, start_from

        trainer = self.prepared.build()
        if self.source and (checkpoint := newest_whole(self.source.checkpoints)):
            start_from(trainer, checkpoint, self.source.changes(self.identity))
            note(f"Starting from the checkpoint of step {checkpoint.step:,} in {self.source.path}.")
        return trainer

    def train(self, whole: "Stage") -> None:
        """`whole` is the last stage, whose folder holds the others."""
        from rlhf.tasks.running import Running

        trainer, notes = self._resumed() or (self.new_trainer(), {})
        if whole is not self and not whole.run.has_steps:
            whole.claim()
        self.claim()
        Running(trainer, self.recipe, self.run, notes).to_end()
        del trainer
        gc.collect()  # The next stage needs the memory.

    def claim(self) -> None:
        from rlhf.core.distributed import wait_for_all

        wait_for_all()  # Until every process has looked at the folder as it was.
        if is_main_process():
            self.run.claim(self.written, self.identity)
        wait_for_all()
        agreed(lambda: self.run.exists)

    def _resumed(self) -> tuple["Trainer", dict[str, Any]] | None:
        """The trainer and the run's notes, if there is a checkpoint."""
        from rlhf.core.distributed import wait_for_all
        from rlhf.tasks.checkpointing import newest_whole, resume

        checkpoints = self.run.checkpoints
        if (checkpoint := newest_whole(checkpoints)) is None:
            if self.run.has_steps:
                note(f"{self.run.path} holds an attempt with no checkpoint, so it starts again from step 0.")
            return None
        trainer = self.prepared.build()
        notes = resume(trainer, checkpoint)
        note(f"Resuming from the checkpoint of step {checkpoint.step:,}.")
        if (manifest := checkpoint.manifest()) and manifest.steps < trainer.steps:
            note(f"Extending from {manifest.steps:,} to {trainer.steps:,} steps, on the new schedule.")
        wait_for_all()
        for newer in checkpoints.newest_first() if is_main_process() else ():
            if newer.step > checkpoint.step:
                discard(newer.path)  # It is damaged, and must not count among those that are kept.
        return trainer, notes
