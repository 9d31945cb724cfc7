"""When a run writes a checkpoint, and how. `rlhf.runs.resume` reads one back."""

import copy
import io
import random
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from rlhf.core.algorithms import CustomState
from rlhf.core.state import State, capture
from rlhf.errors import RewardFailed, Stopped
from rlhf.parallel.collectives import gather, process_count, process_index
from rlhf.recipe.schema import CheckpointSettings
from rlhf.runs.checkpoints import MANIFEST, Checkpoint, Checkpoints, Manifest
from rlhf.runs.disk import commit, digest, partial, sync
from rlhf.terminal import note
from rlhf.trainers.base import Trainer

MAX_SHARE_OF_TIME = 0.05


class Checkpointer:
    """Saves a trainer when due, on a signal, and when a reward fails. All processes make each call."""

    def __init__(
        self,
        trainer: Trainer,
        checkpoints: Checkpoints,
        settings: CheckpointSettings,
        notes: Callable[[], dict[str, Any]],
    ) -> None:
        """`notes` gives what the run keeps beside the trainer."""
        self._trainer, self._checkpoints, self._settings, self._notes = trainer, checkpoints, settings, notes
        self._step, self._time, self._took = trainer.steps_done, time.monotonic(), 0.0
        """Of the last attempt to save."""
        self.seconds = 0.0
        self._untrained: dict[CustomState, CustomState] = {}
        """A copy of each of the user's parts as a resume would make it, until `after_step` has tried them."""
        for part, _ in trainer.parts().values() if settings.keep else ():
            if isinstance(part, CustomState):
                self._untrained[part] = part
                with suppress(Exception):  # One with a `state_dict` may hold what cannot be copied.
                    self._untrained[part] = copy.deepcopy(part)

    def after_step(self, signals: list[int]) -> None:
        """Saves if that is due. If any process has had a signal, saves and raises `Stopped`."""
        self._check_user_state()
        requests = gather([(self._is_due(), signals[:1])])
        received = [number for _, numbers in requests for number in numbers]
        if received or requests[0][0]:
            self.save()
        if received:
            note(f"Stopped after step {self._trainer.steps_done:,}. {self._checkpoints.resume_hint()}")
            raise Stopped(received[0])

    @contextmanager
    def saving_if_a_reward_fails(self, **notes: Any) -> Iterator[None]:
        """Saves the state as it was before the block, which by then has drawn prompts and random numbers.

        Rewards come before the update, so the weights and the user's estimator and objective have not moved.
        """
        parts = {name: part for name, (part, _) in self._trainer.parts().items()}
        ours = {name: part.state_dict() for name, part in parts.items() if not isinstance(part, CustomState)}
        before, random_state = copy.deepcopy(ours), _random_state()
        try:
            yield
        except RewardFailed:
            self._save(self._parts() | before, random_state, notes)
            if self._trainer.steps_done:
                note(f"{self._checkpoints.resume_hint()} If you change the reward, add --accept_changes.")
            raise

    def save(self) -> None:
        """A failure is reported, and the run goes on: the disk may have room next time."""
        if self._settings.keep:
            self._save(self._parts(), _random_state(), {})

    def _is_due(self) -> bool:
        steps, minutes = self._settings.every_steps, self._settings.every_minutes
        if steps and self._trainer.steps_done // steps > self._step // steps:
            return True
        return bool(
            minutes and time.monotonic() - self._time >= max(60 * minutes, self._took / MAX_SHARE_OF_TIME)
        )

    def _check_user_state(self) -> None:
        """State that could not be restored is refused after the first step, and not at a resume."""
        while self._untrained:
            part, untrained = self._untrained.popitem()
            state = part.state_dict()
            if untrained is not part:
                untrained.load_state_dict(copy.deepcopy(state))

    def _parts(self) -> State:
        return {name: part.stateful.state_dict() for name, part in self._trainer.parts().items()}

    def _save(self, parts: State, random_state: list[Any], notes: dict[str, Any]) -> None:
        step, started = self._trainer.steps_done, time.monotonic()
        if self._settings.keep == 0 or step == self._step:
            return

        def state() -> State:
            return {"parts": parts, "notes": capture(self._notes() | notes), "random": capture(random_state)}

        if cause := self._write(self._checkpoints.at(step), state):
            hint = self._checkpoints.resume_hint()
            note(f"The checkpoint of step {step:,} could not be written: {cause}. {hint}")
        elif process_index() == 0:
            self._checkpoints.prune(self._settings.keep)
        self._step, self._time = step, time.monotonic()
        self._took = self._time - started
        self.seconds += self._took

    def _write(self, checkpoint: Checkpoint, state: Callable[[], State]) -> str | None:
        """Returns why it failed on any process."""
        folder, index, tensors = partial(checkpoint.path), process_index(), self._trainer.tensors()
        digests = {}

        def write_state() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            buffer = io.BytesIO()  # Writing to a file, torch would hide the system's error.
            torch.save(state(), buffer)
            (folder / f"state-{index}.pt").write_bytes(buffer.getbuffer())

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
                manifest = Manifest(steps=self._trainer.steps, processes=process_count(), files=files)
                (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", "utf-8")
                commit(checkpoint.path)

        for phase in (write_state, *([write_tensors] if tensors else []), read_back, finish):
            causes = []
            try:
                phase()
            except OSError as error:
                causes.append(error.strerror or str(error))
            if causes := gather(causes):
                shutil.rmtree(folder, ignore_errors=True)
                return causes[0]
        return None


def _random_state() -> list[Any]:
    """The run's streams have none. These are the global generators, which a user's code may draw from."""
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    name, keys, *rest = np.random.get_state()
    return [random.getstate(), (name, np.array(keys, np.int64), *rest), torch.get_rng_state(), on_gpu]


def set_random_state(python: Any, numpy: Any, on_cpu: torch.Tensor, on_gpu: torch.Tensor | None) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(on_cpu)
    if on_gpu is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(on_gpu)
