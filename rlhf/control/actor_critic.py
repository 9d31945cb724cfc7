"""A control policy and its critic, behind the core's `Policy` protocol."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rlhf.control.environments import Experience
from rlhf.control.networks import MLP
from rlhf.control.policy import ControlPolicy
from rlhf.core.policy import Needs, Outputs
from rlhf.core.rollout import Rollout
from rlhf.recipe.control import NetworkSettings


class ActorCritic(nn.Module):
    """A rollout's `data` is [batch, time, …]: the normalised observation, and then the draw."""

    memoryless = True
    separate_critic: Callable[[Rollout], Tensor] | None = None

    def __init__(self, policy: ControlPolicy, settings: NetworkSettings, critic: str | None) -> None:
        """`critic` is "shared", "separate" or None."""
        super().__init__()
        self.policy, self.shares_backbone = policy, critic == "shared"
        self._size = policy.config.observation_size
        sizes = (
            [self._size, *settings.hidden][-1:]
            if self.shares_backbone
            else [self._size, *settings.critic_widths]
        )
        self.critic = MLP([*sizes, 1], policy.config.activation) if critic else None

    def split(self, rollout: Rollout, needs: Needs) -> list[Tensor]:
        return [torch.arange(len(rollout))] if len(rollout) else []

    def mark_old(self) -> None:
        """`Rollout.distribution` is all that the old policy needs."""

    def forward(self, batch: Rollout, needs: Needs) -> Outputs:
        inputs, draws = batch.data[..., : self._size], batch.data[..., self._size :]
        features = self.policy.network.features(inputs)
        head, new = self.policy.head, self.policy.outputs(features)
        outputs = Outputs(head.log_prob(new, draws[..., 0] if self.policy.log_std is None else draws))
        if needs.value:
            outputs.value = self._value(inputs, features)
        if needs.entropy:
            outputs.entropy = head.entropy(new)
        if needs.kl_to_old:
            old = batch.distribution
            assert old is not None
            outputs.kl_to_old = head.kl(new, old) if needs.kl_to_old == "new-old" else head.kl(old, new)
        if needs.distribution:
            outputs.distribution = new.detach()
        return outputs

    @torch.no_grad()
    def rollout(self, experience: Experience) -> Rollout:
        """A row for each environment. A time limit and the rollout's edge both bootstrap."""
        observations, draws, rewards, after, terminated, ended, acted = map(torch.tensor, experience)
        inputs = self.policy.normaliser(observations)
        distribution = self.policy(inputs)
        log_prob = self.policy.head.log_prob(distribution, draws)
        ends = ended.clone()
        ends[:, -1] = acted[:, -1]
        values, bootstrap = None, torch.zeros_like(log_prob)
        if self.critic is not None:
            values, goes_on = self._value(inputs), ends & ~terminated
            bootstrap[goes_on] = self._value(self.policy.normaliser(after[goes_on]))
        rows = torch.arange(len(acted))
        return Rollout(
            data=torch.cat([inputs, draws.reshape(*acted.shape, -1)], dim=-1),
            indices=rows,
            prompt_ids=rows,
            weights=torch.ones(len(rows)),
            lengths=torch.full_like(rows, acted.shape[1]),
            action_mask=acted,
            rewards=rewards.float(),
            ends=ends,
            bootstrap=bootstrap,
            values=values,
            sampler_log_prob=log_prob,
            log_prob=log_prob,
            distribution=distribution,
        )

    def _value(self, inputs: Tensor, features: Tensor | None = None) -> Tensor:
        """[..., size] → [...]"""
        assert self.critic is not None
        if self.shares_backbone:
            inputs = self.policy.network.features(inputs) if features is None else features
        return self.critic(inputs)[..., 0]
