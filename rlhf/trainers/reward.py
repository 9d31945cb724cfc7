"""`task: reward`: fit a Bradley-Terry reward model to preference pairs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.core.optimizer import BestWeights
from rlhf.core.token_budget import TokenBudget
from rlhf.data.rows import Pair
from rlhf.data.splits import Splits
from rlhf.models.backbone import freeze_lower_layers, recompute_activations
from rlhf.models.build import Skeleton, choose_pad_token, load_with_score_head
from rlhf.models.lora import add_adapters
from rlhf.models.memory import MemoryEstimate
from rlhf.models.packing import Ids
from rlhf.models.scorer import Scorer
from rlhf.recipe.schema import RewardRecipe
from rlhf.rewards.bradley_terry import fit_temperature, preference_loss, wins
from rlhf.rewards.model import CONFIG_KEY
from rlhf.rewards.pair_batch import backward_pairs
from rlhf.rewards.report_card import concerns, measure
from rlhf.trainers.base import Metrics, Part
from rlhf.trainers.datasets import PairRenderer, plan_batches
from rlhf.trainers.language import LanguageTrainer

VALIDATIONS = 4
MISTAKES_SHOWN = 8
REPEATED_COMPLETIONS = 32


class RewardTrainer(LanguageTrainer):
    def __init__(self, recipe: RewardRecipe, rows: Splits[Pair]) -> None:
        super().__init__(recipe)
        self.recipe, self.held_out, self.overlap = recipe, rows.held_out, rows.overlap
        self.render = PairRenderer(recipe)
        self.tokenizer = self.render.renderer.tokenizer
        self.train_pairs = self.render.fitting(rows.train, "training")
        self.validation_pairs = self.render.fitting(rows.validation, "validation")
        self.eval_pairs = self.render.fitting(rows.eval, "evaluation")
        self.cursor, self.steps = plan_batches(self.train_pairs, recipe)

        memory_estimate = MemoryEstimate(recipe, self.render.longest)
        placement = self._placement(memory_estimate)
        self.model = model = load_with_score_head(recipe.model)
        self._adds_embeddings = choose_pad_token(
            model, self.tokenizer, self.render.used_ids, self.render.last_ids
        )
        freeze_lower_layers(model.base_model, recipe.freeze)
        self.scorer = Scorer(model, self.render.limit)
        self._to_save = Skeleton(
            add_adapters(model, recipe.lora, is_classifier=True) if recipe.lora else model
        )
        if recipe.activation_checkpointing:
            recompute_activations(model.base_model)
        passes, self.optimizer = placement.learning(
            [model],
            [model.base_model],
            lambda: [(dict(model.named_parameters("model")), recipe.optimizer.lr)],
            recipe.optimizer,
        )
        self.scorer.place(passes, TokenBudget(memory_estimate.token_budget, may_shrink=not self.sharded))
        self._best = BestWeights(self.optimizer)
        self._scores: dict[str, Tensor] = {}
        """For the present weights, by the name of the split."""

    def _learn(self) -> Metrics:
        pairs = [self.train_pairs[index] for index in self.cursor.next_batch()]
        texts = [self.render(pair) for pair in pairs]

        def loss(scores: Tensor, indices: np.ndarray) -> Tensor:
            # Over the largest batch, so that a pair weighs the same in a batch that is not full.
            return self._loss(scores, [pairs[index] for index in indices]).sum() / self.recipe.batch_size

        scores = backward_pairs(self.scorer, texts, loss)
        leads = scores[:, 0] - scores[:, 1]
        metrics = {
            "loss": float(self._loss(scores, pairs).mean()),
            "accuracy": float(wins(leads).mean()),
            "margin": float(leads.mean()),
            "pairs": len(pairs),
            "tokens": sum(len(ids) for pair in texts for ids in pair),
            "grad_norm": self.optimizer.step(),
        }
        self._scores.clear()
        return metrics | self._validate(self.steps_done + 1)

    def _loss(self, scores: Tensor, pairs: Sequence[Pair]) -> Tensor:
        """[pairs, 2] → [pairs]"""
        settings, (chosen, rejected) = self.recipe.loss, scores.T
        margins = scores.new_tensor([settings.margin_scale * pair.margin for pair in pairs])
        targets = scores.new_tensor([0.5 if pair.tie else 1 - settings.label_smoothing for pair in pairs])
        return (
            preference_loss(chosen - rejected - margins, targets)
            + settings.centring * (chosen + rejected) ** 2
        )

    def _validate(self, step: int) -> Metrics:
        every, is_last = self.recipe.validate_every or math.ceil(self.steps / VALIDATIONS), step == self.steps
        if not self.validation_pairs or (step % every and not is_last):
            return {}
        leads = self._leads("validation")
        _, loss = fit_temperature(leads)
        if self.recipe.keep == "best" and step <= self.steps:
            self._best.offer(loss, step, is_last)
            if is_last and self._best.step != step:
                self._scores.clear()
        return {"validation_loss": loss, "validation_accuracy": float(wins(leads).mean())}

    def evaluate(self) -> Metrics:
        """On the held-out pairs, after calibration on the validation pairs."""
        figures = measure(self.eval_pairs, self._split_scores("eval"), self.temperature) | {
            "repetition_wins": self._repetition_wins(),
            "held_out": self.held_out,
            "overlap": self.overlap,
            "validation_rows": len(self.validation_pairs),
            "kept_step": (self._best.step if self.steps_done == self.steps else 0) or self.steps_done,
        }
        return figures | {"concerns": concerns(figures)}

    def findings(self) -> dict[str, Any]:
        return {"mistakes": self._mistakes(MISTAKES_SHOWN)}

    def _mistakes(self, count: int) -> list[dict[str, Any]]:
        """The held-out pairs that it gets wrong with most confidence. No completion appears twice."""
        found: list[dict[str, Any]] = []
        shown: set[str] = set()
        doubts, indices = (-self._leads("eval") / self.temperature).sigmoid().sort(descending=True)
        for doubt, pair in zip(
            doubts.tolist(), map(self.eval_pairs.__getitem__, indices.tolist()), strict=True
        ):
            if doubt > 0.5 and len(found) < count and shown.isdisjoint(map(str, pair.completions)):
                texts = {"prompt": pair.prompt, "chosen": pair.chosen, "rejected": pair.rejected}
                found.append(texts | {"confidence": doubt})
                shown.update(map(str, pair.completions))
        return found

    @property
    def temperature(self) -> float:
        return fit_temperature(self._leads("validation"))[0] if self.validation_pairs else 1.0

    def _repetition_wins(self) -> float | None:
        """How often a completion said twice beats itself said once."""
        rows = {
            (str(pair.prompt), pair.chosen): pair for pair in self.eval_pairs if isinstance(pair.chosen, str)
        }
        spaced = list(rows.values())[:: math.ceil(len(rows) / REPEATED_COMPLETIONS) or 1]
        fit = self.render.renderer.completions
        fits = [
            fit(pair.prompt, [f"{pair.chosen} {pair.chosen}", pair.chosen], self.render.limit)
            for pair in spaced
        ]
        scores = self._scored([found.ids for found in fits if found])
        return float(wins(scores[:, 0] - scores[:, 1]).mean()) if len(scores) else None

    def parts(self) -> dict[str, Part]:
        return super().parts() | {"data": Part(self.cursor, ()), "best": Part(self._best, None)}

    def tensors(self, changed: Sequence[str] = ()) -> dict[str, Tensor]:
        return super().tensors() | self._best.tensors()

    def after_loading(self) -> None:
        super().after_loading()
        self._scores.clear()
        if self.steps_done < self.steps:
            self._best.go_on()

    def _finisher(self) -> Callable[[PreTrainedModel], None]:
        offset = float(self._split_scores("validation" if self.validation_pairs else "eval").mean())
        chat = self.recipe.chat.model_dump(mode="json", exclude={"template"})  # The tokenizer holds that.
        section = {"offset": offset, "temperature": self.temperature, "chat": chat}
        return lambda model: setattr(model.config, CONFIG_KEY, section)

    def _leads(self, split: str) -> Tensor:
        """[pairs]"""
        chosen, rejected = self._split_scores(split).T
        return chosen - rejected

    def _split_scores(self, split: str) -> Tensor:
        """[pairs, 2]"""
        if split not in self._scores:
            pairs = self.validation_pairs if split == "validation" else self.eval_pairs
            self._scores[split] = self._scored([self.render(pair) for pair in pairs])
        return self._scores[split]

    def _scored(self, pairs: list[list[Ids]]) -> Tensor:
        """[pairs, 2]"""
        return self.scorer.score_together([ids for pair in pairs for ids in pair]).cpu().view(-1, 2)
