"""Loading a checkpoint into a trainer, to resume its run or to start another. Every process takes part."""

from collections.abc import Sequence
from pickle import UnpicklingError
from typing import Any

import torch

from rlhf.core.state import State, StateMismatch, check_keys, load_state, restore
from rlhf.errors import UserError
from rlhf.parallel.collectives import gather, process_count, process_index
from rlhf.parallel.process_group import agreed
from rlhf.runs.checkpointer import set_random_state
from rlhf.runs.checkpoints import Checkpoint, Checkpoints
from rlhf.runs.migrations import upgrade_parts, with_loss_scale
from rlhf.terminal import note
from rlhf.trainers.base import Part, Trainer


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
    set_random_state(*restore(None, state["random"]))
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
    return state | {"parts": with_loss_scale(state["parts"], trainer)}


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
    fitting = {name: tensor for name, tensor in tensors.items() if stored.get(name) == tensor.shape}
    needed = tensors if changed is None else [name for name in stored if name.startswith("master/model.")]
    if lost := [name for name in needed if name not in fitting]:
        raise UserError(
            f"This run and {checkpoint.path} do not train the same weights, as with "
            f"{lost[0].partition('.')[2]}. Keep model, freeze and lora as they were, or give the other run's "
            "model folder as --model."
        )
    load_tensors(fitting, checkpoint.path)
