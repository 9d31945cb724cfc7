"""Small fully connected networks."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from rlhf.recipe.control import Activation

_ACTIVATIONS = {"relu": torch.relu_, "tanh": torch.tanh_}


class MLP(nn.Module):
    def __init__(self, sizes: list[int], activation: Activation, output_gain: float = 1.0) -> None:
        """`sizes` runs from the input to the output. The weights start orthogonal."""
        super().__init__()
        self._activation = _ACTIVATIONS[activation]
        layers = [nn.Linear(*pair) for pair in pairwise(sizes)]
        for layer in layers:
            nn.init.orthogonal_(layer.weight, output_gain if layer is layers[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)
        self.hidden, self.last = nn.ModuleList(layers[:-1]), layers[-1]

    def features(self, inputs: Tensor) -> Tensor:
        """[..., inputs] → [..., last hidden width]"""
        for layer in self.hidden:
            inputs = self._activation(layer(inputs))
        return inputs

    def forward(self, inputs: Tensor) -> Tensor:
        return self.last(self.features(inputs))


class Critics(nn.Module):
    """One or two Q functions. Each layer of both is one batched product."""

    def __init__(self, count: int, sizes: list[int], activation: Activation) -> None:
        super().__init__()
        self.count, self._activation = count, _ACTIVATIONS[activation]
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in pairwise([*sizes, 1]):
            bound = inputs**-0.5
            self.weights.append(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
            self.biases.append(torch.empty(count, 1, outputs).uniform_(-bound, bound))
        self._layers = list(zip(self.weights, self.biases, strict=True))

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """[batch, observation] and [batch, action] → [count, batch]"""
        states = torch.cat([observations, actions], dim=1).expand(self.count, -1, -1)
        for place, (weight, bias) in enumerate(self._layers):
            states = torch.baddbmm(bias, self._activation(states) if place else states, weight)
        return states[..., 0]
