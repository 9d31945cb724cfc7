"""Gymnasium environments: making copies, stepping them together on all processes, and saving their state."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from rlhf.control.actions import describe_actions
from rlhf.core.state import State, Stateful, capture, check_keys, load_state, restore
from rlhf.errors import UserError
from rlhf.parallel.collectives import gather, own_shard, process_count, process_index
from rlhf.recipe.control import ControlRecipe
from rlhf.user_code import blamed_on, import_home

DEFAULT_TIME_LIMIT = 10_000
MAX_OBSERVATION_SIZE = 10_000

_RULE = (
    "reset must return (observation, info), step (observation, reward, terminated, truncated, info), "
    "and each observation must fit observation_space."
)
Choose = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From observations [envs, size] and which copies act [envs], to samples and their unscaled actions."""

# All that changes within an episode, in Gymnasium's classic control tasks and in what wraps them.
_CHANGING = ("state", "steps", "prev_done", "steps_beyond_terminated", "_elapsed_steps", "_autoreset_envs")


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
    return make(count) if process_count() == 1 else ShardedEnvs(make, count, not spec.vector_entry_point)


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
        wrappers: list[Any] = [_flattened, partial(_EpisodeWrapper, one_episode=one_episode)]
        return gym.make_vec(spec, count, "sync", wrappers=wrappers, **arguments)


def _is_flat(space: gym.Space[Any]) -> bool:
    return isinstance(space, gym.spaces.Box) and len(space.shape) == 1


