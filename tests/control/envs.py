"""Environments whose answers are known."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Clock(gym.Env):
    """It shows the time, pays 1 for each step, and ends by itself at `terminal_at`."""

    observation_space = Box(0, np.inf, (1,))
    stepped = 0

    def __init__(self, terminal_at=None, actions=None, reward=1.0):
        self.terminal_at, self.reward = terminal_at, reward
        self.action_space = actions or Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        Clock.stepped += 1
        return np.float32([self.time]), self.reward, self.time == self.terminal_at, False, {}


class Aim(gym.Env):
    """One step. It shows 100 ± 10 in a dict, and the best action is 6 ± 2 with the same sign."""

    observation_space = gym.spaces.Dict({"side": Box(80, 120, (1,))})
    action_space = Box(2, 10, (1, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice([-1, 1])
        return self._observation(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self._observation(), -(float(action[0, 0] - 6 - 2 * self.side) ** 2), True, False, {}

    def _observation(self):
        return {"side": np.float32([100 + 10 * self.side])}


class Match(gym.Env):
    """One step. It pays 1 for naming the number that it shows, which is 5, 6 or 7."""

    observation_space = action_space = Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(5, 8))
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == self.shown), True, False, {}


for env in (Clock, Aim, Match):
    gym.register(f"{env.__name__}-v0", env, max_episode_steps=3 if env is Clock else None)


def recipe(env, name, **keys):
    raw = {"normalise": {"observations": False, "rewards": False}} if env == "Clock" else {}
    return {"task": "control", "env": f"{env}-v0", "algorithm": {"name": name}} | raw | keys


def train(trainer):
    """Each line of metrics."""
    lines = []
    while trainer.steps_done < trainer.steps:
        lines.append(trainer.step())
    return lines
