"""The learner on a table policy, where exact answers can be written down."""

import itertools
from statistics import fmean, median

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rlhf.core.kl import KLPenalty, log_ratio
from rlhf.core.learner import loss_shares
from tests.core.toys import TablePolicy, gradient, make_learner, make_rollout

ALL_EPISODES = torch.tensor(list(itertools.product(range(3), repeat=2)))
EXACT = {"whiten": False, "aggregate": "constant"}


def every_episode(policy, rewards, **changes):
    """A rollout that is the expectation itself: each episode once, weighted by its probability."""
    log_p = policy.logits.log_softmax(-1)[range(2), ALL_EPISODES]
    probability = log_p.sum(dim=1).exp()
    return policy.rollout(ALL_EPISODES, rewards, weights=probability.detach(), **changes), probability


@pytest.mark.parametrize("name", ["ppo-clip", "ppo-penalty"])
def test_the_first_update_follows_the_exact_policy_gradient(name):
    policy, rewards = TablePolicy(2, 3), torch.randn(9, 2, generator=torch.Generator().manual_seed(1))
    rewards[:, 0] = ALL_EPISODES[:, 0]  # A reward cannot depend on a later action.
    policy.values.data = torch.tensor([0.7, -2.0])  # A baseline must not bias it.
    rollout, probability = every_episode(policy, rewards)
    (expected,) = torch.autograd.grad(-(probability * rewards.sum(dim=1)).sum() / 2, policy.logits)
    assert_close(gradient(policy, rollout, name=name, minibatches=1, **EXACT)["logits"], expected)


def test_the_kl_penalty_gives_the_exact_gradient_of_the_kl_from_the_reference():
    policy, reference = TablePolicy(2, 3), torch.tensor([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]]).log()
    rollout, _ = every_episode(
        policy, torch.zeros(9, 2), reference_log_prob=reference[range(2), ALL_EPISODES]
    )
    log_p = policy.logits.log_softmax(-1)
    (expected,) = torch.autograd.grad(0.3 * (log_p.exp() * (log_p - reference)).sum() / 2, policy.logits)
    assert_close(gradient(policy, KLPenalty(0.3, None, 1).penalise(rollout), **EXACT)["logits"], expected)


def test_the_entropy_bonus_and_the_value_loss_have_their_weights():
    policy = TablePolicy(2, 3)
    rollout, _ = every_episode(policy, torch.ones(9, 2))
    found = gradient(policy, rollout, entropy_bonus=0.5, value_weight=0.25, **EXACT)
    entropy = torch.distributions.Categorical(logits=policy.logits).entropy().mean()
    assert_close(found["logits"], torch.autograd.grad(-0.5 * entropy, policy.logits)[0])
    assert_close(found["values"], 0.25 * torch.tensor([-2.0, -1.0]) / 2)


@pytest.mark.parametrize(
    ("aggregate", "shares"),
    [("tokens", [1 / 4, 1 / 4]), ("sequences", [1 / 6, 1 / 2]), ("constant", [1 / 8, 1 / 8])],
)
def test_each_way_to_aggregate(aggregate, shares):
    mask = torch.tensor([[1, 1, 1, 0], [1, 0, 0, 0], [1, 1, 1, 1]])
    rollout = make_rollout(torch.zeros(3, 4), mask=mask, weights=torch.tensor([1.0, 1.0, 0.0]))
    assert_close(loss_shares(rollout, aggregate), mask * torch.tensor([*shares, 0])[:, None])


@given(
    st.lists(st.integers(1, 4), min_size=2, max_size=7),
    st.integers(1, 3),
    st.sampled_from(["tokens", "sequences"]),
)
def test_micro_batches_masked_garbage_and_dropped_rows_leave_the_gradient_alone(lengths, size, aggregate):
    torch.manual_seed(0)
    policy, rows = TablePolicy(4, 3), len(lengths)
    mask = torch.arange(4) < torch.tensor([*lengths, 4])[:, None]
    actions, rewards = policy.sample(rows + 1), torch.randn(rows + 1, 4)
    expected = gradient(
        policy, policy.rollout(actions[:-1], rewards[:-1], mask=mask[:-1]), aggregate=aggregate
    )

    policy.micro_batch = size
    rewards[-1] = 1e6
    dirty = policy.rollout(actions, rewards, mask=mask, weights=torch.tensor([1.0] * rows + [0.0]))
    for cells in (dirty.rewards, dirty.values, dirty.sampler_log_prob):
        cells[~mask] = torch.nan
    assert_close(gradient(policy, dirty, aggregate=aggregate), expected)


