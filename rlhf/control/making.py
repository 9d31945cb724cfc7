"""From a recipe's `env` to a Gymnasium vector environment with flat observations."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

from rlhf.errors import UserError
from rlhf.recipe.control import ControlRecipe
from rlhf.user_code import blamed_on, import_home

DEFAULT_TIME_LIMIT = 10_000
MAX_OBSERVATION_SIZE = 10_000


def find_spec(env: str) -> EnvSpec:
    home, _, name = env.rpartition(":")
    if home:
        import_home(home, f"the environment {name}")
    try:
        return gym.spec(name)
    except gym.error.Error as error:
        raise UserError(f"env: {error}") from None


def make_envs(spec: EnvSpec, recipe: ControlRecipe, count: int, one_episode: bool) -> VectorEnv:
    """A copy whose episode has ended spends its next step on the reset."""
    limit = recipe.max_episode_steps or spec.max_episode_steps or DEFAULT_TIME_LIMIT
    arguments: dict[str, Any] = recipe.env_args | {"max_episode_steps": limit}
    with blamed_on(f"Making the environment {spec.id}"):
        if spec.vector_entry_point:
            envs = gym.make_vec(spec, count, "vector_entry_point", **arguments)
            mode = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
            if mode == AutoresetMode.NEXT_STEP and _is_flat(envs.single_observation_space):
                return envs
            envs.close()
        wrappers: list[Any] = [_flattened, _OneEpisode] if one_episode else [_flattened]
        return gym.make_vec(spec, count, "sync", wrappers=wrappers, **arguments)


def _is_flat(space: gym.Space[Any]) -> bool:
    return isinstance(space, gym.spaces.Box) and len(space.shape) == 1


def _flattened(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    space = env.observation_space
    if not space.is_np_flattenable or gym.spaces.flatdim(space) > MAX_OBSERVATION_SIZE:
        raise UserError(f"env: observations must flatten to at most {MAX_OBSERVATION_SIZE:,} numbers.")
    return env if _is_flat(space) else gym.wrappers.FlattenObservation(env)


class _OneEpisode(gym.Wrapper[Any, Any, Any, Any]):
    """After its episode a copy idles, at no cost, until a reset that has a seed."""

    _idle = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._idle = seed is None
        if not self._idle:
            self._first = self.env.reset(seed=seed, options=options)[0]
        return self._first, {}

    def step(self, action: Any) -> Any:
        return (self._first, 0.0, False, False, {}) if self._idle else self.env.step(action)
