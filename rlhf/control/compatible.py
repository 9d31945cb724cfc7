"""The deterministic actor-critic with a compatible critic (COPDAC-Q in Silver et al. 2014).

Q(s, a) = (a − μ(s))ᵀ ∇θμ(s)ᵀ w + V(s), so ∇aQ = ∇θμᵀ w, and w is the natural gradient.
"""

import torch
from torch import Tensor, nn

from rlhf.control.policy import ControlPolicy
from rlhf.control.replay import Transitions
from rlhf.core.weights import Weights
from rlhf.recipe.control import CompatibleSettings, ControlOptimizerSettings


class CompatibleLearner:
    def __init__(
        self,
        policy: ControlPolicy,
        value: nn.Module,
        settings: CompatibleSettings,
        optimizer: ControlOptimizerSettings,
    ) -> None:
        """`value` maps [batch, observation] to [batch, 1]."""
        self.policy, self.value, self.settings, self.optimizer = policy, value, settings, optimizer
        self.theta: list[Tensor] = [*policy.parameters()]
        self.w = [nn.Parameter(torch.zeros_like(part)) for part in self.theta]
        self.critic_weights = Weights([([*self.w, *value.parameters()], optimizer.critic_peak_lr)], optimizer)

    def update(
        self, batch: Transitions, rate: float, progress: float, random: torch.Generator
    ) -> dict[str, float]:
        mu = self.policy.head.action(self.policy(batch.observations))
        slope = self._slope(mu)
        with torch.no_grad():
            target = (
                batch.rewards
                + self.settings.gamma * batch.goes_on * self.value(batch.next_observations)[:, 0]
            )
        q = ((batch.actions - mu.detach()) * slope).sum(dim=1) + self.value(batch.observations)[:, 0]
        loss = (target - q).square().mean()
        # Both come from this w and this θ, before either moves.
        step = self.policy_gradient(mu, slope) if self.settings.actor_step == "plain" else self._natural()
        loss.backward(inputs=[*self.w, *self.value.parameters()])
        self.critic_weights.rate = rate
        if self.critic_weights.step() is None:
            return {}
        with torch.no_grad():
            torch._foreach_add_(self.theta, step, alpha=rate * self.optimizer.lr)
        return {"value_loss": loss.item()}

    def policy_gradient(self, mu: Tensor, slope: Tensor) -> list[Tensor]:
        """The batch's mean of ∇θμ ∇θμᵀ w, shaped like θ. `mu` and `slope` are [batch, action]."""
        return list(torch.autograd.grad(mu, self.theta, slope.detach() / len(mu), retain_graph=True))

    def _natural(self) -> list[Tensor]:
        return [part.detach().clone() for part in self.w]

    def _slope(self, mu: Tensor) -> Tensor:
        """[batch, action] ∇θμᵀ w, with a gradient to w. No Jacobian is built: this is d(wᵀ ∇θμ u)/du."""
        probe = torch.zeros_like(mu, requires_grad=True)
        pulled = torch.autograd.grad(mu, self.theta, probe, create_graph=True)
        return torch.autograd.grad(pulled, probe, self.w, create_graph=True)[0]
