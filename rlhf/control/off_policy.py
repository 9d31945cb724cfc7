"""DDPG, TD3 and SAC. DDPG is TD3 with its three changes off, and SAC has a stochastic policy."""

import copy
import math

import torch
from torch import Tensor, nn

from rlhf.control.networks import Critics
from rlhf.control.policy import ControlPolicy
from rlhf.control.replay import Transitions
from rlhf.core.state import State, Stateful, load_state
from rlhf.core.weights import Weights
from rlhf.recipe.control import ControlOptimizerSettings, OffPolicySettings, TemperatureSettings


class Temperature:
    """SAC's α."""

    def __init__(self, settings: TemperatureSettings, action_size: int) -> None:
        self.settings = settings
        self.target = -action_size if settings.target_entropy is None else settings.target_entropy
        self.log = nn.Parameter(torch.tensor(math.log(settings.initial)), settings.mode == "learned")

    def value(self, progress: float) -> float:
        """`progress` runs from 0 to 1 over the run."""
        if self.settings.mode == "annealed":
            return self.settings.initial + (self.settings.final - self.settings.initial) * progress
        return math.exp(self.log.item())

    def loss(self, entropy: Tensor) -> Tensor:
        """A scalar, whose gradient lowers a learned α while `entropy` is above the target."""
        return self.log * (entropy.detach() - self.target)


class OffPolicyLearner:
    def __init__(
        self,
        policy: ControlPolicy,
        critics: Critics,
        settings: OffPolicySettings,
        optimizer: ControlOptimizerSettings,
    ) -> None:
        self.policy, self.critics, self.settings = policy, critics, settings
        self.updates = 0
        self.target_critics = copy.deepcopy(critics).requires_grad_(False)
        self._followed: list[Tensor] = [*critics.parameters()]
        self._targets: list[Tensor] = [*self.target_critics.parameters()]
        trained = dict(policy.named_parameters())
        self.temperature = None
        if settings.stochastic:
            self.temperature = Temperature(settings.temperature, policy.config.actions.size)
            trained["temperature"] = self.temperature.log
            self.target_policy = policy
        else:
            self.target_policy = copy.deepcopy(policy).requires_grad_(False)
            self._followed += policy.parameters()
            self._targets += self.target_policy.parameters()
        self.policy_weights = Weights([(trained, optimizer.lr)], optimizer)
        self.critic_weights = Weights(
            [(dict(critics.named_parameters()), optimizer.critic_peak_lr)], optimizer
        )

    def update(
        self, batch: Transitions, rate: float, progress: float, random: torch.Generator
    ) -> dict[str, float]:
        """`rate` is the share of the peak learning rates, and `progress` the share of the run done."""
        self.policy_weights.rate = self.critic_weights.rate = rate
        alpha = self.temperature.value(progress) if self.temperature else 0.0
        q = self.critics(batch.observations, batch.actions)
        loss = (q - self.targets(batch, alpha, random).expand_as(q)).square().mean()
        loss.backward()
        self.critic_weights.step()
        metrics = {"value_loss": loss.item()}

        self.updates += 1
        if self.updates % self.settings.policy_delay == 0:
            metrics |= self._update_policy(batch.observations, alpha, random)
            with torch.no_grad():
                torch._foreach_lerp_(self._targets, self._followed, self.settings.tau)
        return metrics

    @torch.no_grad()
    def targets(self, batch: Transitions, alpha: float, random: torch.Generator) -> Tensor:
        """[batch] r + γ·(min Q′(s′, a′) − α·log π(a′ | s′))"""
        actions, log_prob = self._act(self.target_policy, batch.next_observations, random)
        if self.settings.target_noise > 0:
            limit = self.settings.target_noise_clip
            noise = self.settings.target_noise * torch.randn(actions.shape, generator=random)
            actions = (actions + noise.clamp(-limit, limit)).clamp(-1, 1)
        value = self.target_critics(batch.next_observations, actions).amin(dim=0) - alpha * log_prob
        return batch.rewards + self.settings.gamma * batch.goes_on * value

    def state_dict(self) -> State:
        return {"updates": self.updates} | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: State) -> None:
        self.updates = state["updates"]
        for name, part in self._parts().items():
            load_state(part, state[name])

    def _parts(self) -> dict[str, Stateful]:
        return {
            "policy_optimizer": self.policy_weights,
            "critic_optimizer": self.critic_weights,
            "target_policy": self.target_policy,
            "target_critics": self.target_critics,
        }

    def _update_policy(self, observations: Tensor, alpha: float, random: torch.Generator) -> dict[str, float]:
        """Maximise Q(s, a) − α·log π(a | s). TD3 follows its first critic, and SAC the lower."""
        actions, log_prob = self._act(self.policy, observations, random)
        q = self.critics(observations, actions)
        loss = (alpha * log_prob - (q.amin(dim=0) if self.temperature else q[0])).mean()
        metrics = {"policy_loss": loss.item()}
        if self.temperature:
            entropy = -log_prob.mean()
            metrics |= {"entropy": entropy.item(), "temperature": alpha}
            loss = loss + self.temperature.loss(entropy)
        loss.backward(inputs=list(self.policy_weights.learning.values()))
        self.policy_weights.step()
        return metrics

    def _act(self, policy: ControlPolicy, inputs: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
        """Actions [batch, size], and their log-probabilities [batch], which are 0 if it is deterministic."""
        outputs = policy(inputs)
        draws = policy.head.draw(outputs, random)
        log_prob = policy.head.log_prob(outputs, draws) if self.temperature else torch.zeros(len(draws))
        return policy.head.action(draws), log_prob
