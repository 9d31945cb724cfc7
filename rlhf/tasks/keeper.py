"""When a run saves, and what it says when it cannot."""

import time
from collections.abc import Callable
from typing import Any

from rlhf.core.distributed import gather, process_index
from rlhf.errors import Stopped
from rlhf.recipe.schema import CheckpointSettings
from rlhf.runs.folder import Run
from rlhf.tasks.base import Trainer
from rlhf.tasks.checkpointing import save_checkpoint
from rlhf.terminal import note

MOST_TIME_SAVING = 0.05


class Keeper:
    def __init__(
        self, trainer: Trainer, run: Run, settings: CheckpointSettings, notes: Callable[[], dict[str, Any]]
    ) -> None:
        self._trainer, self._run, self._settings, self._notes = trainer, run, settings, notes
        self._step, self._time, self._took = trainer.steps_done, time.monotonic(), 0.0
        """Of the last attempt to save."""
        self.seconds = 0.0

    def after_step(self, signals: list[int]) -> None:
        """Saves if that is due. If any process has had a signal, saves and raises `Stopped`."""
        requests = gather([(self._is_due(), signals[:1])])
        received = [number for _, numbers in requests for number in numbers]
        if received or requests[0][0]:
            self.save()
        if received:
            note(f"Stopped after step {self._trainer.steps_done:,}. {way_on(self._run)}")
            raise Stopped(received[0])

    def save(self) -> None:
        """A failure is reported, and the run goes on: the disk may have room next time."""
        step, started = self._trainer.steps_done, time.monotonic()
        if self._settings.keep == 0 or step == self._step:
            return
        if cause := save_checkpoint(self._trainer, self._notes, self._run.checkpoints.at(step)):
            note(f"The checkpoint of step {step:,} could not be written: {cause}. {way_on(self._run)}")
        elif process_index() == 0:
            self._run.checkpoints.prune(self._settings.keep)
        self._step, self._time = step, time.monotonic()
        self._took = self._time - started
        self.seconds += self._took

    def _is_due(self) -> bool:
        steps, minutes = self._settings.every_steps, self._settings.every_minutes
        if steps and self._trainer.steps_done // steps > self._step // steps:
            return True
        return bool(
            minutes and time.monotonic() - self._time >= max(60 * minutes, self._took / MOST_TIME_SAVING)
        )


def way_on(run: Run) -> str:
    if found := run.checkpoints.newest_first():
        return f"The checkpoint of step {found[0].step:,} is whole, and the same command resumes from it."
    return "There is no checkpoint, so the same command starts from step 0."
