"""The Bradley-Terry model, in which chosen wins with probability σ(lead), and how well it fits.

A lead is the chosen completion's score less the rejected one's.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CALIBRATION_BINS = 10
TEMPERATURE_RANGE = (0.25, 10.0)


class Bin(NamedTuple):
    confidence: float
    accuracy: float
    pairs: int


def preference_loss(leads: Tensor, targets: Tensor | float = 1.0) -> Tensor:
    """[..., pairs] The cross-entropy, where chosen should win with probability `targets`."""
    return -(targets * F.logsigmoid(leads) + (1 - targets) * F.logsigmoid(-leads))


def wins(leads: Tensor) -> Tensor:
    """[pairs] → [pairs]: 1 where chosen is ahead, and ½ for a tie."""
    return (leads.sign() + 1) / 2


def fit_temperature(leads: Tensor) -> tuple[float, float]:
    """The T at which σ(lead/T) fits `leads` [pairs] best, and its loss (Guo et al. 2017).

    As in Platt 1999, the target is a little below 1, since n pairs without a mistake do not prove certainty.
    """
    low, high = TEMPERATURE_RANGE
    temperatures = low * (high / low) ** torch.linspace(0, 1, 400)
    losses = preference_loss(leads / temperatures[:, None], (len(leads) + 1) / (len(leads) + 2)).mean(dim=1)
    return float(temperatures[losses.argmin()]), float(losses.min())


def reliability(leads: Tensor) -> list[Bin]:
    """How often the favourite wins, at each level of confidence in it that `leads` [pairs] has."""
    confidence = leads.abs().sigmoid()
    indices = ((confidence - 0.5) * 2 * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    members = [indices == index for index in indices.unique()]
    return [
        Bin(float(confidence[own].mean()), float(wins(leads[own]).mean()), int(own.sum())) for own in members
    ]


def calibration_error(leads: Tensor) -> float:
    """The mean gap between confidence in the favourite and how often it wins."""
    return sum(abs(bin_.confidence - bin_.accuracy) * bin_.pairs for bin_ in reliability(leads)) / len(leads)
