"""`task: reward`: fit a Bradley-Terry reward model to preference pairs."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.core.optimizer import BestWeights
from rlhf.data.cursor import GroupedCursor, grouped_batches
from rlhf.data.rows import Pair
from rlhf.data.splits import Splits
from rlhf.models.build import NewClassifier, build_model
from rlhf.models.chat import Fitted
from rlhf.models.memory import MemoryEstimate
from rlhf.models.packing import Ids
from rlhf.recipe.schema import RewardRecipe
from rlhf.rewards.bradley_terry import fit_temperature, preference_loss, wins
from rlhf.rewards.model import CONFIG_KEY, RewardRenderer
from rlhf.rewards.pair_batch import backward_pairs
from rlhf.rewards.report_card import concerns, measure
from rlhf.trainers.base import Metrics
from rlhf.trainers.datasets import FittedRows, describe_limit
from rlhf.trainers.language import LanguageTrainer

VALIDATIONS = 4
MISTAKES_SHOWN = 8
REPEATED_COMPLETIONS = 32


class RewardDataset:
    """The pairs of a reward run. A batch is filled prompt by prompt."""

    def __init__(self, recipe: RewardRecipe, rows: Splits[Pair]) -> None:
        view = RewardRenderer.of(recipe.model, recipe.chat)
        self.renderer, self.limit = view.renderer, min(recipe.data.max_tokens, view.max_tokens)
        self.used_ids: set[int] = set()
        self.last_ids: set[int] = set()
        """The ids that end a text."""
        limit = describe_limit(self.limit, "data.max_tokens")
        splits = {"training": rows.train, "validation": rows.validation, "evaluation": rows.eval}
        fitted = [FittedRows(own, name, self._fit, limit, self._observe) for name, own in splits.items()]
        self.train, self.validation, self.eval = (split.rows for split in fitted)
        self.longest = max(split.longest for split in fitted)

        by_prompt: dict[str, list[int]] = defaultdict(list)
        for index, pair in enumerate(self.train):
            by_prompt[str(pair.prompt or pair.where)].append(index)
        groups, wanted = list(by_prompt.values()), (recipe.epochs or 1) * len(self.train)
        self.cursor = GroupedCursor(groups, recipe.batch_size, recipe.seed)
        seen = accumulate(map(len, grouped_batches(groups, recipe.batch_size, recipe.seed)))
        self.steps = recipe.steps or next(step for step, count in enumerate(seen, start=1) if count >= wanted)

    def encode(self, pair: Pair) -> list[Ids]:
        """The chosen text and the rejected one, each with its prompt."""
        fit = self._fit(pair)
        assert fit is not None
        return fit.ids

    def _fit(self, pair: Pair) -> Fitted | None:
        return self.renderer.completions(pair.prompt, pair.completions, self.limit, pair.template_kwargs)

    def _observe(self, texts: list[Ids]) -> None:
        self.used_ids.update(*texts)
        self.last_ids.update(ids[-1] for ids in texts)


class RewardTrainer(LanguageTrainer):
    """Trains a reward model, keeps the weights that validate best, and calibrates them."""

    best: BestWeights

    def __init__(self, recipe: RewardRecipe, rows: Splits[Pair]) -> None:
        super().__init__(recipe)
        self.recipe, self.held_out, self.overlap = recipe, rows.held_out, rows.overlap
        self.dataset = dataset = RewardDataset(recipe, rows)
        self.tokenizer, self.cursor, self.steps = dataset.renderer.tokenizer, dataset.cursor, dataset.steps

        placement = self._plan_memory(MemoryEstimate(recipe, dataset.longest))
        source = NewClassifier(
            recipe.model, dataset.limit, self.tokenizer, dataset.used_ids, dataset.last_ids
        )
        self._set_model(built := build_model(source, placement, recipe))
        self.scorer, self._adds_embeddings = built.module, source.adds_embeddings
        self.scorer.budget, self.best = self.budget, BestWeights(self.optimizer)
        self._scores: dict[str, Tensor] = {}
        """For the present weights, by the name of the split."""

    def training_step(self) -> Metrics:
        pairs = [self.dataset.train[index] for index in self.cursor.next_batch()]
        texts = [self.dataset.encode(pair) for pair in pairs]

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
        scale: float | None = settings.margin_scale
        margins = scores.new_tensor(
            [pair.margin if scale is None else scale * (pair.margin + pair.score_gap) for pair in pairs]
        )
        targets = scores.new_tensor([0.5 if pair.tie else 1 - settings.label_smoothing for pair in pairs])
        return (
            preference_loss(chosen - rejected - margins, targets)
            + settings.centring * (chosen + rejected) ** 2
        )

    def _validate(self, step: int) -> Metrics:
        every, is_last = self.recipe.validate_every or math.ceil(self.steps / VALIDATIONS), step == self.steps
        if not self.dataset.validation or (step % every and not is_last):
            return {}
        leads = self._leads("validation")
        _, loss = fit_temperature(leads)
        if self.recipe.keep == "best" and step <= self.steps:
            self.best.update(loss, step, is_last)
            if is_last and self.best.step != step:
                self._scores.clear()
        return {"validation_loss": loss, "validation_accuracy": float(wins(leads).mean())}

    def evaluate(self) -> Metrics:
        """On the held-out pairs, after calibration on the validation pairs."""
        figures = measure(self.dataset.eval, self._split_scores("eval"), self.temperature) | {
            "repetition_wins": self._repetition_wins(),
            "held_out": self.held_out,
            "overlap": self.overlap,
            "validation_rows": len(self.dataset.validation),
            "kept_step": self.best.kept_step(self.steps_done),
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
            doubts.tolist(), map(self.dataset.eval.__getitem__, indices.tolist()), strict=True
        ):
            if doubt > 0.5 and len(found) < count and shown.isdisjoint(map(str, pair.completions)):
                texts = {"prompt": pair.prompt, "chosen": pair.chosen, "rejected": pair.rejected}
                found.append(texts | {"confidence": doubt})
                shown.update(map(str, pair.completions))
        return found

    @property
    def temperature(self) -> float:
        return fit_temperature(self._leads("validation"))[0] if self.dataset.validation else 1.0

    def _repetition_wins(self) -> float | None:
        """How often a completion said twice beats itself said once."""
        rows = {
            (str(pair.prompt), pair.chosen): pair
            for pair in self.dataset.eval
            if isinstance(pair.chosen, str)
        }
        spaced = list(rows.values())[:: math.ceil(len(rows) / REPEATED_COMPLETIONS) or 1]
        fit = self.dataset.renderer.completions
        fits = [
            fit(pair.prompt, [f"{pair.chosen} {pair.chosen}", pair.chosen], self.dataset.limit)
            for pair in spaced
        ]
        scores = self._scored([found.ids for found in fits if found])
        return float(wins(scores[:, 0] - scores[:, 1]).mean()) if len(scores) else None

    def after_loading(self) -> None:
        super().after_loading()
        self._scores.clear()

    def _config_setter(self) -> Callable[[PreTrainedModel], None]:
        offset = float(self._split_scores("validation" if self.dataset.validation else "eval").mean())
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
            pairs = self.dataset.validation if split == "validation" else self.dataset.eval
            self._scores[split] = self._scored([self.dataset.encode(pair) for pair in pairs])
        return self._scores[split]

    def _scored(self, pairs: list[list[Ids]]) -> Tensor:
        """[pairs, 2]"""
        return self.scorer.score_together([ids for pair in pairs for ids in pair]).cpu().view(-1, 2)
