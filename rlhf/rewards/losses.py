"""A reward model's loss and calibration for each kind of feedback: pairs, thumbs and ratings."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from rlhf.data.rows import CompletionRow, Pair, feedback_kind
from rlhf.recipe.schema import LossSettings
from rlhf.rewards.bradley_terry import TEMPERATURE_RANGE, fit_temperature, preference_loss, wins
from rlhf.rewards.report_card import concordance, measure, measure_ratings, measure_thumbs

# A predicted rating counts as a mistake if it is off by this share of the scale.
RATING_MISTAKE = 0.25


class Calibration(NamedTuple):
    """It turns a score into log-odds: (score − offset)/temperature."""

    temperature: float = 1.0
    offset: float = 0.0
    loss: float | None = None
    """On the rows that it was fitted to."""

    def __call__(self, scores: Tensor) -> Tensor:
        return (scores - self.offset) / self.temperature


class RewardLoss(ABC):
    """All that depends on the kind of feedback. `scores` is always [rows, completions in a row]."""

    unit = "rows"

    def __init__(self, settings: LossSettings) -> None:
        self.settings = settings

    @abstractmethod
    def __call__(self, scores: Tensor, rows: Sequence[Any]) -> Tensor:
        """[rows]"""

    @abstractmethod
    def metrics(self, scores: Tensor, rows: Sequence[Any]) -> dict[str, float]:
        """For a batch."""

    @abstractmethod
    def calibrate(self, scores: Tensor, rows: Sequence[Any]) -> Calibration:
        """From the validation rows."""

    @abstractmethod
    def figures(self, scores: Tensor, rows: Sequence[Any], calibration: Calibration) -> dict[str, Any]:
        """For the report card."""

    @abstractmethod
    def mistakes(self, logits: Tensor, rows: Sequence[Any]) -> dict[int, dict[str, float]]:
        """From calibrated scores: what it predicted for each row that it gets wrong, the worst first."""

    def saved(self, calibration: Calibration, scores: Tensor) -> dict[str, Any]:
        """What the saved model's config holds. `scores` are those of rows that were not trained on."""
        return {"offset": calibration.offset, "temperature": calibration.temperature}


class PairLoss(RewardLoss):
    """Bradley-Terry, with optional margins."""

    unit = "pairs"

    def __call__(self, scores: Tensor, rows: Sequence[Pair]) -> Tensor:
        settings, (chosen, rejected) = self.settings, scores.T
        scale: float | None = settings.margin_scale
        # Scores come on any scale, so their gap is a margin only once the user has scaled it.
        margins = [pair.margin if scale is None else scale * (pair.margin + pair.score_gap) for pair in rows]
        targets = scores.new_tensor([0.5 if pair.tie else 1 - settings.label_smoothing for pair in rows])
        return (
            preference_loss(chosen - rejected - scores.new_tensor(margins), targets)
            + settings.centring * (chosen + rejected) ** 2
        )

    def metrics(self, scores: Tensor, rows: Sequence[Pair]) -> dict[str, float]:
        differences = _differences(scores)
        return {"accuracy": float(wins(differences).mean()), "margin": float(differences.mean())}

    def calibrate(self, scores: Tensor, rows: Sequence[Pair]) -> Calibration:
        temperature, loss = fit_temperature(_differences(scores))
        return Calibration(temperature, loss=loss)

    def figures(self, scores: Tensor, rows: Sequence[Pair], calibration: Calibration) -> dict[str, Any]:
        return measure(rows, scores, calibration.temperature)

    def mistakes(self, logits: Tensor, rows: Sequence[Pair]) -> dict[int, dict[str, float]]:
        doubts = (-_differences(logits)).sigmoid()
        return {index: {"confidence": float(doubts[index])} for index in _above(doubts, 0.5)}

    def saved(self, calibration: Calibration, scores: Tensor) -> dict[str, Any]:
        """Pairs leave the scores' level free, so it is set to their mean."""
        return super().saved(calibration._replace(offset=float(scores.mean())), scores)


