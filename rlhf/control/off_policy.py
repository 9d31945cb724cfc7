"""DDPG, TD3 and SAC, with their replay buffer and exploration noise.

DDPG is TD3 with its three changes off, and SAC has a stochastic policy.
"""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.control.environments import Experience
from rlhf.control.networks import Critics
from rlhf.control.policy import ControlPolicy
from rlhf.core.optimizer import Optimizer
from rlhf.core.state import State, Stateful, load_state
from rlhf.recipe.control import (
    ControlOptimizerSettings,
    ExplorationSettings,
    OffPolicySettings,
    TemperatureSettings,
)


class Transitions(NamedTuple):
    """A batch from the replay buffer."""

    observations: Tensor
    """[batch, observation]"""
    actions: Tensor
    """[batch, action] Unscaled."""
    rewards: Tensor
    """[batch]"""
    next_observations: Tensor
    """[batch, observation]"""
    not_done: Tensor
    """[batch] 0 after a terminal state, and otherwise 1, at a time limit too."""


class ReplayBuffer:
    """The newest transitions, sampled uniformly."""

    def __init__(self, capacity: int, observation_size: int, action_size: int) -> None:
        self._widths = [observation_size, action_size, 1, observation_size, 1]
        self._rows = torch.empty(capacity, sum(self._widths))
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self._rows))

    def add(self, experience: Experience) -> None:
        """Its samples must be the actions themselves. The oldest transitions make room."""
        before, actions, rewards, after, terminated, _, acted = experience
        rows = np.concatenate([before, actions, rewards[..., None], after, ~terminated[..., None]], axis=-1)
        rows = rows.swapaxes(0, 1)[acted.T][-len(self._rows) :]
        self._rows.numpy()[(self.added + np.arange(len(rows))) % len(self._rows)] = rows
        self.added += len(rows)

    def sample(self, size: int, random: torch.Generator) -> Transitions:
        rows = self._rows.index_select(0, torch.randint(len(self), (size,), generator=random))
        before, actions, rewards, after, not_done = rows.split(self._widths, dim=1)
        return Transitions(before, actions, rewards[:, 0], after, not_done[:, 0])

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._rows[: len(self)].clone(), "added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rows, self.added = state["rows"], state["added"]
        if len(rows) != len(self):  # The capacity has changed.
            rows = rows.roll(-self.added, dims=0)[-len(self._rows) :]
            self.added = len(rows)
        self._rows[: len(rows)] = rows


class ActionNoise:
    """x′ = k·x + σ·√(1 − k²)·ε: an Ornstein-Uhlenbeck process, sampled exactly. At k = 0 it is Gaussian."""

    def __init__(self, settings: ExplorationSettings, envs: int, size: int) -> None:
        self._std = settings.std
        self._decay = 0.0 if settings.noise == "gaussian" else math.exp(-1 / settings.correlation_steps)
        self._noise, self._running = np.zeros((envs, size)), np.zeros(envs, bool)

    def __call__(self, acting: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """[envs, size] A copy that is not `acting` [envs] is between episodes, and its noise starts anew."""
        decay = self._decay * self._running[:, None]
        fresh = self._std * random.standard_normal(self._noise.shape)
        self._noise, self._running = decay * self._noise + np.sqrt(1 - decay**2) * fresh, acting
        return self._noise

    def state_dict(self) -> State:
        return {"noise": torch.tensor(self._noise), "running": torch.tensor(self._running)}

    def load_state_dict(self, state: State) -> None:
        self._noise, self._running = state["noise"].numpy(), state["running"].numpy()


class Temperature:
    """SAC's entropy coefficient α: learned, fixed or annealed."""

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
    """One update of the critics and, when it is due, of the policy and the target networks."""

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
        self._sources: list[Tensor] = [*critics.parameters()]
        self._targets: list[Tensor] = [*self.target_critics.parameters()]
        trainable = dict(policy.named_parameters())
        self.temperature = None
        if settings.stochastic:
            self.temperature = Temperature(settings.temperature, policy.config.actions.size)
            trainable["temperature"] = self.temperature.log
            self.target_policy = policy
        else:
            self.target_policy = copy.deepcopy(policy).requires_grad_(False)
            self._sources += policy.parameters()
            self._targets += self.target_policy.parameters()
        self.policy_optimizer = Optimizer([(trainable, optimizer.lr)], optimizer)
        self.critic_optimizer = Optimizer(
            [(dict(critics.named_parameters()), optimizer.critic_peak_lr)], optimizer
        )

    def update(
        self, batch: Transitions, rate: float, progress: float, random: torch.Generator
    ) -> dict[str, float]:
        """`rate` is the share of the peak learning rates, and `progress` the share of the run done."""
        self.policy_optimizer.rate = self.critic_optimizer.rate = rate
        alpha = self.temperature.value(progress) if self.temperature else 0.0
        q = self.critics(batch.observations, batch.actions)
        loss = (q - self.targets(batch, alpha, random).expand_as(q)).square().mean()
        loss.backward()
        self.critic_optimizer.step()
        metrics = {"value_loss": loss.item()}

        self.updates += 1
        if self.updates % self.settings.policy_delay == 0:
            metrics |= self._update_policy(batch.observations, alpha, random)
            with torch.no_grad():
                torch._foreach_lerp_(self._targets, self._sources, self.settings.tau)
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
        return batch.rewards + self.settings.gamma * batch.not_done * value

    def state_dict(self) -> State:
        return {"updates": self.updates} | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: State) -> None:
        self.updates = state["updates"]
        for name, part in self._parts().items():
            load_state(part, state[name])

    def _parts(self) -> dict[str, Stateful]:
        return {
            "policy_optimizer": self.policy_optimizer,
            "critic_optimizer": self.critic_optimizer,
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
        loss.backward(inputs=list(self.policy_optimizer.trainable.values()))
        self.policy_optimizer.step()
        return metrics

    def _act(self, policy: ControlPolicy, inputs: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
        """Actions [batch, size], and their log-probabilities [batch], which are 0 if it is deterministic."""
        outputs = policy(inputs)
        samples = policy.head.sample(outputs, random)
        log_prob = policy.head.log_prob(outputs, samples) if self.temperature else torch.zeros(len(samples))
        return policy.head.action(samples), log_prob
