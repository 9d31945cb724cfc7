"""`task: reward`: fit a reward model to preference pairs, thumbs or ratings."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.core.optimizer import BestWeights
from rlhf.data.cursor import GroupedCursor, grouped_batches
from rlhf.data.rows import Completion, CompletionRow, Pair, feedback_kind, fingerprint
from rlhf.data.splits import Splits
from rlhf.models.build import NewClassifier, build_model
from rlhf.models.chat import Fitted, RowRefused
from rlhf.models.memory import MemoryEstimate
from rlhf.models.packing import Ids
from rlhf.recipe.schema import RewardRecipe
from rlhf.rewards.bradley_terry import wins
from rlhf.rewards.losses import Calibration, reward_loss
from rlhf.rewards.model import CONFIG_KEY, RewardRenderer
from rlhf.rewards.pair_batch import backward_pairs
from rlhf.rewards.report_card import concerns
from rlhf.trainers.base import Metrics
from rlhf.trainers.datasets import FittedRows, describe_limit
from rlhf.trainers.id_cache import IdCache
from rlhf.trainers.language import LanguageTrainer

VALIDATIONS = 4
MISTAKES_SHOWN = 8
REPEATED_COMPLETIONS = 32


class RewardDataset:
    """The rows of a reward run. A batch is filled prompt by prompt."""

    def __init__(self, recipe: RewardRecipe, rows: Splits[Any]) -> None:
        view = RewardRenderer.of(recipe.model, recipe.chat)
        self.renderer, self.limit = view.renderer, min(recipe.data.max_tokens, view.max_tokens)
        self._cache = IdCache[Any](self.fit)
        self.used_ids: set[int] = set()
        self.last_ids: set[int] = set()
        """The ids that end a text."""
        limit = describe_limit(self.limit, "data.max_tokens")
        splits = {"training": rows.train, "validation": rows.validation, "evaluation": rows.eval}
        fitted = [
            FittedRows(
                split,
                name,
                self._cache.fit,
                limit,
                self._observe,
                recipe.chat.max_refused,
                recipe.data.strict,
            )
            for name, split in splits.items()
        ]
        self.train, self.validation, self.eval = (split.rows for split in fitted)
        self.longest = max(split.longest for split in fitted)

        by_prompt: dict[str, list[int]] = defaultdict(list)
        for index, row in enumerate(self.train):
            by_prompt[str(row.prompt or row.where)].append(index)
        groups, wanted = list(by_prompt.values()), (recipe.epochs or 1) * len(self.train)
        self.cursor = GroupedCursor(groups, recipe.batch_size, recipe.seed)
        seen = accumulate(map(len, grouped_batches(groups, recipe.batch_size, recipe.seed)))
        self.steps = recipe.steps or next(step for step, count in enumerate(seen, start=1) if count >= wanted)

    def encode(self, row: Pair | CompletionRow) -> list[Ids]:
        """Each completion with its prompt: the chosen and the rejected one, or the one that was rated."""
        return self._cache.ids(row)

    def fit(self, row: Pair | CompletionRow, completions: list[Completion] | None = None) -> Fitted | None:
        """The row's prompt with its completions, or with others."""
        return self.renderer.completions(
            row.prompt, completions or row.completions, self.limit, row.template_kwargs
        )

    def _observe(self, texts: list[Ids]) -> None:
        self.used_ids.update(*texts)
        self.last_ids.update(ids[-1] for ids in texts)


