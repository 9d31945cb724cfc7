"""One side of one control job, trained until it reaches the mark. `control.py` starts it."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np


@dataclass(frozen=True)
class Job:
    env: str
    mark: float
    budget: int
    check_every: int


JOBS = {
    "cartpole-ppo-clip": Job("CartPole-v1", 475, 100_000, 1024),
    "cartpole-a2c": Job("CartPole-v1", 475, 500_000, 1024),
    "pendulum-td3": Job("Pendulum-v1", -200, 20_000, 500),
    "pendulum-sac": Job("Pendulum-v1", -200, 20_000, 500),
}


class Referee:
    """Plays the same 100 episodes for either side, with the clock stopped."""

    def __init__(self, job: Job) -> None:
        self.job, self.envs = job, gym.make_vec(job.env, 100)
        self.result: dict[str, Any] = {"started": time.time(), "seconds": 0.0, "steps": 0, "reached": False}
        self._since = time.perf_counter()

    def reached(self, steps: int, act: Callable[[np.ndarray], np.ndarray]) -> bool:
        if steps // self.job.check_every > self.result["steps"] // self.job.check_every:
            self.result["seconds"] += time.perf_counter() - self._since
            self.result |= {"steps": steps, "reached": self._mean_return(act) >= self.job.mark}
            self._since = time.perf_counter()
        return self.result["reached"]

    def _mean_return(self, act: Callable[[np.ndarray], np.ndarray]) -> float:
        observations, _ = self.envs.reset(seed=1_000_000)
        returns, playing = np.zeros(100), np.ones(100, bool)
        while playing.any():
            observations, rewards, terminated, truncated, _ = self.envs.step(act(observations))
            returns += rewards * playing
            playing &= ~(terminated | truncated)
        return float(returns.mean())


def run_rlhf(name: str, seed: int) -> Referee:
    import rlhf

    trainer = rlhf.trainer(name, seed=seed)
    referee = Referee(JOBS[name])
    while trainer.steps_done < trainer.steps and not referee.reached(trainer.steps_done, trainer.policy.act):
        trainer.step()
    return referee


def run_sb3(name: str, seed: int, threads: int) -> Referee:
    """With the settings of rl-baselines3-zoo 2.9."""
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.noise import NormalActionNoise

    torch.set_num_threads(threads)
    job = JOBS[name]
    algorithm, envs, settings = {
        "cartpole-ppo-clip": (
            sb3.PPO,
            8,
            {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
            | {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left},
        ),
        "cartpole-a2c": (sb3.A2C, 8, {}),
        "pendulum-td3": (
            sb3.TD3,
            1,
            {"gamma": 0.98, "buffer_size": 200_000, "learning_starts": 10_000, "learning_rate": 1e-3}
            | {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1))}
            | {"policy_kwargs": {"net_arch": [400, 300]}},
        ),
        "pendulum-sac": (sb3.SAC, 1, {"learning_rate": 1e-3}),
    }[name]
    model = algorithm("MlpPolicy", make_vec_env(job.env, envs, seed), seed=seed, device="cpu", **settings)
    referee = Referee(job)

    def goes_on(*_: Any) -> bool:
        # A callback runs before the update that its step brings on, so that step is not counted yet.
        steps = model.num_timesteps - envs
        return not referee.reached(steps, lambda seen: model.predict(seen, deterministic=True)[0])

    model.learn(job.budget, callback=goes_on)
    return referee


if __name__ == "__main__":
    side, name, seed, threads = sys.argv[1:]
    finished = run_rlhf(name, int(seed)) if side == "rlhf" else run_sb3(name, int(seed), int(threads))
    print(json.dumps(finished.result))
