"""What every trainer offers."""

import os
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch

from rlhf.core.distributed import process_index
from rlhf.core.schedules import rate_factor
from rlhf.core.settings import OptimizerSettings
from rlhf.errors import UserError

Metrics = dict[str, Any]


class Trainer(ABC):
    """Call `step` until `steps_done` reaches `steps`, `evaluate` whenever you like, and `save` at the end."""

    steps: int
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, optimizer: OptimizerSettings, seed: int) -> None:
        self.steps_done = 0
        self.threads = torch.get_num_threads()
        self.samples: list[dict[str, Any]] = []
        """What a language model wrote in the last call of `step` or `evaluate`, over all processes."""
        self._optimizer_settings = optimizer
        torch.manual_seed(seed)

    def step(self) -> Metrics:
        """Learn from one batch, and return its line of metrics."""
        started = time.perf_counter()
        rate = rate_factor(self._optimizer_settings, self.steps_done, self.steps)
        metrics = self._advance(rate)
        timing = {"step": self.steps_done, "seconds": time.perf_counter() - started}
        return timing | metrics | {"lr": rate * self._optimizer_settings.lr}

    @abstractmethod
    def _advance(self, rate: float) -> Metrics:
        """Learn at this share of the peak learning rates, and add to `steps_done`."""

    @abstractmethod
    def evaluate(self) -> Metrics:
        """Measure the present model on held-out rows or fresh episodes."""

    def report(self, name: str, summary: dict[str, Any]) -> str | None:
        """The HTML of a report on the finished run, if this task has one."""
        return None

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model to a new folder."""
        if process_index() > 0:
            return
        if Path(folder).is_file() or any(Path(folder).glob("*")):
            raise UserError(f"{folder} is not empty. Save the model to a new folder.")
        self._write_model(Path(folder))

    @abstractmethod
    def _write_model(self, folder: Path) -> None: ...
