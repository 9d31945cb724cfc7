"""What every trainer offers, and the set-up that they share."""

import os
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.core.distributed import process_count, process_index
from rlhf.core.schedules import rate_factor
from rlhf.core.weights import Weights
from rlhf.errors import UserError
from rlhf.lm.hardware import compute_dtype, reuse_freed_memory
from rlhf.lm.loading import quiet_transformers
from rlhf.recipe.schema import Recipe

Metrics = dict[str, Any]


class Trainer(ABC):
    """Call `step` for each of `steps`, `evaluate` whenever you like, and `save` at the end."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    weights: Weights
    steps: int

    def __init__(self, recipe: Recipe) -> None:
        self.device: torch.device = join_processes().device
        self.dtype = compute_dtype(recipe.precision, self.device)
        self.steps_done = 0
        self.samples: list[dict[str, Any]] = []
        """What the policy wrote in the last call of `step` or `evaluate`, over all processes."""
        self._optimizer_settings = recipe.optimizer
        if recipe.batch_size < process_count():
            raise UserError(f"batch_size is {recipe.batch_size}, too few for {process_count()} processes.")
        if self.device.type == "cpu":
            reuse_freed_memory()
        torch.manual_seed(recipe.seed)

    def step(self) -> Metrics:
        """Learn from one batch, and return its line of metrics."""
        started = time.perf_counter()
        factor = rate_factor(self._optimizer_settings, self.steps_done, self.steps)
        self.weights.set_rate(factor)
        metrics = self._learn()
        self.steps_done += 1
        timing = {"step": self.steps_done, "seconds": time.perf_counter() - started}
        return timing | metrics | {"lr": factor * self._optimizer_settings.lr}

    @abstractmethod
    def _learn(self) -> Metrics: ...

    @abstractmethod
    def evaluate(self) -> Metrics:
        """Measure the present model on the held-out rows."""

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the fp32 weights and the tokenizer to a new folder, for plain `transformers`."""
        if process_index() > 0:
            return
        if Path(folder).is_file() or any(Path(folder).glob("*")):
            raise UserError(f"{folder} is not empty. Save the model to a new folder.")
        with self.weights.in_full_precision(), quiet_transformers():
            self.model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)


def join_processes() -> PartialState:
    """Join the launcher's process group, if there is one, and take this process's device."""
    return PartialState(cpu=not torch.cuda.is_available())
