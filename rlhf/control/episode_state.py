"""Episodes in progress, for a checkpoint. Gymnasium has no way to save an environment in general."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorEnv

from rlhf.control.environments import Environments
from rlhf.control.spreading import SpreadEnvs
from rlhf.core.distributed import process_count
from rlhf.core.state import State, Stateful, capture, check_keys, load_state, restore

# All that changes within an episode, in Gymnasium's classic control tasks and in what wraps them.
_CHANGING = ("state", "steps", "prev_done", "steps_beyond_terminated", "_elapsed_steps", "_autoreset_envs")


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
    """This process's vector form, its copies, and their wrappers."""
    yield (own := envs.own if isinstance(envs, SpreadEnvs) else envs)
    for env in own.envs if isinstance(own, SyncVectorEnv) else ():
        yield env
        while isinstance(env, gym.Wrapper):
            yield (env := env.env)
