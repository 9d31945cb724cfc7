from statistics import fmean, stdev

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rlhf.core.advantages import GAE, LeaveOneOut, MonteCarlo, Standardised
from rlhf.core.statistics import explained_variance, whiten
from tests.core.toys import make_rollout


def test_gae_matches_values_worked_out_from_the_formula():
    # δ = (1 + .9·1 − .5, 0 + .9·2 − 1, 3 + 0 − 2) = (1.4, .8, 1), and γλ = .45.
    advantages, returns = GAE(0.9, 0.5)(make_rollout([[1, 0, 3]], [[0.5, 1, 2]]))
    assert_close(advantages, torch.tensor([[1.4 + 0.45 * 1.25, 0.8 + 0.45, 1.0]]))
    assert_close(returns, torch.tensor([[2.4625, 2.25, 3.0]]))


def test_an_end_stops_the_sum_and_only_a_bootstrap_looks_past_it():
    ends, bootstrap = torch.tensor([[False, True, False, True]]), torch.tensor([[99.0, 0, 99, 10]])
    rollout = make_rollout([[1, 2, 4, 8]], ends=ends, bootstrap=bootstrap)
    assert GAE(0.5, 1)(rollout).returns.tolist() == [[2, 2, 4 + (8 + 5) / 2, 8 + 5]]


cells = st.tuples(st.floats(-5, 5), st.floats(-5, 5), st.booleans())


@given(st.lists(cells, min_size=1, max_size=9), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_discounted_sum_of_td_errors_whatever_masked_cells_hold(row, gamma, gae_lambda):
    acted = [(reward, value) for reward, value, is_action in row if is_action]
    next_values = [value for _, value in acted[1:]] + [0]
    deltas = [r + gamma * after - v for (r, v), after in zip(acted, next_values, strict=False)]
    expected = [
        sum(d * (gamma * gae_lambda) ** k for k, d in enumerate(deltas[t:])) for t in range(len(acted))
    ]

    rewards, values = ([[cell[column] if cell[2] else torch.nan for cell in row]] for column in (0, 1))
    rollout = make_rollout(rewards, values, mask=[[cell[2] for cell in row]])
    advantages, returns = GAE(gamma, gae_lambda)(rollout)
    assert advantages[rollout.action_mask].tolist() == pytest.approx(expected, abs=1e-4)
    assert not advantages[~rollout.action_mask].any() and not returns[~rollout.action_mask].any()


@given(st.lists(st.tuples(st.floats(-5, 5), st.floats(-5, 5)), min_size=1, max_size=40), st.floats(0, 1))
def test_gae_is_td_at_lambda_0_and_monte_carlo_at_lambda_1(row, gamma):
    rewards, values = zip(*row, strict=True)
    rollout = make_rollout([rewards], [values])
    td = [r + gamma * after - v for r, v, after in zip(rewards, values, [*values[1:], 0], strict=True)]
    returns = [sum(r * gamma**k for k, r in enumerate(rewards[t:])) for t in range(len(row))]
    assert GAE(gamma, 0)(rollout).advantages[0].tolist() == pytest.approx(td, abs=1e-4)
    for estimate in (GAE(gamma, 1)(rollout), MonteCarlo(gamma, "learned")(rollout)):
        assert estimate.returns[0].tolist() == pytest.approx(returns, abs=1e-3)
        assert_close(estimate.advantages, estimate.returns - rollout.values, atol=1e-4, rtol=0)
    assert MonteCarlo(gamma, "none")(rollout).advantages[0].tolist() == pytest.approx(returns, abs=1e-3)


def test_the_mean_baseline_is_the_mean_return_of_the_other_rows_that_count():
    rollout = make_rollout(
        [[1, 2], [6, 9], [50, 50]], mask=[[1, 1], [1, 0], [1, 1]], weights=torch.tensor([1.0, 1, 0])
    )
    advantages = MonteCarlo(1, "mean")(rollout).advantages
    assert advantages[0].tolist() == [3 - 6, 2 - 6] and advantages[1, 0] == 6 - 2.5


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(-9, 9), st.booleans()), min_size=1, max_size=12))
def test_group_estimators_compare_a_row_with_its_own_prompts_scored_rows(rows):
    ids, rewards, scored = (torch.tensor(column) for column in zip(*rows, strict=True))
    halves = torch.where(scored, rewards / 2, torch.nan)[:, None].repeat(1, 2)
    rollout = make_rollout(halves, prompt_ids=ids, weights=scored.float())
    rloo, grpo = LeaveOneOut(1)(rollout).advantages, Standardised(1)(rollout).advantages
    for index in scored.nonzero()[:, 0].tolist():
        own = rows[index][1]
        others = [row[1] for at, row in enumerate(rows) if row[0] == ids[index] and row[2] and at != index]
        group = [own, *others]
        expected = (own - fmean(others), (own - fmean(group)) / (stdev(group) + 1e-4)) if others else (0, 0)
        for found, value in zip((rloo, grpo), expected, strict=True):
            assert found[index].tolist() == pytest.approx([value] * 2, abs=1e-5)


def test_a_group_of_equal_large_rewards_has_no_advantage():
    rollout = make_rollout([[1234.567]] * 7, prompt_ids=torch.zeros(7, dtype=torch.long))
    assert Standardised(1)(rollout).advantages.abs().max() < 1e-6


def test_whitening_uses_only_cells_with_weight():
    whitened = whiten(torch.tensor([[1.0, 5.0, torch.nan]]), torch.tensor([[1.0, 1.0, 0.0]]))
    assert_close(whitened, torch.tensor([[-1.0, 1.0, 0.0]]))


@pytest.mark.parametrize("values", [[[3.0]], [[2.0, 2.0], [2.0, 2.0]]])
def test_one_sample_or_equal_rewards_whiten_to_zero(values):
    values = torch.tensor(values)
    assert_close(whiten(values, torch.ones_like(values)), torch.zeros_like(values))


def test_explained_variance():
    targets = torch.tensor([0.0, 4.0])
    assert explained_variance(torch.tensor([1.0, 3.0]), targets, torch.ones(2)) == pytest.approx(0.75)


def test_a_stray_dimension_is_an_error():
    with pytest.raises(ValueError, match=r"values has shape \(1, 2, 1\)"):
        make_rollout([[1, 2]], values=torch.zeros(1, 2, 1))
