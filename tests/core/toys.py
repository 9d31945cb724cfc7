"""A policy with no tokens in it: one softmax and one value for each of a few states."""

import numpy as np
import torch
from torch import nn

from rlhf.core.algorithms import build_algorithm
from rlhf.core.learner import Learner
from rlhf.core.optimizer import Optimizer
from rlhf.core.policy import Outputs
from rlhf.core.presets import TokenAlgorithmSettings
from rlhf.core.rollout import Rollout
from rlhf.core.settings import OptimizerSettings


def make_rollout(rewards, values=None, mask=None, **changes):
    """Each row is one terminal episode, unless `ends` and `bootstrap` say otherwise."""
    rewards = torch.as_tensor(rewards, dtype=torch.float32)
    mask = torch.ones_like(rewards, dtype=torch.bool) if mask is None else torch.as_tensor(mask).bool()
    rows = torch.arange(len(rewards))
    ends = mask & (mask.cumsum(dim=1) == mask.sum(dim=1, keepdim=True))
    columns = {
        "data": rows,
        "indices": rows,
        "prompt_ids": rows,
        "weights": torch.ones(len(rewards)),
        "lengths": ends.int().argmax(dim=1) + 1,
        "action_mask": mask,
        "rewards": rewards,
        "ends": ends,
        "bootstrap": torch.zeros_like(rewards),
        "values": torch.zeros_like(rewards) if values is None else torch.as_tensor(values).float(),
        "sampler_log_prob": torch.zeros_like(rewards),
    }
    return Rollout(**columns | changes)


class TablePolicy(nn.Module):
    """The state is the time step. A rollout's `data` is its actions, [batch, time]."""

    memoryless, separate_critic = False, None

    def __init__(self, steps, actions, micro_batch=1000):
        super().__init__()
        self.logits = nn.Parameter(
            torch.randn(steps, actions, generator=torch.Generator().manual_seed(0)) / 2
        )
        self.values = nn.Parameter(torch.zeros(steps))
        self.micro_batch = micro_batch

    def split(self, rollout, needs):
        return [rows for rows in torch.arange(len(rollout)).split(self.micro_batch) if len(rows)]

    def mark_old(self):
        pass

    def forward(self, batch, needs):
        log_p = self.logits.log_softmax(-1).expand(len(batch), -1, -1)
        outputs = Outputs(log_p.gather(2, batch.data[..., None])[..., 0])
        if needs.value:
            outputs.value = self.values.expand(len(batch), -1)
        if needs.entropy:
            outputs.entropy = -(log_p.exp() * log_p).sum(-1)
        if needs.distribution:
            outputs.distribution = log_p
        if needs.kl_to_old:
            pair = (log_p, batch.distribution)
            first, second = pair if needs.kl_to_old == "new-old" else reversed(pair)
            outputs.kl_to_old = (first.exp() * (first - second)).sum(-1)
        return outputs

    @torch.no_grad()
    def rollout(self, actions, rewards, **changes):
        log_prob = self.logits.log_softmax(-1)[range(actions.shape[1]), actions]
        columns = {"values": self.values.repeat(len(actions), 1), "sampler_log_prob": log_prob}
        return make_rollout(rewards, data=actions, **columns | changes)

    def sample(self, rows):
        return torch.distributions.Categorical(logits=self.logits).sample((rows,))


class GradientRecorder:
    """Stands in for `Optimizer`: it keeps each update's gradient and moves nothing."""

    def __init__(self, policy):
        self.policy, self.gradients = policy, []

    def clear_gradients(self):
        self.policy.zero_grad()

    def backward(self, loss):
        loss.backward()

    def update(self, accumulate):
        result = accumulate()
        self.gradients.append({name: p.grad for name, p in self.policy.named_parameters()})
        self.policy.zero_grad()
        return result, 0.0


def gradient(policy, rollout, kl_penalty=None, **settings):
    """The gradient of the first update."""
    recorder = GradientRecorder(policy)
    algorithm = build_algorithm(TokenAlgorithmSettings(**settings))
    Learner(policy, recorder, algorithm, kl_penalty).update(rollout, np.random.default_rng(0))
    return recorder.gradients[0]


def make_learner(policy, lr, **settings):
    weights = Optimizer([(dict(policy.named_parameters()), lr)], OptimizerSettings(), torch.float32)
    return Learner(policy, weights, build_algorithm(TokenAlgorithmSettings(**settings)))
