"""What the trainers of language models share."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from rlhf.core.optimizer import Optimizer
from rlhf.core.token_budget import TokenBudget
from rlhf.data.cursor import DataCursor, GroupedCursor
from rlhf.errors import UserError
from rlhf.models.build import BuiltModel
from rlhf.models.hardware import default_device, release_freed_memory, return_large_blocks, reuse_freed_memory
from rlhf.models.loading import is_multimodal, load_config, quiet_transformers
from rlhf.models.memory import MemoryEstimate, plan_run
from rlhf.models.multimodal import copy_processor, with_towers
from rlhf.models.placement import Placement
from rlhf.parallel.collectives import process_count, process_index
from rlhf.parallel.process_group import local_processes
from rlhf.recipe.schema import LanguageRecipe
from rlhf.terminal import note
from rlhf.trainers.base import Metrics, Part, Trainer


class LanguageTrainer(Trainer):
    """The base of the trainers for SFT, reward models, DPO and policies."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    optimizer: Optimizer
    cursor: DataCursor | GroupedCursor

    def __init__(self, recipe: LanguageRecipe) -> None:
        super().__init__(recipe.optimizer, recipe.seed)
        self.device = default_device()
        self._start, self._keeps_template = recipe.model, recipe.chat.template is None
        self._is_multimodal = is_multimodal(load_config(recipe.model))
        self._has_adapter = recipe.lora is not None
        if self.device.type == "cuda" and local_processes() > torch.cuda.device_count():
            raise UserError(f"There are {local_processes()} processes for {torch.cuda.device_count()} GPUs.")
        if self.device.type == "cpu":
            reuse_freed_memory()
            if torch.backends.mps.is_available():
                note("This run is on the CPU, since Apple's GPUs are not supported.")

    def _plan_memory(self, estimate: MemoryEstimate) -> Placement:
        """Picks the precision, the sharding, activation checkpointing and the size of a micro-batch."""
        self.memory_estimate, self.dtype = estimate, estimate.dtype
        self.memory_plan = plan = plan_run(estimate, process_count())
        self.sharded, self.budget = plan.sharded, TokenBudget(plan.token_budget, may_shrink=not plan.sharded)
        if self.sharded and self.device.type == "cpu":
            return_large_blocks()
        return Placement(self.device, self.dtype, self.sharded, estimate.quantized, plan.recomputes)

    def _set_model(self, built: BuiltModel[Any]) -> None:
        assert built.optimizer is not None and built.writer is not None
        self.model, self.optimizer, self._writer = built.module.model, built.optimizer, built.writer

    def _advance(self, rate: float) -> Metrics:
        self.optimizer.rate = rate
        metrics = self.training_step()
        self.steps_done += 1
        scale = self.optimizer.loss_scale
        return metrics | ({"loss_scale": scale.factor} if scale else {})

    @abstractmethod
    def training_step(self) -> Metrics:
        """Train on the next batch. `step` calls it, once it has set the learning rate."""

    def parts(self) -> dict[str, Part]:
        best = {"best": Part(self.best, None)} if self.best else {}
        scale = {"loss_scale": Part(self.optimizer.loss_scale, None)} if self.optimizer.loss_scale else {}
        return super().parts() | {"data": Part(self.cursor, ())} | best | scale

    def tensors(self, changed: Sequence[str] = ()) -> dict[str, Tensor]:
        return self.optimizer.state_dict() | (self.best.tensors() if self.best else {})

    def after_loading(self) -> None:
        self.optimizer.copy_from_masters()
        if self.best and self.steps_done < self.steps:
            self.best.reopen()

    def _save(self, folder: Path) -> None:
        """The fp32 weights, the tokenizer and any processor, for plain `transformers`."""
        set_config = self._config_setter()
        if process_index() > 0:
            if self.sharded:
                self._writer.send_shards(self.optimizer)
            return

        def wrap(model: PreTrainedModel) -> PreTrainedModel:
            return with_towers(model, self._start) if self._is_multimodal else model

        release_freed_memory()
        with quiet_transformers():
            self._writer.save(self.optimizer, folder, set_config, wrap)
            for place in [folder, *[folder / "adapter"] * self._has_adapter]:
                self.tokenizer.save_pretrained(place)
        if self._is_multimodal:
            copy_processor(self._start, folder, self._keeps_template)

    @abstractmethod
    def _config_setter(self) -> Callable[[PreTrainedModel], None]:
        """What adds this task's settings to the saved model. Every process takes part in making it."""


def generation_config(
    stop_ids: list[int], tokenizer: PreTrainedTokenizerBase, **sampling: Any
) -> GenerationConfig:
    """For a saved model. A checkpoint's own settings were for other weights, and may not even be valid."""
    return GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=stop_ids or None,
        pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        **sampling,
    )
