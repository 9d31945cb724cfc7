"""A linear-quadratic regulator, whose best policy is known. Copy it to start an environment of your own."""

import gymnasium as gym
import numpy as np


class Regulator(gym.Env):
    """s′ = A·s + B·a, at a cost of |s|² + |a|², from a start that is uniform in ±3."""

    A = np.array([[0.8, 0.4], [0.0, 0.8]])
    B = np.array([[0.0], [1.0]])
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-3, 3, 2)
        return self.state, {}

    def step(self, action):
        cost = self.state @ self.state + action @ action
        self.state = self.A @ self.state + self.B @ action
        return self.state, -cost, False, False, {}


gym.register("Regulator-v0", Regulator, max_episode_steps=10)
