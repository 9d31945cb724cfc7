"""A control policy: everything between an observation and an action. It is what a run saves."""

import math
import os
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rlhf.control.actions import Actions
from rlhf.control.heads import HEADS, GaussianHead
from rlhf.control.networks import MLP, ObservationNormaliser
from rlhf.errors import UserError
from rlhf.recipe.control import Activation, HeadName


class PolicyConfig(BaseModel):
    format_version: Literal[1] = 1
    observation_size: int
    actions: Actions
    hidden: list[int]
    activation: Activation
    head: HeadName
    normalises: bool = False
    std_from_state: bool = False
    """A Gaussian's spread is an output of the network, as in SAC, and not a parameter of its own."""


class ControlPolicy(nn.Module):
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
        """Draws and their unscaled actions, for `observations` [batch, size]. Without `random`, the modes."""
        outputs = self(self.normaliser(torch.from_numpy(observations)))
        draws = self.head.mode(outputs) if random is None else self.head.draw(outputs, random)
        return draws.numpy(), self.head.action(draws).numpy()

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
