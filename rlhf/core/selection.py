"""Keeping the weights that did best in an evaluation."""

import math

from torch import Tensor

from rlhf.core.state import State
from rlhf.core.weights import Weights


class BestWeights:
    def __init__(self, weights: Weights) -> None:
        self.weights, self.loss, self.step = weights, math.inf, 0
        self.waits = False
        """Whether the best weights are in a copy. After the last offer, the model holds them."""
        self._copy: dict[str, Tensor] = {}

    @property
    def has_offers(self) -> bool:
        return self.loss < math.inf

    def offer(self, loss: float, step: int, is_last: bool) -> None:
        if loss <= self.loss:
            self.loss, self.step, self.waits = loss, step, not is_last
            self._copy = self.weights.snapshot() if self.waits else {}
        elif is_last:
            self.put_back()

    def put_back(self) -> None:
        if self.waits:
            self.weights.restore(self._copy)
            self._copy, self.waits = {}, False

    def go_on(self) -> None:
        """After what was the last offer, as when a finished run is made longer."""
        if self.has_offers and not self.waits:
            self._copy, self.waits = self.weights.snapshot(), True

    def state_dict(self) -> State:
        return {"loss": self.loss, "step": self.step, "has_copy": self.waits}

    def load_state_dict(self, state: State) -> None:
        self.loss, self.step, self.waits = state["loss"], state["step"], state["has_copy"]

    def tensors(self) -> dict[str, Tensor]:
        """Views of the copy, to save or to load into."""
        if self.waits and not self._copy:
            self._copy = self.weights.snapshot()
        learning = self.weights.learning
        return {
            f"best/{name}": self.weights.as_whole(own, learning[name]) for name, own in self._copy.items()
        }
