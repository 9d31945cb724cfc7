import math

import pytest
import torch
from torch.testing import assert_close

from rlhf.core.algorithms import OBJECTIVES, build_kl_penalty
from rlhf.core.kl import KLPenalty, TrustRegion
from rlhf.core.objectives import value_loss
from rlhf.core.optimizer import lr_factor
from rlhf.core.policy import Outputs
from rlhf.core.presets import TokenAlgorithmSettings
from rlhf.core.settings import KLPenaltySettings, OptimizerSettings
from tests.core.toys import make_rollout


def terms_at(ratios, advantages, kl=None, **settings):
    """The objective's terms, and the loss's derivative by each log-probability."""
    log_prob = (torch.tensor([ratios]).log() - 2).requires_grad_()
    batch = make_rollout([[0] * len(ratios)], log_prob=torch.full_like(log_prob, -2))
    settings = TokenAlgorithmSettings(**settings)
    objective = OBJECTIVES[settings.objective](settings)
    terms = objective(Outputs(log_prob, kl_to_old=kl), batch, torch.tensor([advantages]))
    return terms, torch.autograd.grad(terms["policy_loss"].sum(), log_prob)[0]


def test_the_clip_stops_only_moves_that_already_gained():
    terms, slope = terms_at([1.5, 0.5, 1.5, 0.5, 1.1], [2.0, 2.0, -2.0, -2.0, 1.0])
    assert_close(terms["policy_loss"], torch.tensor([[-2.4, -1.0, 3.0, 1.6, -1.1]]))
    assert_close(slope, torch.tensor([[0.0, -1.0, 3.0, 0.0, -1.1]]))
    assert terms["clip_fraction"].tolist() == [[1, 0, 0, 1, 0]]


def test_the_upper_clip_can_differ_from_the_lower():
    terms, _ = terms_at([1.25, 1.5, 0.5], [1.0, 1.0, -1.0], clip=0.1, clip_high=0.3)
    assert_close(terms["policy_loss"], torch.tensor([[-1.25, -1.3, 0.9]]))


def test_the_penalty_is_the_unclipped_gain_less_beta_times_kl():
    settings = {"name": "ppo-penalty", "trust_region": {"coefficient": 4}}
    terms, slope = terms_at([1.5, 0.5], [2.0, -1.0], torch.tensor([[0.1, 0.25]]), **settings)
    assert_close(terms["policy_loss"], torch.tensor([[-3.0 + 0.4, 0.5 + 1.0]]))
    assert_close(slope, torch.tensor([[-3.0, 0.5]]))


def test_value_clipping_takes_the_worse_of_the_two_errors():
    value, batch = torch.tensor([[1.0, 0.1, -1.0]]), make_rollout([[0] * 3], returns=torch.full((1, 3), 2.0))
    assert_close(value_loss(value, batch, None), torch.tensor([[1.0, 3.61, 9.0]]) / 2)
    assert_close(value_loss(value, batch, 0.2), torch.tensor([[3.24, 3.61, 9.0]]) / 2)


@pytest.mark.parametrize(
    ("start", "kl", "end"),
    [(1, 0.0066, 0.5), (1, 0.0067, 1), (1, 0.0149, 1), (1, 0.0151, 2), (1e-4, 0, 1e-4), (9e3, 1, 1e4)],
)
def test_the_trust_region_halves_or_doubles_within_its_bounds(start, kl, end):
    trust_region = TrustRegion(start, target=0.01)
    trust_region.adapt(kl)
    assert trust_region.coefficient == end


@pytest.mark.parametrize(
    ("target", "kl", "factor"), [(6, 6.6, 1.01), (6, 60, 1.02), (6, 0, 0.98), (None, 60, 1)]
)
def test_the_kl_penalty_moves_in_proportion_to_its_clipped_error(target, kl, factor):
    kl_penalty = KLPenalty(0.05, target, horizon=10)
    kl_penalty.adapt(kl)
    assert kl_penalty.coefficient == pytest.approx(0.05 * factor)


def test_the_kl_penalty_charges_each_action_its_own_log_ratio():
    rollout = make_rollout(
        [[0, 1, 0]],
        mask=[[1, 1, 0]],
        sampler_log_prob=torch.tensor([[-1.0, -3.0, torch.nan]]),
        reference_log_prob=torch.tensor([[-2.0, -1.0, 7.0]]),
    )
    assert KLPenalty(0.5, None, 1).penalise(rollout).rewards.tolist() == [[-0.5, 2.0, 0.0]]


def test_the_leashs_horizon_follows_the_runs_length():
    assert build_kl_penalty(KLPenaltySettings(target=6), steps=2000, in_loss=False).horizon == 100
    assert build_kl_penalty(KLPenaltySettings(coefficient=0), steps=2000, in_loss=False) is None


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({}, [1, 0.75, 0.5, 0.25, 0]),
        ({"schedule": "constant", "warmup_steps": 3}, [0.25, 0.5, 0.75, 1, 1]),
        ({"schedule": "cosine"}, [1, 0.5 + math.sqrt(2) / 4, 0.5, 0.5 - math.sqrt(2) / 4, 0]),
        ({"warmup_steps": 2}, [1 / 3, 2 / 3, 1, 0.5, 0]),
    ],
)
def test_schedules(settings, factors):
    assert [lr_factor(OptimizerSettings(**settings), step, 4) for step in range(5)] == pytest.approx(factors)
