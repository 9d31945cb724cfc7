"""Value functions for tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.lm.language_model import Episodes
from rlhf.lm.trunk import Trunk


class Critic(nn.Module):
    """A linear head on the policy's hidden states or, given a trunk, on states of its own."""

    def __init__(self, weight: Tensor, bias: float = 0.0, trunk: Trunk | None = None) -> None:
        """`weight` is [1, width]."""
        super().__init__()
        self.trunk = trunk
        self.weight = nn.Parameter(weight.detach().float().clone())
        self.bias = nn.Parameter(torch.full((1,), bias, device=weight.device))

    def forward(self, episodes: Episodes, policy_states: Tensor | None) -> Tensor:
        """[actions] A shared critic reads `policy_states` [actions, width]."""
        states = policy_states if self.trunk is None else self.trunk(*episodes.contexts())
        assert states is not None
        return self.read(states)

    def read(self, states: Tensor) -> Tensor:
        """[..., width] → [...] in fp32."""
        return F.linear(states.float(), self.weight.float(), self.bias.float())[..., 0]
