"""The Bradley-Terry model, in which chosen wins with probability σ(difference), and how well it fits.

A difference is the chosen completion's score minus the rejected one's.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CALIBRATION_BINS = 10
TEMPERATURE_RANGE = (0.25, 10.0)


class Bin(NamedTuple):
    """One point of a reliability plot: the mean predicted probability, and how often it came true."""

    confidence: float
    accuracy: float
    pairs: int


def preference_loss(differences: Tensor, targets: Tensor | float = 1.0) -> Tensor:
    """[..., pairs] The cross-entropy, where chosen should win with probability `targets`."""
    return -(targets * F.logsigmoid(differences) + (1 - targets) * F.logsigmoid(-differences))


def wins(differences: Tensor) -> Tensor:
    """[pairs] → [pairs]: 1 where chosen is ahead, and ½ for a tie."""
    return (differences.sign() + 1) / 2


def fit_temperature(differences: Tensor) -> tuple[float, float]:
    """The T at which σ(difference/T) fits `differences` [pairs] best, and its loss (Guo et al. 2017).

    As in Platt 1999, the target is a little below 1, since n pairs without a mistake do not prove certainty.
    """
    (low, high), count = TEMPERATURE_RANGE, len(differences)
    temperatures = low * (high / low) ** torch.linspace(0, 1, 400)
    losses = preference_loss(differences / temperatures[:, None], (count + 1) / (count + 2)).mean(dim=1)
    return float(temperatures[losses.argmin()]), float(losses.min())


def binned(predicted: Tensor, outcomes: Tensor, lowest: float = 0.0) -> list[Bin]:
    """The mean of `outcomes` [rows] at each level of `predicted` [rows], which runs from `lowest` to 1."""
    indices = ((predicted - lowest) / (1 - lowest) * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    masks = [indices == index for index in indices.unique()]
    return [
        Bin(float(predicted[mask].mean()), float(outcomes[mask].mean()), int(mask.sum())) for mask in masks
    ]


def mean_gap(bins: list[Bin]) -> float:
    """The expected calibration error."""
    return sum(abs(bin_.confidence - bin_.accuracy) * bin_.pairs for bin_ in bins) / sum(
        bin_.pairs for bin_ in bins
    )


def reliability(differences: Tensor) -> list[Bin]:
    """How often the favourite wins, at each level of confidence in it that `differences` [pairs] has."""
    return binned(differences.abs().sigmoid(), wins(differences), lowest=0.5)


def calibration_error(differences: Tensor) -> float:
    """The mean gap between confidence in the favourite and how often it wins."""
    return mean_gap(reliability(differences))