def _flattened(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    space = env.observation_space
    if not space.is_np_flattenable or gym.spaces.flatdim(space) > MAX_OBSERVATION_SIZE:
        raise UserError(f"env: observations must flatten to at most {MAX_OBSERVATION_SIZE:,} numbers.")
    return env if _is_flat(space) else gym.wrappers.FlattenObservation(env)


class _EpisodeWrapper(gym.Wrapper[Any, Any, Any, Any]):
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


class ShardedEnvs(VectorEnv):
    """Each process steps its shard and gathers the results of all, so the run equals that of one process."""

    def __init__(self, make: Callable[[int], VectorEnv], count: int, divisible: bool) -> None:
        """A native vector env has one random stream, so it is not `divisible`, and one process steps it."""
        self._shard = own_shard(count) if divisible else range(count if process_index() == 0 else 0)
        self.local, self.num_envs = make(max(len(self._shard), 1)), count
        self.single_action_space = self.local.single_action_space
        self.single_observation_space = self.local.single_observation_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        assert seed is not None
        return self._gathered(lambda: self.local.reset(seed=seed + self._shard.start))

    def step(self, actions: Any) -> Any:
        return self._gathered(lambda: self.local.step(actions[self._shard.start : self._shard.stop]))

    def close_extras(self, **_: Any) -> None:
        self.local.close()

    def _gathered(self, act: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        """Each array that `act` gives, over all copies, and an empty `info`."""
        columns = zip(*gather([act()[:-1]] if self._shard else []), strict=True)
        return *map(np.concatenate, columns), {}


class Experience(NamedTuple):
    """Steps of all copies. Each field is [envs, …] for one step, or [envs, time, …] for several."""

    observations: np.ndarray
    samples: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    """At an episode's end, its true last observation."""
    terminated: np.ndarray
    """The episode ended by itself, and not by the time limit."""
    ended: np.ndarray
    acted: np.ndarray
    """False where a copy was being reset, or was idle. That is no transition."""


class EpisodeResult(NamedTuple):
    """A finished episode's return and its number of steps."""

    total_reward: float
    length: int


class Environments:
    """Steps a vector environment with a policy, and counts its episodes."""

    def __init__(self, envs: VectorEnv, one_episode: bool) -> None:
        """With `one_episode`, each copy plays a single episode after each `reset`."""
        self.vector, self.one_episode, self.count = envs, one_episode, envs.num_envs
        self.actions = describe_actions(envs.single_action_space)
        (self.observation_size,) = envs.single_observation_space.shape or ()
        self._episodes: list[EpisodeResult] = []

    def reset(self, seed: Sequence[int]) -> None:
        first_seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
        with blamed_on("The environment", _RULE):
            self._observations = np.array(self.vector.reset(seed=first_seed)[0], np.float32)
        self._acting = np.ones(self.count, bool)
        self._totals, self._lengths = np.zeros(self.count), np.zeros(self.count, int)

    def steps(self, choose: Choose) -> Iterator[Experience]:
        while not self.one_episode or self._acting.any():
            before, acted = self._observations, self._acting
            samples, actions = choose(before, acted)
            with blamed_on("The environment", _RULE):
                after, rewards, terminated, truncated, _ = self.vector.step(self.actions.to_env(actions))
            rewards, ended = np.where(acted, rewards, 0), (terminated | truncated) & acted
            self._observations = np.array(after, np.float32)
            self._acting = acted & ~ended if self.one_episode else ~ended
            self._count(rewards, acted, ended)
            yield Experience(before, samples, rewards, self._observations, terminated & acted, ended, acted)

    def play(self, choose: Choose, steps: int | None) -> Experience:
        """That many steps of every copy or, with None, all that there are."""
        columns = zip(*islice(self.steps(choose), steps), strict=True)
        experience = Experience(*(np.array(column).swapaxes(0, 1) for column in columns))
        if not (np.isfinite(experience.rewards).all() and np.isfinite(experience.next_observations).all()):
            raise UserError("env: the environment gave a reward or an observation that is NaN or infinite.")
        return experience

    def take_episodes(self) -> list[EpisodeResult]:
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
            self._episodes += map(EpisodeResult, self._totals[ended].tolist(), self._lengths[ended].tolist())
            self._totals[ended] = self._lengths[ended] = 0


@contextmanager
def fresh_episodes(
    spec: EnvSpec, recipe: ControlRecipe, count: int, seed: Sequence[int]
) -> Iterator[Environments]:
    """New copies of the environment, apart from training's, which each play one episode."""
    with closing(make_envs(spec, recipe, count, one_episode=True)) as vector:
        envs = Environments(vector, one_episode=True)
        envs.reset(seed)
        yield envs


class EpisodesInProgress:
    """Checkpoint state of unfinished episodes. It is restored for classic control, on as many processes."""

    def __init__(self, spec: EnvSpec, envs: Environments, normaliser: Stateful) -> None:
        self._is_classic = str(spec.entry_point).startswith("gymnasium.envs.classic_control.")
        self._layers = list(_layers(envs.vector)) if self._is_classic else []
        self.parts: dict[str, Stateful] = {"environments": envs, "returns": normaliser}
        self.were_restored = False

    def state_dict(self) -> State:
        layers = [
            (
                {name: attributes[name] for name in _CHANGING if name in attributes},
                attributes.get("_np_random") and attributes["_np_random"].bit_generator.state,
            )
            for attributes in map(vars, self._layers)
        ]
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        return {"processes": process_count(), "gymnasium": capture(layers), "parts": parts}

    def load_state_dict(self, state: State) -> None:
        self.were_restored = self._is_classic and state["processes"] == process_count()
        if not self.were_restored:
            return
        for layer, (attributes, random) in zip(self._layers, restore(None, state["gymnasium"]), strict=True):
            vars(layer).update(attributes)
            if random:
                layer.np_random.bit_generator.state = random
        check_keys(state["parts"], self.parts)
        for name, part in self.parts.items():
            load_state(part, state["parts"][name])


def _layers(envs: VectorEnv) -> Iterator[Any]:
    """This process's vector environment, its copies, and their wrappers."""
    yield (local := envs.local if isinstance(envs, ShardedEnvs) else envs)
    for env in local.envs if isinstance(local, SyncVectorEnv) else ():
        yield env
        while isinstance(env, gym.Wrapper):
            yield (env := env.env)