class ThumbLoss(RewardLoss):
    """Logistic regression: the score is the log-odds of a thumb up."""

    low, high = 0.0, 1.0

    def targets(self, rows: Sequence[CompletionRow]) -> Tensor:
        """[rows] From 0 to 1."""
        return ((_ratings(rows) - self.low) / (self.high - self.low or 1)).clamp(0, 1).float()

    def __call__(self, scores: Tensor, rows: Sequence[CompletionRow]) -> Tensor:
        smoothing = self.settings.label_smoothing
        targets = (smoothing + (1 - 2 * smoothing) * self.targets(rows)).to(scores.device)
        return preference_loss(scores[:, 0], targets) + self.settings.centring * scores[:, 0] ** 2

    def metrics(self, scores: Tensor, rows: Sequence[CompletionRow]) -> dict[str, float]:
        return {"accuracy": float(wins(scores[:, 0] * (2 * self.targets(rows) - 1)).mean())}

    def calibrate(self, scores: Tensor, rows: Sequence[CompletionRow]) -> Calibration:
        return platt_scaling(scores[:, 0], self.targets(rows))

    def figures(
        self, scores: Tensor, rows: Sequence[CompletionRow], calibration: Calibration
    ) -> dict[str, Any]:
        return measure_thumbs(rows, calibration(scores[:, 0]), self.targets(rows))

    def mistakes(self, logits: Tensor, rows: Sequence[CompletionRow]) -> dict[int, dict[str, float]]:
        doubts = (logits[:, 0].sigmoid() - self.targets(rows)).abs()
        return {index: {"confidence": float(doubts[index])} for index in _above(doubts, 0.5)}

    def saved(self, calibration: Calibration, scores: Tensor) -> dict[str, Any]:
        return super().saved(calibration, scores) | {"feedback": "thumbs"}


class RatingLoss(ThumbLoss):
    """The same with soft targets: σ(score) is the expected rating, as a share of the training rows' range."""

    def __init__(self, settings: LossSettings, train: Sequence[CompletionRow]) -> None:
        super().__init__(settings)
        ratings = _ratings(train).tolist()
        self.low, self.high, self.median = min(ratings), max(ratings), median(ratings)

    def predicted(self, logits: Tensor) -> Tensor:
        """[rows] → [rows], on the ratings' scale."""
        return self.low + (self.high - self.low) * logits.double().sigmoid()

    def metrics(self, scores: Tensor, rows: Sequence[CompletionRow]) -> dict[str, float]:
        accuracy = concordance(scores[:, 0].numpy(), _ratings(rows).numpy())
        return {} if accuracy is None else {"accuracy": accuracy}

    def figures(
        self, scores: Tensor, rows: Sequence[CompletionRow], calibration: Calibration
    ) -> dict[str, Any]:
        logits, ratings = calibration(scores[:, 0]), _ratings(rows)
        return measure_ratings(rows, logits, self.targets(rows)) | {
            "rating_error": float((self.predicted(logits) - ratings).abs().mean()),
            "rating_baseline_error": float((self.median - ratings).abs().mean()),
            "rating_range": [self.low, self.high],
        }

    def mistakes(self, logits: Tensor, rows: Sequence[CompletionRow]) -> dict[int, dict[str, float]]:
        errors, predicted = (logits[:, 0].sigmoid() - self.targets(rows)).abs(), self.predicted(logits[:, 0])
        return {index: {"predicted": float(predicted[index])} for index in _above(errors, RATING_MISTAKE)}

    def saved(self, calibration: Calibration, scores: Tensor) -> dict[str, Any]:
        return super().saved(calibration, scores) | {
            "feedback": "ratings",
            "rating_range": [self.low, self.high],
        }


def reward_loss(settings: LossSettings, train: Sequence[Any]) -> RewardLoss:
    """The one that suits the training rows."""
    kind = feedback_kind(train[0])
    return (
        RatingLoss(settings, train)
        if kind == "ratings"
        else {"pairs": PairLoss, "thumbs": ThumbLoss}[kind](settings)
    )


def platt_scaling(scores: Tensor, targets: Tensor) -> Calibration:
    """The logistic regression of `targets` [rows], from 0 to 1, on `scores` [rows] (Platt 1999).

    Its targets stop short of 0 and 1, the more so on the side that has few rows.
    """
    mean, ups, downs = scores.double().mean(), targets.sum(), (1 - targets).sum()
    centred, smoothed = scores.double() - mean, targets * (ups + 1) / (ups + 2) + (1 - targets) / (downs + 2)

    def loss_and_gradient(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits = line[0] * centred + line[1]
        errors = logits.sigmoid() - smoothed
        gradient = np.array([float((errors * centred).mean()), float(errors.mean())])
        return float(preference_loss(logits, smoothed).mean()), gradient

    slopes = 1 / TEMPERATURE_RANGE[1], 1 / TEMPERATURE_RANGE[0]
    fit = minimize(loss_and_gradient, [1.0, 0.0], jac=True, bounds=[slopes, (None, None)])
    slope, intercept = map(float, fit.x)
    return Calibration(1 / slope, float(mean) - intercept / slope, float(fit.fun))


def _differences(scores: Tensor) -> Tensor:
    """[pairs, 2] → [pairs]"""
    return scores[:, 0] - scores[:, 1]


def _ratings(rows: Sequence[CompletionRow]) -> Tensor:
    """[rows]"""
    return torch.tensor([float(row.rating or 0) for row in rows], dtype=torch.float64)


def _above(errors: Tensor, limit: float) -> list[int]:
    """The indices at which `errors` [rows] pass `limit`, the largest first."""
    return errors.sort(descending=True).indices[: int((errors > limit).sum())].tolist()
