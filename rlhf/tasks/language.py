"""The set-up that the trainers of language models share."""

from abc import abstractmethod
from pathlib import Path

import torch
from accelerate import PartialState
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.core.distributed import process_count
from rlhf.core.weights import Weights
from rlhf.errors import UserError
from rlhf.lm.hardware import compute_dtype, reuse_freed_memory
from rlhf.lm.loading import quiet_transformers
from rlhf.recipe.schema import PolicyRecipe, RewardRecipe
from rlhf.tasks.base import Metrics, Trainer


class LanguageTrainer(Trainer):
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    weights: Weights

    def __init__(self, recipe: RewardRecipe | PolicyRecipe) -> None:
        # This joins the launcher's process group, if there is one.
        self.device = PartialState(cpu=not torch.cuda.is_available()).device
        self.dtype = compute_dtype(recipe.precision, self.device)
        super().__init__(recipe.optimizer, recipe.seed)
        if recipe.batch_size < process_count():
            raise UserError(f"batch_size is {recipe.batch_size}, too few for {process_count()} processes.")
        if self.device.type == "cpu":
            reuse_freed_memory()

    def _advance(self, rate: float) -> Metrics:
        self.weights.rate = rate
        metrics = self._learn()
        self.steps_done += 1
        return metrics

    @abstractmethod
    def _learn(self) -> Metrics: ...

    def _write_model(self, folder: Path) -> None:
        """The fp32 weights and the tokenizer, for plain `transformers`."""
        with self.weights.in_full_precision(), quiet_transformers():
            self.model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
