"""Saving a trainer when that is due, and restoring it. Every process makes each of these calls."""

import copy
import io
import random
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch

from rlhf.core.algorithms import CustomState
from rlhf.core.state import State, StateMismatch, capture, check_keys, load_state, restore
from rlhf.errors import Stopped, UserError
from rlhf.parallel.collectives import gather, process_count, process_index
from rlhf.parallel.process_group import agreed
from rlhf.recipe.schema import CheckpointSettings
from rlhf.runs.checkpoints import MANIFEST, Checkpoint, Checkpoints, Manifest
from rlhf.runs.disk import commit, digest, partial, sync
from rlhf.runs.folder import Run
from rlhf.runs.migrations import upgrade_parts
from rlhf.terminal import note
from rlhf.trainers.base import Part, Trainer

MOST_TIME_SAVING = 0.05


class Checkpointer:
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
            note(f"Stopped after step {self._trainer.steps_done:,}. {resume_hint(self._run)}")
            raise Stopped(received[0])

    def save(self) -> None:
        """A failure is reported, and the run goes on: the disk may have room next time."""
        step, started = self._trainer.steps_done, time.monotonic()
        if self._settings.keep == 0 or step == self._step:
            return
        if cause := save_checkpoint(self._trainer, self._notes, self._run.checkpoints.at(step)):
            note(f"The checkpoint of step {step:,} could not be written: {cause}. {resume_hint(self._run)}")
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


def resume_hint(run: Run) -> str:
    if found := run.checkpoints.newest_first():
        return f"The checkpoint of step {found[0].step:,} is whole, and the same command resumes from it."
    return "There is no checkpoint, so the same command starts from step 0."


def state_check(trainer: Trainer) -> Callable[[], None]:
    """To call after a step: a user's state that could not be restored is refused then, not at a resume."""
    parts = [part for part, _ in trainer.parts().values() if isinstance(part, CustomState)]
    blanks = {}
    for part in parts:
        with suppress(Exception):  # One with a `state_dict` may hold what cannot be copied.
            blanks[part] = copy.deepcopy(part)

    def check() -> None:
        for part in parts:
            state = part.state_dict()
            if part in blanks:
                blanks[part].load_state_dict(copy.deepcopy(state))

    return check


