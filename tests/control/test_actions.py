import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rlhf.control.actions import CategoricalHead, GaussianHead, SquashedGaussianHead, describe_actions
from rlhf.control.networks import ObservationNormaliser, RewardNormaliser
from rlhf.control.off_policy import ActionNoise
from rlhf.recipe.control import ExplorationSettings


def samples(head, outputs, count=40_000):
    return head.sample(outputs.expand(count, -1), torch.Generator().manual_seed(0))


def test_categorical_draws_follow_the_softmax():
    chances = torch.tensor([0.1, 0.6, 0.3])
    assert_close(
        samples(CategoricalHead(), chances.log() + 7).bincount() / 40_000, chances, atol=0.01, rtol=0
    )


def test_a_gaussian_joins_its_dimensions():
    head, first, second = GaussianHead(), torch.tensor([1, 0, 0, math.log(2)]), torch.zeros(4)
    assert head.log_prob(first, torch.tensor([2.0, 2.0])) == pytest.approx(-1 - math.log(4 * math.pi))
    assert head.entropy(first) == pytest.approx(1 + math.log(4 * math.pi))
    assert head.kl(first, second) == pytest.approx(0.5 + 1.5 - math.log(2))
    assert_close(samples(head, first).std(dim=0), torch.tensor([1.0, 2.0]), atol=0.03, rtol=0)


@given(st.floats(-1.5, 1.5), st.floats(-2, 0))
def test_the_squashed_density_is_that_of_its_actions(mean, log_std):
    head, outputs = SquashedGaussianHead(), torch.tensor([mean, log_std])
    edges = torch.linspace(-7, 7, 4001, dtype=torch.float64)
    middles = ((edges[1:] + edges[:-1]) / 2).float()[:, None]
    log_density = head.log_prob(outputs, middles)
    mass = log_density.exp() * edges.tanh().diff()
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    assert head.entropy(outputs) == pytest.approx(-(mass * log_density).sum().item(), abs=5e-3)
    assert head.action(samples(head, outputs)).mean() == pytest.approx(
        (mass * middles[:, 0].tanh()).sum().item(), abs=0.02
    )


def test_a_saturated_tanh_keeps_a_finite_log_probability():
    found = SquashedGaussianHead().log_prob(torch.tensor([30.0, 0.0]), torch.tensor([30.0]))
    assert found == pytest.approx(-math.log(2 * math.pi) / 2 + 60 - math.log(4))


def test_actions_are_scaled_to_each_dimensions_range_and_held_within_it():
    space = Box(np.float32([2, -np.inf, 5]), np.float32([10, np.finfo(np.float32).max, np.inf]))
    found = describe_actions(space).to_env(np.array([[0.5, -70, 3], [9, 70, -3]]))
    assert found.tolist() == [[8, -70, 8], [10, 70, 5]] and found.dtype == np.float32


@pytest.mark.parametrize(("noise", "correlation"), [("gaussian", 0), ("ornstein-uhlenbeck", math.exp(-1))])
def test_exploration_noise_has_its_spread_and_its_memory_and_forgets_between_episodes(noise, correlation):
    explore = ActionNoise(ExplorationSettings(noise=noise, std=0.3, correlation_steps=5), 20_000, 1)
    random, acting = np.random.default_rng(0), np.ones(20_000, bool)
    path = [explore(acting if step != 6 else ~acting, random)[:, 0] for step in range(8)]
    assert np.std(path, axis=1) == pytest.approx([0.3] * 8, rel=0.02)
    assert np.corrcoef(path[0], path[5])[0, 1] == pytest.approx(correlation, abs=0.02)
    assert np.corrcoef(path[5], path[7])[0, 1] == pytest.approx(0, abs=0.02)


def test_observations_are_standardised_by_all_that_were_seen():
    normaliser = ObservationNormaliser(2, active=True)
    normaliser.observe(np.float32([[1, 10], [3, 10]]))
    normaliser.observe(np.float32([[1, 50], [3, 50]]))
    assert_close(normaliser(torch.tensor([4.0, 10.0])), torch.tensor([2.0, -1.0]), atol=1e-3, rtol=0)


def test_rewards_are_scaled_by_the_discounted_sums_within_episodes():
    normaliser = RewardNormaliser(1, 0.5, active=True)
    normaliser.observe(np.array([[4.0]]), np.array([[True]]), np.array([[False]]))
    normaliser.observe(
        np.array([[4.0, 0, 2]]), np.array([[True, False, True]]), np.array([[True, False, False]])
    )
    assert normaliser(torch.tensor(900.0)) == pytest.approx(900 / math.sqrt((16 + 36 + 4) / 3), rel=1e-3)
