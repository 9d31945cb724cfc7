"""`task: sft` and `task: dpo`: TRL's losses, in this package's loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from rlhf.core.budget import Budget
from rlhf.core.distributed import share_by_cost, total
from rlhf.core.passes import Passes
from rlhf.data.order import DataCursor
from rlhf.data.splits import Splits
from rlhf.lm.copies import Skeleton
from rlhf.lm.layers import recompute_activations
from rlhf.lm.packing import split_padded
from rlhf.recipe.supervised import DpoRecipe, SupervisedRecipe
from rlhf.tasks.base import Metrics, Part
from rlhf.tasks.examples import Example, Examples
from rlhf.tasks.language import LanguageTrainer
from rlhf.tasks.memory import Footprint
from rlhf.tasks.policy_parts import adapt, frozen_start, load_causal_model, token_config
from rlhf.tasks.trl_losses import Measured, TrlLoss


class SupervisedTrainer(LanguageTrainer):
    def __init__(self, recipe: SupervisedRecipe, rows: Splits[Any]) -> None:
        super().__init__(recipe)
        self.recipe, self.held_out, self.examples = recipe, rows.held_out, Examples(recipe, rows)
        self.tokenizer, self.steps = self.examples.renderer.tokenizer, self.examples.steps
        self.cursor = DataCursor(len(self.examples.train), recipe.batch_size, recipe.seed)
        placement = self._placement(Footprint(recipe, self.examples.longest))
        self._budget = Budget(self.footprint.token_budget, may_shrink=not self.sharded)

        model, given = load_causal_model(recipe.model, keep_adapter=bool(recipe.lora))
        self.model, self._to_save = model, Skeleton(adapt(model, given, recipe) or model)
        reference = frozen_start(model, placement, recipe, given) if isinstance(recipe, DpoRecipe) else None
        if recipe.activation_checkpointing:
            recompute_activations(model.base_model)
        self._passes, self.weights = placement.learning(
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
        return self._means(batch) | {"tokens": tokens, "grad_norm": self.weights.step()}

    @torch.no_grad()
    def evaluate(self) -> Metrics:
        figures = self._means(list(map(self.examples, self.examples.eval)))
        return figures | {"rows": len(self.examples.eval), "held_out": self.held_out}

    def _means(self, batch: Sequence[Example]) -> Metrics:
        """Over all processes, each of which takes a share. With gradients on, it also goes backward."""
        whole = sum(map(self._loss.weight, batch))
        own = [batch[at] for at in share_by_cost([sum(map(len, example.texts)) for example in batch])]

        def run(examples: list[Example], share: float) -> torch.Tensor:
            loss, accuracy = self._measure(examples)
            if torch.is_grad_enabled():
                (share * loss).backward()
            return share * torch.tensor([loss.item(), accuracy])

        def add_up() -> torch.Tensor:
            self.weights.clear_gradients()
            parts = split_padded([example.texts for example in own], self._budget.tokens)
            sums = torch.zeros(2)
            for part in self._passes.evenly(parts, lambda: run([batch[0]], 0)):
                examples = [own[at] for at in part]
                sums += run(examples, sum(map(self._loss.weight, examples)) / whole)
            return sums

        loss, accuracy = self._budget.retrying(add_up)
        return {"loss": float(total(loss)), "accuracy": float(total(accuracy))}

    def _measure(self, examples: list[Example]) -> Measured:
        return self._reference_passes.run(lambda: self._passes.run(lambda: self._loss(examples)))

    def parts(self) -> dict[str, Part]:
        return super().parts() | {"data": Part(self.cursor, ())}

    def _finisher(self) -> Callable[[PreTrainedModel], None]:
        config = token_config(self.examples.renderer.stop_ids(self.model), self.tokenizer)
        return lambda model: setattr(model, "generation_config", config)
