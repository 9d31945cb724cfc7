"""From a recipe's `env` to a Gymnasium vector environment with flat observations."""

import warnings
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

from rlhf.control.spreading import SpreadEnvs
from rlhf.core.distributed import process_count
from rlhf.errors import UserError
from rlhf.recipe.control import ControlRecipe
from rlhf.user_code import blamed_on, import_home

DEFAULT_TIME_LIMIT = 10_000
MAX_OBSERVATION_SIZE = 10_000


def find_spec(env: str) -> EnvSpec:
    home, _, name = env.rpartition(":")
    if home:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overriding environment")  # The file may have changed since.
            import_home(home, f"the environment {name}")
    if versions := [spec.id for spec in gym.registry.values() if spec.id.startswith(f"{name}-v")]:
        raise UserError(f"env: {name} needs its version, as in {versions[-1]}.")
    try:
        return gym.spec(name)
    except gym.error.Error as error:
        raise UserError(f"env: {error}") from None


def time_limit(spec: EnvSpec, recipe: ControlRecipe) -> int | None:
    return recipe.max_episode_steps or recipe.env_args.get("max_episode_steps") or spec.max_episode_steps


def make_envs(spec: EnvSpec, recipe: ControlRecipe, count: int, one_episode: bool) -> VectorEnv:
    """A copy whose episode has ended spends its next step on the reset."""
    make = partial(_make_vector, spec, recipe, one_episode)
    return make(count) if process_count() == 1 else SpreadEnvs(make, count, not spec.vector_entry_point)


def _make_vector(spec: EnvSpec, recipe: ControlRecipe, one_episode: bool, count: int) -> VectorEnv:
    limit = time_limit(spec, recipe) or DEFAULT_TIME_LIMIT
    arguments: dict[str, Any] = recipe.env_args | {"max_episode_steps": limit}
    with blamed_on(f"Making the environment {spec.id}"):
        if spec.vector_entry_point:
            envs = gym.make_vec(spec, count, "vector_entry_point", **arguments)
            mode = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
            if mode == AutoresetMode.NEXT_STEP and _is_flat(envs.single_observation_space):
                return envs
            envs.close()
        wrappers: list[Any] = [_flattened, partial(_Copy, one_episode=one_episode)]
        return gym.make_vec(spec, count, "sync", wrappers=wrappers, **arguments)


def _is_flat(space: gym.Space[Any]) -> bool:
    return isinstance(space, gym.spaces.Box) and len(space.shape) == 1


def _flattened(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    space = env.observation_space
    if not space.is_np_flattenable or gym.spaces.flatdim(space) > MAX_OBSERVATION_SIZE:
        raise UserError(f"env: observations must flatten to at most {MAX_OBSERVATION_SIZE:,} numbers.")
    return env if _is_flat(space) else gym.wrappers.FlattenObservation(env)


class _Copy(gym.Wrapper[Any, Any, Any, Any]):
    """Drops `info`, which a vector would have to stack.

    With `one_episode` it idles after its episode, at no cost, until a reset that has a seed.
    """

    def __init__(self, env: gym.Env[Any, Any], one_episode: bool) -> None:
        super().__init__(env)
        self._one_episode, self._idle = one_episode, False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._idle = self._one_episode and seed is None
        if not self._idle:
            self._first, _ = self.env.reset(seed=seed, options=options)
            if np.shape(self._first) != self.observation_space.shape:
                raise ValueError(f"an observation has shape {np.shape(self._first)}")
        return self._first, {}

    def step(self, action: Any) -> Any:
        if self._idle:
            return self._first, 0.0, False, False, {}
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return observation, np.asarray(reward).item(), terminated, truncated, {}
