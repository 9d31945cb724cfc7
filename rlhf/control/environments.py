"""Copies of an environment that step together, and what they experience."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from rlhf.control.actions import describe_actions
from rlhf.core.state import State
from rlhf.errors import UserError
from rlhf.user_code import blamed_on

_RULE = (
    "reset must return (observation, info), step (observation, reward, terminated, truncated, info), "
    "and each observation must fit observation_space."
)
Choose = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From observations [envs, size] and which copies act [envs], to draws and their unscaled actions."""


class Experience(NamedTuple):
    """Each is [envs, …] for one step, or [envs, time, …] for several."""

    observations: np.ndarray
    draws: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    """At an episode's end, its true last observation."""
    terminated: np.ndarray
    """The episode ended by itself, and not by the time limit."""
    ended: np.ndarray
    acted: np.ndarray
    """False where a copy was being reset, or was idle. That is no transition."""


class Episode(NamedTuple):
    total_reward: float
    length: int


class Environments:
    def __init__(self, envs: VectorEnv, one_episode: bool) -> None:
        """With `one_episode`, each copy plays a single episode after each `reset`."""
        self.vector, self.one_episode, self.count = envs, one_episode, envs.num_envs
        self.actions = describe_actions(envs.single_action_space)
        (self.observation_size,) = envs.single_observation_space.shape or ()
        self._episodes: list[Episode] = []

    def reset(self, seed: Sequence[int]) -> None:
        first_seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
        with blamed_on("The environment", _RULE):
            self._observations = np.array(self.vector.reset(seed=first_seed)[0], np.float32)
        self._acting = np.ones(self.count, bool)
        self._totals, self._lengths = np.zeros(self.count), np.zeros(self.count, int)

    def steps(self, choose: Choose) -> Iterator[Experience]:
        while not self.one_episode or self._acting.any():
            before, acted = self._observations, self._acting
            draws, actions = choose(before, acted)
            with blamed_on("The environment", _RULE):
                after, rewards, terminated, truncated, _ = self.vector.step(self.actions.to_env(actions))
            rewards, ended = np.where(acted, rewards, 0), (terminated | truncated) & acted
            self._observations = np.array(after, np.float32)
            self._acting = acted & ~ended if self.one_episode else ~ended
            self._count(rewards, acted, ended)
            yield Experience(before, draws, rewards, self._observations, terminated & acted, ended, acted)

    def play(self, choose: Choose, steps: int | None) -> Experience:
        """That many steps of every copy or, with None, all that there are."""
        columns = zip(*islice(self.steps(choose), steps), strict=True)
        experience = Experience(*(np.array(column).swapaxes(0, 1) for column in columns))
        if not (np.isfinite(experience.rewards).all() and np.isfinite(experience.next_observations).all()):
            raise UserError("env: the environment gave a reward or an observation that is NaN or infinite.")
        return experience

    def take_episodes(self) -> list[Episode]:
        """Those that have ended since the last call."""
        episodes, self._episodes = self._episodes, []
        return episodes

    def state_dict(self) -> State:
        return {
            "observations": torch.tensor(self._observations),
            "acting": torch.tensor(self._acting),
            "totals": torch.tensor(self._totals),
            "lengths": torch.tensor(self._lengths),
        }

    def load_state_dict(self, state: State) -> None:
        self._observations, self._acting = state["observations"].numpy(), state["acting"].numpy()
        self._totals, self._lengths = state["totals"].numpy(), state["lengths"].numpy()

    def _count(self, rewards: np.ndarray, acted: np.ndarray, ended: np.ndarray) -> None:
        self._totals += rewards
        self._lengths += acted
        if ended.any():
            self._episodes += map(Episode, self._totals[ended].tolist(), self._lengths[ended].tolist())
            self._totals[ended] = self._lengths[ended] = 0
