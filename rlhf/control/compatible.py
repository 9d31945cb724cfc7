"""The deterministic actor-critic with a compatible critic (COPDAC-Q in Silver et al. 2014).

Q(s, a) = (a − μ(s))ᵀ ∇θμ(s)ᵀ w + V(s), so ∇aQ = ∇θμᵀ w, and w is the natural gradient.
"""

import torch
from torch import Tensor, nn

from rlhf.control.off_policy import Transitions
from rlhf.control.policy import ControlPolicy
from rlhf.core.optimizer import Optimizer, clip, norm
from rlhf.core.state import State, load_state
from rlhf.recipe.control import CompatibleSettings, ControlOptimizerSettings


class Jacobian:
    """Products with ∇θμ over a batch, without building it."""

    def __init__(self, mu: Tensor, theta: list[Tensor]) -> None:
        """`mu` is [batch, action]."""
        self._mu, self._theta = mu, theta
        self._probe = torch.zeros_like(mu, requires_grad=True)
        self._vjp_of_probe = torch.autograd.grad(mu, theta, self._probe, create_graph=True)

    def vjp(self, by_action: Tensor) -> list[Tensor]:
        """The batch's mean of ∇θμ·u, shaped like θ, for u [batch, action]."""
        return list(torch.autograd.grad(self._mu, self._theta, by_action / len(by_action), retain_graph=True))

    def jvp(self, direction: list[Tensor]) -> Tensor:
        """[batch, action] ∇θμᵀ·v, for v shaped like θ. It is the derivative of vᵀ·∇θμ·u by u."""
        return torch.autograd.grad(self._vjp_of_probe, self._probe, direction, retain_graph=True)[0]


class CompatibleLearner:
    """One update of V, of the critic's weights w, and of the policy's weights θ."""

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
        self.w = [torch.zeros_like(part) for part in self.theta]
        self.critic_optimizer = Optimizer(
            [(dict(value.named_parameters()), optimizer.critic_peak_lr)], optimizer
        )

    def update(
        self, batch: Transitions, rate: float, progress: float, random: torch.Generator
    ) -> dict[str, float]:
        mu = self.policy.head.action(self.policy(batch.observations))
        jacobian, offsets = Jacobian(mu, self.theta), batch.actions - mu.detach()
        slope = jacobian.jvp(self.w)
        after = self.value(batch.next_observations)[:, 0].detach()
        q = (offsets * slope).sum(dim=1) + self.value(batch.observations)[:, 0]
        td_errors = batch.rewards + self.settings.gamma * batch.not_done * after - q
        loss = td_errors.square().mean()
        loss.backward()
        self.critic_optimizer.rate = rate
        if self.critic_optimizer.step() is None:
            return {}

        step = jacobian.vjp(slope) if self.settings.actor_step == "plain" else [w.clone() for w in self.w]
        self._update_w(jacobian, offsets, td_errors.detach())
        clip(step, grad_norm := norm(step), self.optimizer.max_grad_norm)
        with torch.no_grad():
            torch._foreach_add_(self.theta, step, alpha=rate * self.optimizer.lr)
        return {"value_loss": loss.item(), "grad_norm": grad_norm}

    def state_dict(self) -> State:
        return {"w": self.w, "critic_optimizer": self.critic_optimizer.state_dict()}

    def load_state_dict(self, state: State) -> None:
        torch._foreach_copy_(self.w, state["w"])
        load_state(self.critic_optimizer, state["critic_optimizer"])

    def _update_w(self, jacobian: Jacobian, offsets: Tensor, td_errors: Tensor) -> None:
        """w += α·δ·∇θμ (a − μ), where α is `w_rate` times the size that would best fit this batch.

        A fixed α would depend on the scales of the noise and the observations, and Adam would let w lag.
        """
        direction = jacobian.vjp(td_errors[:, None] * offsets)
        change_in_q = (offsets * jacobian.jvp(direction)).sum(dim=1).double()
        if (power := float(change_in_q.square().mean())) > 0:
            best = float((td_errors * change_in_q).mean()) / power
            torch._foreach_add_(self.w, direction, alpha=self.settings.w_rate * best)