def save_checkpoint(
    trainer: Trainer, notes: Callable[[], dict[str, Any]], checkpoint: Checkpoint
) -> str | None:
    """`notes` gives what the run keeps beside the trainer. Returns why it failed on any process."""
    folder, index, tensors = partial(checkpoint.path), process_index(), trainer.tensors()
    parts = {name: part.stateful.state_dict() for name, part in trainer.parts().items()}
    digests = {}

    def write_state() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        state = io.BytesIO()  # Writing to a file, torch would hide the system's error.
        torch.save({"parts": parts, "notes": capture(notes()), "random": capture(_random_state())}, state)
        (folder / f"state-{index}.pt").write_bytes(state.getbuffer())

    def write_tensors() -> None:
        from rlhf.runs.tensor_files import save_tensors

        save_tensors(tensors, folder)

    def read_back() -> None:
        for pattern in (f"state-{index}.pt", f"__{index}_*", *[".metadata"] * (index == 0)):
            for path in folder.glob(pattern):
                sync(path)
                digests[path.name] = digest(path)

    def finish() -> None:
        files = dict(gather(list(digests.items())))
        if index == 0:
            manifest = Manifest(steps=trainer.steps, processes=process_count(), files=files)
            (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", "utf-8")
            commit(checkpoint.path)

    for stage in (write_state, *([write_tensors] if tensors else []), read_back, finish):
        if cause := _first_failure(stage):
            shutil.rmtree(folder, ignore_errors=True)
            return cause
    return None


def newest_whole(checkpoints: Checkpoints) -> Checkpoint | None:
    """None if there are none. If all are damaged it is an error, since a new start would lose the run."""
    found = list(map(checkpoints.at, agreed(lambda: [found.step for found in checkpoints.newest_first()])))
    for checkpoint in found:
        if not (damaged := gather(checkpoint.damaged_files(process_index(), process_count()))):
            return checkpoint
        note(f"The checkpoint {checkpoint.path} is damaged in {damaged[0]}, and is passed over.")
    if found:
        raise UserError(
            f"No checkpoint in {checkpoints.path} is whole. Delete that folder to start from step 0."
        )
    return None


def resume(trainer: Trainer, checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the run's notes."""
    state = _read_state(trainer, checkpoint)
    _load_parts(trainer.parts(), state["parts"], checkpoint)
    _load_tensors(trainer, checkpoint, changed=None)
    trainer.after_loading()
    _set_random_state(*restore(None, state["random"]))
    return restore(None, state["notes"])


def start_from(trainer: Trainer, checkpoint: Checkpoint, changed: Sequence[str]) -> None:
    """Take over, at step 0, whatever of another run still suits a recipe with these keys changed."""
    saved = _read_state(trainer, checkpoint)["parts"]
    suited = {
        name: part
        for name, part in trainer.parts().items()
        if part.depends_on is not None and not any(key.startswith(part.depends_on) for key in changed)
        if name in saved or "algorithm.name" not in changed  # Another algorithm has other parts.
    }
    _load_parts(suited, {name: saved[name] for name in suited.keys() & saved.keys()}, checkpoint)
    _load_tensors(trainer, checkpoint, changed)
    trainer.steps_before = saved["progress"]["steps_before"] + saved["progress"]["steps_done"]
    trainer.after_loading()


def _read_state(trainer: Trainer, checkpoint: Checkpoint) -> dict[str, Any]:
    """In today's format. On another number of processes, each takes what the first one had."""
    manifest = checkpoint.manifest()
    assert manifest is not None
    index = process_index() if manifest.processes == process_count() else 0
    try:
        state = torch.load(checkpoint.path / f"state-{index}.pt", map_location="cpu", weights_only=True)
    except UnpicklingError:
        raise UserError(
            f"{checkpoint.path} holds a pickle that could run code, so it is not loaded."
        ) from None
    if manifest.format_version == 1:
        batch_size = getattr(getattr(trainer, "cursor", None), "batch_size", 0)
        state["parts"] = upgrade_parts(state["parts"], batch_size)
    return state


def _load_parts(parts: dict[str, Part], saved: dict[str, State], checkpoint: Checkpoint) -> None:
    name = "state"
    try:
        check_keys(saved, parts)
        for name, part in parts.items():
            load_state(part.stateful, saved[name])
    except (StateMismatch, RuntimeError) as error:
        raise UserError(f"The {name} in {checkpoint.path} does not fit this run: {error}.") from None


def _load_tensors(trainer: Trainer, checkpoint: Checkpoint, changed: Sequence[str] | None) -> None:
    if not (tensors := trainer.tensors(changed or ())):
        return
    from rlhf.runs.tensor_files import load_tensors, stored_shapes

    stored = stored_shapes(checkpoint.path)
    fitting = {name: cells for name, cells in tensors.items() if stored.get(name) == cells.shape}
    needed = tensors if changed is None else [name for name in stored if name.startswith("master/model.")]
    if lost := [name for name in needed if name not in fitting]:
        raise UserError(
            f"This run and {checkpoint.path} do not train the same weights, as with "
            f"{lost[0].partition('.')[2]}. Keep model, freeze and lora as they were, or give the other run's "
            "model folder as --model."
        )
    load_tensors(fitting, checkpoint.path)


def _first_failure(stage: Callable[[], None]) -> str | None:
    causes = []
    try:
        stage()
    except OSError as error:
        causes.append(error.strerror or str(error))
    return next(iter(gather(causes)), None)


def _random_state() -> list[Any]:
    """The run's own streams have none. These are the global ones, which a user's code may draw from."""
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    name, keys, *rest = np.random.get_state()
    return [random.getstate(), (name, np.array(keys, np.int64), *rest), torch.get_rng_state(), on_gpu]


def _set_random_state(python: Any, numpy: Any, on_cpu: torch.Tensor, on_gpu: torch.Tensor | None) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(on_cpu)
    if on_gpu is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(on_gpu)
