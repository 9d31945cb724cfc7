"""Keeping the weights that did best on the validation pairs."""

import math

from torch import Tensor

from rlhf.core.weights import Weights


class BestWeights:
    def __init__(self, weights: Weights) -> None:
        self.weights, self.loss, self.step = weights, math.inf, 0
        self._copy: list[Tensor] = []

    def offer(self, loss: float, step: int, is_last: bool) -> None:
        """After the last offer, the model holds the best weights."""
        is_best = loss <= self.loss
        if is_best:
            self.loss, self.step = loss, step
            self._copy = [] if is_last else self.weights.snapshot()
        if is_last and not is_best and self._copy:
            self.weights.restore(self._copy)
            self._copy = []
