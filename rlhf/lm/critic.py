"""Value functions for tokens."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.lm.language_model import Episodes, LanguageModel
from rlhf.lm.trunk import Trunk


class Critic(nn.Module):
    """A linear head on the policy's hidden states or, given a trunk, on states of its own."""

    def __init__(self, weight: Tensor, bias: float = 0.0, trunk: Trunk | None = None) -> None:
        """`weight` is [1, width]."""
        super().__init__()
        self.trunk = trunk
        self.weight = nn.Parameter(weight.detach().float().clone())
        self.bias = nn.Parameter(torch.full((1,), bias, device=weight.device))

    @classmethod
    def from_policy(cls, model: LanguageModel, separate: bool) -> "Critic":
        """Starts at 0 everywhere, so that a new head adds no noise to the first advantages."""
        weight = torch.zeros_like(model.model.get_output_embeddings().weight[:1])
        return cls(weight, trunk=copy.deepcopy(model.trunk) if separate else None)

    def forward(self, episodes: Episodes, policy_states: Tensor | None) -> Tensor:
        """[actions] in fp32. A shared critic needs `policy_states` [actions, width]."""
        states = policy_states if self.trunk is None else self.trunk(*episodes.contexts())
        assert states is not None
        return F.linear(states.float(), self.weight.float(), self.bias.float())[:, 0]
