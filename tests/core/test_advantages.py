import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rlhf.core.advantages import GAE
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