class RewardTrainer(LanguageTrainer):
    """Trains a reward model, keeps the weights that validate best, and calibrates them."""

    best: BestWeights

    def __init__(self, recipe: RewardRecipe, rows: Splits[Any]) -> None:
        super().__init__(recipe)
        self.recipe, self.held_out = recipe, rows.held_out
        self._overlapping, self._agreement = rows.overlapping, rows.agreement
        self.dataset = dataset = RewardDataset(recipe, rows)
        self.tokenizer, self.cursor, self.steps = dataset.renderer.tokenizer, dataset.cursor, dataset.steps
        self.loss = reward_loss(recipe.loss, dataset.train)

        placement = self._plan_memory(MemoryEstimate(recipe, dataset.longest))
        source = NewClassifier(
            recipe.model, dataset.limit, self.tokenizer, dataset.used_ids, dataset.last_ids
        )
        self._set_model(built := build_model(source, placement, recipe))
        self.scorer = built.module
        self.scorer.budget, self.best = self.budget, BestWeights(self.optimizer)
        self._scores: dict[str, Tensor] = {}
        """For the present weights, by the name of the split."""

    def training_step(self) -> Metrics:
        rows = [self.dataset.train[index] for index in self.cursor.next_batch()]
        texts = [self.dataset.encode(row) for row in rows]

        def loss(scores: Tensor, indices: np.ndarray) -> Tensor:
            # Over the largest batch, so that a row weighs the same in a batch that is not full.
            return self.loss(scores, [rows[index] for index in indices]).sum() / self.recipe.batch_size

        optimizer = self.optimizer
        scores, grad_norm = optimizer.update(
            lambda: backward_pairs(self.scorer, texts, loss, optimizer.backward)
        )
        metrics = {
            "loss": float(self.loss(scores, rows).mean()),
            **self.loss.metrics(scores, rows),
            self.loss.unit: len(set(map(id, rows))),  # A batch repeats the rows of a smaller file.
            "tokens": sum(len(ids) for row in texts for ids in row),
            "grad_norm": grad_norm,
        }
        self._scores.clear()
        return metrics | self._validate(self.steps_done + 1)

    def _validate(self, step: int) -> Metrics:
        every, is_last = self.recipe.validate_every or math.ceil(self.steps / VALIDATIONS), step == self.steps
        if not self.dataset.validation or (step % every and not is_last):
            return {}
        calibration, scores = self.calibration, self._split_scores("validation")
        accuracy = self.loss.metrics(calibration(scores), self.dataset.validation).get("accuracy")
        if self.recipe.keep == "best" and step <= self.steps:
            assert calibration.loss is not None
            self.best.update(calibration.loss, step, is_last)
            if is_last and self.best.step != step:
                self._scores.clear()
        return {"validation_loss": calibration.loss, "validation_accuracy": accuracy}

    @property
    def calibration(self) -> Calibration:
        """Of the present weights, on the validation rows."""
        rows = self.dataset.validation
        return self.loss.calibrate(self._split_scores("validation"), rows) if rows else Calibration()

    def evaluate(self) -> Metrics:
        """On the held-out rows, after calibration on the validation rows."""
        rows, calibration = self.dataset.eval, self.calibration
        figures = self.loss.figures(self._split_scores("eval"), rows, calibration) | {
            "feedback": feedback_kind(rows[0]),
            "temperature": calibration.temperature,
            "repetition_wins": self._repetition_wins(),
            "held_out": self.held_out,
            "overlap": sum(row.where in self._overlapping for row in rows),
            "validation_rows": len(self.dataset.validation),
            "kept_step": self.best.kept_step(self.steps_done),
            **self._agreement,
        }
        return figures | {"concerns": concerns(figures)}

    def findings(self) -> dict[str, Any]:
        """The held-out rows that it gets most wrong, by their hashes. No completion appears twice."""
        found: list[dict[str, Any]] = []
        shown: set[str] = set()
        rows, logits = self.dataset.eval, self.calibration(self._split_scores("eval"))
        for index, prediction in self.loss.mistakes(logits, rows).items():
            row = rows[index]
            if len(found) < MISTAKES_SHOWN and shown.isdisjoint(map(str, row.completions)):
                rating = {} if isinstance(row, Pair) else {"rating": row.rating}
                found.append({"row": fingerprint(row)} | prediction | rating)
                shown.update(map(str, row.completions))
        return {"mistakes": found}

    def _repetition_wins(self) -> float | None:
        """How often a good completion said twice beats itself said once."""
        lowest = min((row.rating or 0 for row in self.dataset.eval if not isinstance(row, Pair)), default=0)
        rows = {
            (str(row.prompt), row.completions[0]): row
            for row in self.dataset.eval
            if isinstance(row.completions[0], str) and (isinstance(row, Pair) or row.rating != lowest)
        }
        spaced = list(rows.items())[:: math.ceil(len(rows) / REPEATED_COMPLETIONS) or 1]
        texts = []
        for (_, text), row in spaced:
            with suppress(
                RowRefused
            ):  # Twice the text may hold what a template cannot, such as two thoughts.
                if fit := self.dataset.fit(row, [f"{text} {text}", text]):
                    texts.append(fit.ids)
        if not texts:
            return None
        twice, once = self._scored(texts).T
        return float(wins(twice - once).mean())

    def after_loading(self) -> None:
        super().after_loading()
        self._scores.clear()

    def _config_setter(self) -> Callable[[PreTrainedModel], None]:
        scores = self._split_scores("validation" if self.dataset.validation else "eval")
        chat = self.dataset.renderer.chat.model_dump(
            mode="json", exclude={"template"}
        )  # The tokenizer has it.
        section = self.loss.saved(self.calibration, scores) | {"chat": chat}
        return lambda model: setattr(model.config, CONFIG_KEY, section)

    def _split_scores(self, split: str) -> Tensor:
        """[rows, completions in a row]"""
        if split not in self._scores:
            rows = self.dataset.validation if split == "validation" else self.dataset.eval
            self._scores[split] = self._scored([self.dataset.encode(row) for row in rows])
        return self._scores[split]

    def _scored(self, rows: list[list[Ids]]) -> Tensor:
        """[rows, texts in a row]"""
        return self.scorer.score_together([ids for texts in rows for ids in texts]).cpu().view(len(rows), -1)
