"""A user's code with state, which a resumed run must get back."""

import os
import random
import signal
from collections import defaultdict, deque

import numpy as np
import torch

from rlhf import Estimate, Estimator, Objective
from rlhf.core.returns import discounted_returns

random.seed(0)


class Remembering(Estimator):
    """It has no `state_dict`."""

    def __init__(self):
        self.recent, self.seen, self.noise = deque(maxlen=3), defaultdict(int), np.random.default_rng(0)

    def __call__(self, rollout):
        returns = discounted_returns(rollout, 1.0)
        self.recent.append(returns.mean())
        self.seen[int(rollout.prompt_ids[0])] += 1
        return Estimate(returns - sum(self.recent) / sum(self.seen.values()) + self.noise.normal())


class WithStateDict(Estimator):
    def __init__(self):
        self.calls, self.log = 0, open(os.devnull)  # noqa: PTH123, SIM115

    def __call__(self, rollout):
        self.calls += 1
        return Estimate(discounted_returns(rollout, 1.0) - self.calls)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Unsavable(Estimator):
    def __call__(self, rollout):
        self.numbers = iter([1, 2])
        return Estimate(rollout.rewards)


class Late(Estimator):
    def __call__(self, rollout):
        self.layer = torch.nn.Linear(1, 1)
        return Estimate(rollout.rewards)


def noisy(completion_ids):
    return [sum(ids) / 1000 + random.random() + float(torch.rand(())) for ids in completion_ids]


calls = 0


def fails_on_second_process(completion_ids, how):
    global calls
    calls += 1
    if calls == 3 and os.environ["RANK"] == "1":
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError("the real cause")
    return [1.0] * len(completion_ids)


class NanOnSecondProcess(Objective):
    def __call__(self, outputs, batch, advantages):
        return {"policy_loss": outputs.log_prob * (float("nan") if os.environ["RANK"] == "1" else 1.0)}
