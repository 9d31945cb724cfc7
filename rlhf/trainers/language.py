"""What the trainers of language models share."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.core.optimizer import Optimizer
from rlhf.errors import UserError
from rlhf.models.build import Placement, Skeleton
from rlhf.models.hardware import default_device, return_large_blocks, reuse_freed_memory
from rlhf.models.loading import quiet_transformers
from rlhf.models.lora import holds_embeddings, save_adapter_and_merge
from rlhf.models.memory import MemoryEstimate, choose_sharding, recipe_dtype
from rlhf.parallel.collectives import process_count, process_index
from rlhf.parallel.process_group import local_processes
from rlhf.recipe.paths import adapter_base
from rlhf.recipe.schema import LanguageRecipe
from rlhf.trainers.base import Metrics, Trainer


class LanguageTrainer(Trainer):
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    optimizer: Optimizer
    _to_save: Skeleton[Any]
    """The model or, with LoRA, peft's wrapper around it."""

    def __init__(self, recipe: LanguageRecipe) -> None:
        super().__init__(recipe.optimizer, recipe.seed)
        self.device = default_device()
        self.dtype = recipe_dtype(recipe, self.device)
        self._has_adapter = recipe.lora is not None
        self._adds_embeddings = adapter_base(recipe.model) is not None and holds_embeddings(recipe.model)
        if self.device.type == "cuda" and local_processes() > torch.cuda.device_count():
            raise UserError(f"There are {local_processes()} processes for {torch.cuda.device_count()} GPUs.")
        if self.device.type == "cpu":
            reuse_freed_memory()

    def _placement(self, memory_estimate: MemoryEstimate) -> Placement:
        self.memory_estimate = memory_estimate
        self.sharded = choose_sharding(memory_estimate, process_count())
        if self.sharded and self.device.type == "cpu":
            return_large_blocks()
        return Placement(self.device, self.dtype, self.sharded)

    def _advance(self, rate: float) -> Metrics:
        self.optimizer.rate = rate
        metrics = self._learn()
        self.steps_done += 1
        return metrics

    @abstractmethod
    def _learn(self) -> Metrics: ...

    def tensors(self, changed: Sequence[str] = ()) -> dict[str, Tensor]:
        return self.optimizer.state_dict()

    def after_loading(self) -> None:
        self.optimizer.copy_from_masters()

    def _save(self, folder: Path) -> None:
        """The fp32 weights and the tokenizer, for plain `transformers`."""
        finish = self._finisher()
        if process_index() > 0 and not self.sharded:
            return
        with (
            self._to_save.filled(self.optimizer.in_full_precision, torch.device("cpu")) as model,
            quiet_transformers(),
        ):
            if process_index() > 0:
                return
            finish(model.get_base_model() if self._has_adapter else model)
            if self._has_adapter:
                model = save_adapter_and_merge(model, folder / "adapter", self._adds_embeddings)
                self.tokenizer.save_pretrained(folder / "adapter")
            model.save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)

    @abstractmethod
    def _finisher(self) -> Callable[[PreTrainedModel], None]:
        """What adds this task's settings to the saved model. Every process takes part in making it."""
