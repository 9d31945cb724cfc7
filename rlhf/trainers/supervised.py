"""TRL's trainers, used for their batches and losses. The loop, the weights and the processes stay ours."""

import copy
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import datasets
import torch
from accelerate.utils import patch_environment
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from rlhf.core.token_budget import TokenBudget
from rlhf.data.cursor import DataCursor
from rlhf.data.splits import Splits
from rlhf.errors import UserError
from rlhf.models.backbone import recompute_activations
from rlhf.models.build import Skeleton, adapt, frozen_start, load_causal_model, token_config
from rlhf.models.loading import quiet_transformers
from rlhf.models.memory import MemoryEstimate
from rlhf.models.packing import split_padded
from rlhf.parallel.collectives import Passes, all_reduce_sum, balance_by_tokens
from rlhf.recipe.schema import DpoRecipe, SupervisedRecipe
from rlhf.terminal import silenced
from rlhf.trainers.base import Metrics, Part
from rlhf.trainers.datasets import Example, Examples
from rlhf.trainers.language import LanguageTrainer

IGNORED = -100


class Measured(NamedTuple):
    """Means over a micro-batch's pairs, or over its learned tokens."""

    loss: Tensor
    accuracy: float


class _LossOnly:
    def _send_telemetry(self) -> None:
        """TRL would report each trainer to the Hub."""

    def _move_model_to_device(self, *_: Any) -> None:
        """It is there already, and a copy would part it from its master weights."""


class _Sft(_LossOnly, SFTTrainer):
    pass


class _Dpo(_LossOnly, DPOTrainer):
    pass


