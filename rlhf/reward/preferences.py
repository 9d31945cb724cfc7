"""The Bradley-Terry model, in which chosen wins with probability σ(margin), and how well it fits.

A margin is the chosen reply's score less the rejected one's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CALIBRATION_BINS = 10


def preference_loss(margins: Tensor) -> Tensor:
    """[pairs] → [pairs]"""
    return -F.logsigmoid(margins)


def wins(margins: Tensor) -> Tensor:
    """[pairs] → [pairs]: 1 where chosen is ahead, and ½ for a tie."""
    return (margins.sign() + 1) / 2


def calibration_error(margins: Tensor) -> float:
    """The mean gap between confidence in the favourite and how often it wins, over bins of confidence."""
    confidence = margins.abs().sigmoid()
    bins = ((confidence - 0.5) * 2 * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    gaps = torch.zeros(CALIBRATION_BINS).index_add_(0, bins, confidence - wins(margins))
    return float(gaps.abs().sum() / len(margins))