@pytest.mark.parametrize("minibatches", [1, 2])
@pytest.mark.parametrize("direction", ["new-old", "old-new"])
def test_d_is_the_exact_kl_that_the_whole_update_covered(minibatches, direction):
    torch.manual_seed(0)
    policy = TablePolicy(2, 3, micro_batch=3)
    old = torch.distributions.Categorical(logits=policy.logits.detach().clone())
    learner = make_learner(
        policy, 0.2, name="ppo-penalty", minibatches=minibatches, trust_region={"direction": direction}
    )
    metrics = learner.update(policy.rollout(policy.sample(8), torch.randn(8, 2)), np.random.default_rng(0))
    new = torch.distributions.Categorical(logits=policy.logits.detach())
    expected = torch.distributions.kl_divergence(*((new, old) if direction == "new-old" else (old, new)))
    assert metrics["trust_region_kl"] == pytest.approx(float(expected.mean()), rel=1e-4)


def test_a_rollout_with_every_row_dropped_makes_no_update():
    policy = TablePolicy(2, 3)
    before = policy.logits.detach().clone()
    rollout = policy.rollout(ALL_EPISODES, torch.ones(9, 2), weights=torch.zeros(9))
    metrics = make_learner(policy, 0.2, name="ppo-penalty").update(rollout, np.random.default_rng(0))
    assert torch.equal(policy.logits, before) and "trust_region_kl" not in metrics


def train(policy, learner, steps, kl_penalty=None):
    """Yields each step's metrics. Lower actions earn more."""
    torch.manual_seed(0)
    reference = policy.logits.detach().log_softmax(-1)
    for step in range(steps):
        actions = policy.sample(256)
        log_prob = reference[range(actions.shape[1]), actions]
        rollout = policy.rollout(actions, -actions / (reference.shape[1] - 1), reference_log_prob=log_prob)
        kl = float(log_ratio(rollout).sum(dim=1).mean())
        if kl_penalty:
            learner.optimizer.rate = 1 - step / steps
            rollout = kl_penalty.penalise(rollout)
            kl_penalty.adapt(kl)
        yield learner.update(rollout, np.random.default_rng(step)) | {"reference_kl": kl}


@pytest.mark.parametrize("name", ["ppo-clip", "ppo-penalty"])
def test_a_fixed_kl_penalty_leads_to_the_reference_tilted_by_the_reward(name):
    policy = TablePolicy(2, 4)
    expected = (policy.logits.detach() - torch.arange(4) / 3 / 0.5).softmax(-1)
    list(train(policy, make_learner(policy, 0.05, name=name), 150, KLPenalty(0.5, None, 1)))
    assert (policy.logits.softmax(-1) - expected).abs().sum(dim=1).max() / 2 < 0.02


@pytest.mark.parametrize("coefficient", [0.1, 1.5])
def test_the_kl_penalty_ends_near_its_target_from_either_side(coefficient):
    policy = TablePolicy(4, 8)
    history = list(train(policy, make_learner(policy, 0.05), 200, KLPenalty(coefficient, 1.0, horizon=10)))
    assert fmean(line["reference_kl"] for line in history[-20:]) == pytest.approx(1.0, rel=0.2)


def test_the_trust_region_holds_d_near_its_target_at_a_rate_that_overshoots_without_it():
    def median_d(trust_region):
        policy = TablePolicy(4, 50)
        learner = make_learner(policy, 0.02, name="ppo-penalty", epochs=4, trust_region=trust_region)
        return median(line["trust_region_kl"] for line in list(train(policy, learner, 40))[20:])

    assert median_d({"target": 1e6, "coefficient": 1e-4}) > 0.003
    assert 0.001 / 1.5 <= median_d({"target": 0.001}) <= 0.001 * 1.5


def test_the_trust_region_holds_d_where_one_step_of_adam_would_overshoot_it():
    policy = TablePolicy(4, 50)
    learner = make_learner(policy, 0.3, name="ppo-penalty", epochs=1, trust_region={"target": 0.001})
    history = list(train(policy, learner, 60))
    assert history[0]["trust_region_kl"] > 0.05
    assert 0.001 / 1.5 <= median(line["trust_region_kl"] for line in history[30:]) <= 0.001 * 1.5
