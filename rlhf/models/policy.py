"""A language model and its critic, as the policy that the learner trains."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.core.policy import Needs, Outputs
from rlhf.core.rollout import Rollout
from rlhf.core.token_budget import TokenBudget
from rlhf.models.backbone import Backbone
from rlhf.models.head import Head, OldPolicy, token_statistics
from rlhf.models.language_model import LanguageModel, TokenBatch, scatter_actions


class Critic(nn.Module):
    """A linear head on the policy's hidden states or, given a backbone, on states of its own."""

    def __init__(self, weight: Tensor, bias: float = 0.0, backbone: Backbone | None = None) -> None:
        """`weight` is [1, width]."""
        super().__init__()
        self.backbone = backbone
        self.weight = nn.Parameter(weight.detach().float().clone())
        self.bias = nn.Parameter(torch.full((1,), bias, device=weight.device))

    def forward(self, tokens: TokenBatch, policy_states: Tensor | None) -> Tensor:
        """[actions] A shared critic reads `policy_states` [actions, width]."""
        states = policy_states if self.backbone is None else tokens.states(self.backbone)
        assert states is not None
        return self.read(states)

    def read(self, states: Tensor) -> Tensor:
        """[..., width] → [...] in fp32."""
        return F.linear(states.float(), self.weight.float(), self.bias.float())[..., 0]


class TokenPolicy:
    """Each token is an action. A rollout's `data` is a `TokenBatch`, and its `distribution` hidden states."""

    memoryless = False

    def __init__(self, model: LanguageModel, critic: Critic | None, budget: TokenBudget) -> None:
        self.model, self.critic, self.budget = model, critic, budget
        self._run = model.backbone.passes.run
        self._old_head: Head | None = None
        # Sharded, both models sit under one root, and so they share a pass.
        is_separate = critic is not None and critic.backbone is not None and not model.backbone.passes.sharded
        self.separate_critic: Callable[[Rollout], Tensor] | None = self._value if is_separate else None

    def split(self, rollout: Rollout, needs: Needs) -> Iterable[Tensor]:
        def idle(tokens: TokenBatch) -> None:
            outputs = self._run(lambda: self._by_action(tokens, Needs(value=needs.value), None))
            if torch.is_grad_enabled():
                (0 * torch.cat(list(outputs.values())).sum()).backward()

        return rollout.data.split(self.budget.tokens, self.model.backbone, idle)

    @torch.no_grad()
    def mark_old(self) -> None:
        self._old_head = self._run(lambda: self.model.head.snapshot()).centred()

    def __call__(self, batch: Rollout, needs: Needs) -> Outputs:
        mask, old = batch.action_mask, None
        if needs.kl_to_old:
            assert self._old_head is not None and batch.distribution is not None
            old = OldPolicy(self._old_head, batch.distribution[mask], needs.kl_to_old)
        outputs = self._run(lambda: self._by_action(batch.data, needs, old))
        return Outputs(**{name: scatter_actions(tensor, mask) for name, tensor in outputs.items()})

    def _value(self, batch: Rollout) -> Tensor:
        assert self.critic is not None
        return scatter_actions(self.critic(batch.data, policy_states=None), batch.action_mask)

    def _by_action(self, tokens: TokenBatch, needs: Needs, old: OldPolicy | None) -> dict[str, Tensor]:
        """The fields of `Outputs` that were asked for, each [actions, …]."""
        states, features = self.model(tokens)
        statistics = token_statistics(
            self.model.head, features, tokens.actions(features.device), needs.entropy, old
        )
        outputs = {
            "log_prob": statistics.log_prob,
            "value": self.critic(tokens, states) if needs.value and self.critic else None,
            "entropy": statistics.entropy if needs.entropy else None,
            "kl_to_old": statistics.kl if old else None,
            "distribution": features.detach() if needs.distribution else None,
        }
        return {name: tensor for name, tensor in outputs.items() if tensor is not None}
