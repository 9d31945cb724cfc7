from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from rlhf import Estimate, Estimator, Objective, UserError
from tests.core.toys import TablePolicy, gradient, make_learner


class Given(Estimator):
    def __init__(self, estimate, uses_critic=False):
        self.estimate, self.uses_critic, self.calls = estimate, uses_critic, 0

    def __call__(self, rollout):
        self.calls += 1
        return self.estimate(rollout)


class Loss(Objective):
    def __init__(self, loss):
        self.loss = loss

    def __call__(self, outputs, batch, advantages):
        return {"policy_loss": self.loss(outputs.log_prob, advantages)}


def estimator(estimate, **args):
    return {"advantage": {"use": Given, "args": {"estimate": estimate} | args}}


def objective(loss):
    return {"name": "reinforce", "objective": {"use": Loss, "args": {"loss": loss}}}


@pytest.fixture
def policy():
    torch.manual_seed(0)
    return TablePolicy(2, 3)


def rollout_of(policy, **changes):
    return policy.rollout(torch.tensor([[0, 1], [2, 2], [1, 0]]), [[1, 2], [0, -1], [3, 0.5]], **changes)


def test_own_parts_that_restate_reinforce_give_its_gradient(policy):
    def returns(rollout):
        return Estimate(rollout.rewards.flip(1).cumsum(1).flip(1))

    own = estimator(returns) | objective(lambda log_prob, advantages: -log_prob * advantages)
    expected = gradient(policy, rollout_of(policy), name="reinforce", baseline="none")
    assert_close(gradient(policy, rollout_of(policy), **own), expected)


def test_one_instance_sees_each_rollout_once(policy):
    learner = make_learner(policy, 0.1, **estimator(lambda rollout: Estimate(rollout.rewards)))
    for _ in range(3):
        learner.update(rollout_of(policy), np.random.default_rng(0))
    assert learner.estimator.wrapped.calls == 3


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (estimator(lambda r: Estimate(r.rewards[..., None])), r"\(3, 2\), but gave shape \(3, 2, 1\)"),
        (estimator(lambda r: Estimate(r.rewards.sum(0))), r"advantages .* shape \(2,\)"),
        (
            estimator(lambda r: Estimate(r.rewards, r.rewards[:, :1]), uses_critic=True),
            r"returns .* \(3, 1\)",
        ),
        (estimator(lambda r: Estimate(r.rewards), uses_critic=True), "must give returns"),
        (estimator(lambda r: Estimate(r.rewards / 0)), "NaN or infinite"),
        (estimator(lambda r: r.rewards - r.values), r"does not set uses_critic.*test_algorithms.py, line"),
        (estimator(None, decay=1), "unexpected keyword argument 'decay'"),
        (objective(lambda log_prob, advantages: -(log_prob * advantages).mean()), r"shape \(\)"),
        (objective(lambda log_prob, advantages: advantages), "no gradient"),
        ({"advantage": {"use": Loss}}, "must be a subclass of rlhf.Estimator"),
        ({"objective": {"use": f"{__file__}:Los"}}, r"no objective called Los\. Did you mean Loss"),
    ],
)
def test_a_fault_in_an_own_part_is_named(policy, part, message):
    with pytest.raises(UserError, match=message):
        gradient(policy, replace(rollout_of(policy), values=None), **part)