class TrlLoss:
    def __init__(
        self,
        recipe: SupervisedRecipe,
        model: PreTrainedModel,
        reference: PreTrainedModel | None,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        self._is_dpo = isinstance(recipe, DpoRecipe)
        keys: dict[str, Any] = {
            "seed": recipe.seed,
            "use_cpu": model.device.type == "cpu",
            "report_to": "none",
        }
        keys |= {
            "bf16": False,
            "gradient_checkpointing": False,
            "max_length": None,
            "pad_to_multiple_of": None,
        }
        given = {"model": model, "processing_class": copy.deepcopy(tokenizer)}
        # It wants rows to start with. These are never trained on.
        row = {"prompt": "a", "chosen": " b", "rejected": " c"} if self._is_dpo else {"input_ids": [0, 0]}
        # The models are sharded and cast already, whatever the launcher has asked accelerate for.
        as_placed = patch_environment(accelerate_use_fsdp="false", accelerate_mixed_precision="no")
        try:
            with tempfile.TemporaryDirectory() as folder, quiet_transformers(), silenced(), as_placed:
                given["train_dataset"] = datasets.Dataset.from_list([row])
                if isinstance(recipe, DpoRecipe):
                    config = _one_device(DPOConfig(folder, beta=recipe.beta, **keys, **recipe.trl))
                    self._trainer: Any = _Dpo(**given, ref_model=reference, args=config)
                else:
                    self._trainer = _Sft(**given, args=_one_device(SFTConfig(folder, **keys, **recipe.trl)))
        except (TypeError, ValueError) as error:
            raise UserError(f"TRL cannot train this recipe: {error}") from error
        # Processes take different numbers of micro-batches, so none may wait here for another's metrics.
        accelerator = self._trainer.accelerator
        accelerator.gather = accelerator.gather_for_metrics = lambda cells: cells

    def weight(self, example: Example) -> int:
        """What the example counts for in a mean."""
        return 1 if self._is_dpo else len(example.texts[0]) - example.start

    def __call__(self, examples: list[Example]) -> Measured:
        trainer, model = self._trainer, self._trainer.model
        batch = trainer.data_collator(list(map(self._row, examples)))
        loss = trainer.compute_loss(model, {name: cells.to(model.device) for name, cells in batch.items()})
        logged = {name: values.pop() for name, values in trainer._metrics["eval"].items() if values}
        if not self._is_dpo:
            return Measured(loss, logged["mean_token_accuracy"])
        # At the start every pair is a tie, which TRL counts as wrong.
        return Measured(loss, logged["rewards/accuracies"] if logged["rewards/margins"] else 0.5)

    def _row(self, example: Example) -> dict[str, list[int]]:
        (first, *rest), start = example
        if self._is_dpo:
            return {"prompt_ids": first[:start], "chosen_ids": first[start:], "rejected_ids": rest[0][start:]}
        return {"input_ids": first, "labels": [IGNORED] * start + first[start:]}


def _one_device(config: Any) -> Any:
    """A process that sees several GPUs would otherwise be taken to use them all."""
    config._n_gpu = min(config.n_gpu, 1)
    return config


class SupervisedTrainer(LanguageTrainer):
    def __init__(self, recipe: SupervisedRecipe, rows: Splits[Any]) -> None:
        super().__init__(recipe)
        self.recipe, self.held_out, self.examples = recipe, rows.held_out, Examples(recipe, rows)
        self.tokenizer, self.steps = self.examples.renderer.tokenizer, self.examples.steps
        self.cursor = DataCursor(len(self.examples.train), recipe.batch_size, recipe.seed)
        placement = self._placement(MemoryEstimate(recipe, self.examples.longest))
        self._budget = TokenBudget(self.memory_estimate.token_budget, may_shrink=not self.sharded)

        model, given = load_causal_model(recipe.model, keep_adapter=bool(recipe.lora))
        self.model, self._to_save = model, Skeleton(adapt(model, given, recipe) or model)
        reference = frozen_start(model, placement, recipe, given) if isinstance(recipe, DpoRecipe) else None
        if recipe.activation_checkpointing:
            recompute_activations(model.base_model)
        self._passes, self.optimizer = placement.learning(
            [model],
            [model.base_model],
            lambda: [(dict(model.named_parameters("model")), recipe.optimizer.lr)],
            recipe.optimizer,
        )
        self._reference_passes = placement.frozen(reference, reference.base_model) if reference else Passes()
        self._loss = TrlLoss(recipe, model, reference, self.tokenizer)

    def _learn(self) -> Metrics:
        batch = [self.examples(self.examples.train[index]) for index in self.cursor.next_batch()]
        tokens = sum(len(ids) for example in batch for ids in example.texts)
        return self._means(batch) | {"tokens": tokens, "grad_norm": self.optimizer.step()}

    @torch.no_grad()
    def evaluate(self) -> Metrics:
        figures = self._means(list(map(self.examples, self.examples.eval)))
        return figures | {"rows": len(self.examples.eval), "held_out": self.held_out}

    def _means(self, batch: Sequence[Example]) -> Metrics:
        """Over all processes, each of which takes a share. With gradients on, it also goes backward."""
        whole = sum(map(self._loss.weight, batch))
        own = [batch[at] for at in balance_by_tokens([sum(map(len, example.texts)) for example in batch])]

        def run(examples: list[Example], share: float) -> torch.Tensor:
            loss, accuracy = self._measure(examples)
            if torch.is_grad_enabled():
                (share * loss).backward()
            return share * torch.tensor([loss.item(), accuracy])

        def add_up() -> torch.Tensor:
            self.optimizer.clear_gradients()
            parts = split_padded([example.texts for example in own], self._budget.tokens)
            sums = torch.zeros(2)
            for part in self._passes.evenly(parts, lambda: run([batch[0]], 0)):
                examples = [own[at] for at in part]
                sums += run(examples, sum(map(self._loss.weight, examples)) / whole)
            return sums

        loss, accuracy = self._budget.retrying(add_up)
        return {"loss": float(all_reduce_sum(loss)), "accuracy": float(all_reduce_sum(accuracy))}

    def _measure(self, examples: list[Example]) -> Measured:
        return self._reference_passes.run(lambda: self._passes.run(lambda: self._loss(examples)))

    def parts(self) -> dict[str, Part]:
        return super().parts() | {"data": Part(self.cursor, ())}

    def _finisher(self) -> Callable[[PreTrainedModel], None]:
        config = token_config(self.examples.renderer.stop_ids(self.model), self.tokenizer)
        return lambda model: setattr(model, "generation_config", config)
