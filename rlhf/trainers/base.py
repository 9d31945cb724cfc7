"""What every trainer offers, and how a failure of the machine becomes a message."""

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from rlhf.core.algorithms import CustomEstimator, CustomObjective
from rlhf.core.learner import Learner
from rlhf.core.objectives import PenalisedRatio
from rlhf.core.optimizer import BestWeights, lr_factor
from rlhf.core.settings import OptimizerSettings
from rlhf.core.state import State, Stateful
from rlhf.core.token_budget import TO_SAVE_MEMORY, is_out_of_memory
from rlhf.errors import PeerLost, RunFailed, UserError
from rlhf.parallel.collectives import process_count, process_index

if TYPE_CHECKING:
    from rlhf.trainers.callback import EvaluationCallback


Metrics = dict[str, Any]


@contextmanager
def explained_failures() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise RunFailed(f"Out of memory. {TO_SAVE_MEMORY}") from error
        if process_count() > 1 and re.search("Connection (closed|reset) by|gloo.*Broken pipe", str(error)):
            raise PeerLost(f"Process {process_index()} stops, because another has ended.") from error
        raise


class Part(NamedTuple):
    """A named piece of a trainer's checkpoint state."""

    stateful: Stateful
    depends_on: tuple[str, ...] | None
    """`--from` takes it over unless a key that starts with one of these has changed. With None, never."""


class Trainer(ABC):
    """Call `step` until `steps_done` reaches `steps`, `evaluate` whenever you like, and `save` at the end."""

    steps: int
    sharded = False
    has_validation_split = False
    """Whether `validate` and `evaluate` use different rows."""
    best: BestWeights | None = None
    """If the run saves its best weights, and not its last."""
    callback: "EvaluationCallback | None" = None
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, optimizer: OptimizerSettings, seed: int) -> None:
        self.steps_done = 0
        self.steps_before = 0
        """Those of the runs that this one started from. Data and random streams go on after them."""
        self.threads = torch.get_num_threads()
        self.samples: list[dict[str, Any]] = []
        """What a language model wrote in the last call of `step` or `evaluate`, over all processes."""
        self._optimizer_settings = optimizer
        torch.manual_seed(seed)

    def step(self) -> Metrics:
        """Learn from one batch, and return its line of metrics."""
        started = time.perf_counter()
        rate = lr_factor(self._optimizer_settings, self.steps_done, self.steps)
        with explained_failures():
            metrics = self._advance(rate)
        timing = {"step": self.steps_done, "seconds": time.perf_counter() - started}
        return timing | metrics | {"lr": rate * self._damping() * self._optimizer_settings.lr}

    @abstractmethod
    def _advance(self, rate: float) -> Metrics:
        """Learn at this share of the peak learning rates, and add to `steps_done`."""

    @abstractmethod
    def evaluate(self) -> Metrics:
        """Measure the present model on held-out rows or fresh episodes."""

    def validate(self) -> Metrics:
        """The evaluation during training, which may pick the model."""
        return self.evaluate()

    def _damping(self) -> float:
        """The factor that the last step's objective put on the learning rate, as PPO-Penalty does."""
        learner = getattr(self, "learner", None)
        return learner.optimizer.damping if isinstance(learner, Learner) else 1.0

    def findings(self) -> dict[str, Any]:
        """What the finished run's summary holds beside its evaluations."""
        return {}

    def state_dict(self) -> State:
        return {"steps_done": self.steps_done, "steps_before": self.steps_before}

    def load_state_dict(self, state: State) -> None:
        self.steps_done, self.steps_before = state["steps_done"], state["steps_before"]

    def parts(self) -> dict[str, Part]:
        """All small state, by its name in the checkpoint. Renaming one needs a migration."""
        return {"progress": Part(self, None)}

    def tensors(self, changed: Sequence[str] = ()) -> dict[str, Tensor]:
        """Views of all that is large, to save or load into, without what `changed` keys make useless."""
        return {}

    def after_loading(self) -> None:  # noqa: B027
        """Bring all else into line with the parts and the tensors."""

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model to a new folder. Every process must call it."""
        if process_index() == 0 and (Path(folder).is_file() or any(Path(folder).glob("*"))):
            raise UserError(f"{folder} is not empty. Save the model to a new folder.")
        self._save(Path(folder))

    @abstractmethod
    def _save(self, folder: Path) -> None: ...


def learner_parts(learner: Learner) -> dict[str, Part]:
    """A user's estimator or objective may have state. Of the built-in ones, only the trust region has."""
    parts, estimator, objective = {}, learner.estimator, learner.objective
    if isinstance(estimator, CustomEstimator):
        parts["estimator"] = Part(estimator, ("algorithm.advantage",))
    if isinstance(objective, CustomObjective):
        parts["objective"] = Part(objective, ("algorithm.objective",))
    if isinstance(objective, PenalisedRatio):
        parts["trust_region"] = Part(
            objective.trust_region, ("algorithm.objective", "algorithm.trust_region")
        )
    return parts
