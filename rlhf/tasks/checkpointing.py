"""Saving all that a trainer holds, and bringing it back. Every process makes each of these calls."""

import copy
import io
import random
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pickle import UnpicklingError
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from rlhf.core.distributed import gather, process_count, process_index
from rlhf.core.state import capture, restore
from rlhf.errors import UserError
from rlhf.runs.checkpoints import MANIFEST, Checkpoint, Checkpoints, Manifest
from rlhf.runs.disk import commit, digest, partial, sync
from rlhf.runs.group import agreed
from rlhf.tasks.base import Trainer
from rlhf.terminal import note

_OWN_STATE = "Give it state_dict and load_state_dict."


def state_check(trainer: Trainer) -> Callable[[], None]:
    """To call after a step: state that could not be brought back is refused then, and not at a resume."""
    own = {name: part.thing for name, part in trainer.parts().items() if name in ("estimator", "objective")}
    blank = {}
    for name, thing in own.items():
        with suppress(Exception):  # One with a `state_dict` may hold what cannot be copied.
            blank[name] = copy.deepcopy(thing)

    def check() -> None:
        with _about_own_state():
            for name, thing in own.items():
                state = capture(thing, name)
                if name in blank:
                    restore(blank[name], copy.deepcopy(state))

    return check


@contextmanager
def _about_own_state() -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise UserError(f"A checkpoint cannot keep your class's state: {error}. {_OWN_STATE}") from None


def save_checkpoint(
    trainer: Trainer, notes: Callable[[], dict[str, Any]], checkpoint: Checkpoint
) -> str | None:
    """`notes` gives what the run keeps beside the trainer. Returns why it failed on any process."""
    folder, index, tensors = partial(checkpoint.path), process_index(), trainer.tensors()
    with _about_own_state():
        parts = {name: capture(part.thing, name) for name, part in trainer.parts().items()}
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
    state = _read_state(checkpoint)
    _restore_parts(trainer, state, list(trainer.parts()), checkpoint)
    _load_tensors(trainer, checkpoint, changed=None)
    trainer.after_loading()
    _set_random_state(*restore(None, state["random"]))
    return restore(None, state["notes"])


def start_from(trainer: Trainer, checkpoint: Checkpoint, changed: Sequence[str]) -> None:
    """Take over, at step 0, whatever of another run still suits a recipe with these keys changed."""
    state = _read_state(checkpoint)
    suited = [
        name
        for name, part in trainer.parts().items()
        if part.made_by is not None and not any(key.startswith(part.made_by) for key in changed)
    ]
    _restore_parts(trainer, state, suited, checkpoint)
    _load_tensors(trainer, checkpoint, changed)
    progress = restore(SimpleNamespace(), state["parts"]["progress"])
    trainer.steps_before = progress.steps_before + progress.steps_done
    trainer.after_loading()


def _read_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """On another number of processes, each takes what the first one had."""
    manifest = checkpoint.manifest()
    index = process_index() if manifest and manifest.processes == process_count() else 0
    try:
        return torch.load(checkpoint.path / f"state-{index}.pt", weights_only=True)
    except UnpicklingError:
        raise UserError(
            f"{checkpoint.path} holds a pickle that could run code, so it is not loaded."
        ) from None


def _restore_parts(trainer: Trainer, state: dict[str, Any], names: list[str], checkpoint: Checkpoint) -> None:
    """A part that the checkpoint's release did not have yet starts anew."""
    parts = trainer.parts()
    for name in (name for name in names if name in state["parts"]):
        try:
            restore(parts[name].thing, state["parts"][name])
        except (TypeError, RuntimeError) as error:
            advice = f" {_OWN_STATE}" if isinstance(error, TypeError) else ""
            raise UserError(
                f"The {name} in {checkpoint.path} does not fit this run: {error}.{advice}"
            ) from None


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
