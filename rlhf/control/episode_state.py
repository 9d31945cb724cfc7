"""Episodes in progress, for a checkpoint. Gymnasium has no way to save an environment in general."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorEnv

from rlhf.control.environments import Environments
from rlhf.control.normalisers import RewardNormaliser
from rlhf.control.spreading import SpreadEnvs
from rlhf.core.distributed import process_count

# All that changes within an episode: in Gymnasium's classic control tasks, in what wraps them, and here.
_CHANGING = (
    *("state", "steps", "prev_done", "steps_beyond_terminated", "_elapsed_steps", "_autoreset_envs"),
    *("_observations", "_acting", "_totals", "_lengths", "_so_far", "_noise", "_running"),
)


class EpisodesInProgress:
    """They come back for the classic control tasks, on the same number of processes."""

    def __init__(self, spec: EnvSpec, envs: Environments, normaliser: RewardNormaliser) -> None:
        self._is_known = str(spec.entry_point).startswith("gymnasium.envs.classic_control.")
        self.holders: list[Any] = [*_layers(envs.vector), envs, normaliser]
        self.were_restored = False

    def state_dict(self) -> dict[str, Any]:
        holders = map(vars, self.holders) if self._is_known else ()
        states = [
            (
                {name: own[name] for name in _CHANGING if name in own},
                own.get("_np_random") and own["_np_random"].bit_generator.state,
            )
            for own in holders
        ]
        return {"processes": process_count(), "states": states}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.were_restored = self._is_known and saved["processes"] == process_count()
        if not self.were_restored:
            return
        for holder, (state, random) in zip(self.holders, saved["states"], strict=True):
            vars(holder).update(state)
            if random:
                holder.np_random.bit_generator.state = random


def _layers(envs: VectorEnv) -> Iterator[Any]:
    """This process's vector form, its copies, and their wrappers."""
    yield (own := envs.own if isinstance(envs, SpreadEnvs) else envs)
    for env in own.envs if isinstance(own, SyncVectorEnv) else ():
        yield env
        while isinstance(env, gym.Wrapper):
            yield (env := env.env)
