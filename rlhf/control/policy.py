"""The policy that a control run saves, and the actor-critic that on-policy algorithms train it in."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rlhf.control.actions import HEADS, Actions, GaussianHead
from rlhf.control.environments import Experience
from rlhf.control.networks import MLP, ObservationNormaliser
from rlhf.core.policy import Needs, Outputs
from rlhf.core.rollout import Rollout
from rlhf.errors import UserError
from rlhf.recipe.control import Activation, HeadName, NetworkSettings


class PolicyConfig(BaseModel):
    """A saved policy's `config.json`."""

    format_version: Literal[1] = 1
    observation_size: int
    actions: Actions
    hidden: list[int]
    activation: Activation
    head: HeadName
    normalises: bool = False
    std_from_state: bool = False
    """A Gaussian's standard deviation is an output of the network, as in SAC, and not a free parameter."""


class ControlPolicy(nn.Module):
    """From observations to actions: a normaliser, a small network and a head. `load` opens a saved one."""

    def __init__(self, config: PolicyConfig, initial_std: float = 1.0) -> None:
        super().__init__()
        self.config, self.head = config, HEADS[config.head]()
        self.normaliser = ObservationNormaliser(config.observation_size, config.normalises)
        size = config.actions.size
        outputs = size * (2 if config.std_from_state else 1)
        # A small last layer starts every state near the same, central action.
        self.network = MLP([config.observation_size, *config.hidden, outputs], config.activation, 0.01)
        self.log_std = None
        if config.std_from_state:
            self.network.last.bias.data[size:] = math.log(initial_std)
        elif isinstance(self.head, GaussianHead):
            self.log_std = nn.Parameter(torch.full((size,), math.log(initial_std)))

    def outputs(self, features: Tensor) -> Tensor:
        """From the network's last hidden layer to what `head` takes."""
        outputs = self.network.last(features)
        return outputs if self.log_std is None else torch.cat([outputs, self.log_std.expand_as(outputs)], -1)

    def forward(self, inputs: Tensor) -> Tensor:
        """From normalised observations [..., size] to what `head` takes."""
        return self.outputs(self.network.features(inputs))

    @torch.no_grad()
    def choose(
        self, observations: np.ndarray, random: torch.Generator | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Samples and their unscaled actions, for observations [batch, size]. Without `random`, modes."""
        outputs = self(self.normaliser(torch.from_numpy(observations)))
        samples = self.head.mode(outputs) if random is None else self.head.sample(outputs, random)
        return samples.numpy(), self.head.action(samples).numpy()

    def act(self, observation: Any) -> Any:
        """The deterministic action, ready for `env.step`, for one flat observation or a batch of them."""
        given, size = np.array(observation, np.float32), self.config.observation_size
        if given.ndim not in (1, 2) or given.shape[-1] != size:
            raise UserError(
                f"The policy takes observations of shape ({size},), not {given.shape}. "
                "Flatten one with gymnasium.spaces.flatten(env.observation_space, observation)."
            )
        actions = self.config.actions.to_env(self.choose(given.reshape(-1, size), None)[1])
        return actions[0] if given.ndim == 1 else actions

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(self.config.model_dump_json(indent=2) + "\n", "utf-8")
        save_file(self.state_dict(), folder / "model.safetensors")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "ControlPolicy":
        """`path` is a control run, or its `model` folder."""
        folder = Path(path, "model") if Path(path, "model").is_dir() else Path(path)
        try:
            with torch.random.fork_rng(devices=[]):
                policy = cls(PolicyConfig.model_validate_json((folder / "config.json").read_bytes()))
            policy.load_state_dict(load_file(folder / "model.safetensors"))
        except (OSError, ValidationError, SafetensorError) as error:
            raise UserError(f"{folder} holds no control policy that this version can open: {error}") from None
        return policy


class ActorCritic(nn.Module):
    """A control policy and its critic, behind the core's `Policy` protocol.

    A rollout's `data` is [batch, time, …]: the normalised observation, and then the sample.
    """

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
        inputs, samples = batch.data[..., : self._size], batch.data[..., self._size :]
        features = self.policy.network.features(inputs)
        head, new = self.policy.head, self.policy.outputs(features)
        outputs = Outputs(head.log_prob(new, samples[..., 0] if self.policy.log_std is None else samples))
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
        """A row for each environment. A time limit and the rollout's end both bootstrap."""
        observations, samples, rewards, after, terminated, ended, acted = map(torch.tensor, experience)
        inputs = self.policy.normaliser(observations)
        distribution = self.policy(inputs)
        log_prob = self.policy.head.log_prob(distribution, samples)
        ends = ended.clone()
        ends[:, -1] = acted[:, -1]
        values, bootstrap = None, torch.zeros_like(log_prob)
        if self.critic is not None:
            values, continues = self._value(inputs), ends & ~terminated
            bootstrap[continues] = self._value(self.policy.normaliser(after[continues]))
        rows = torch.arange(len(acted))
        return Rollout(
            data=torch.cat([inputs, samples.reshape(*acted.shape, -1)], dim=-1),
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
