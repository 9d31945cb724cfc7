from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rlhf.data.rows import Pair
from rlhf.rewards.bradley_terry import calibration_error, fit_temperature
from rlhf.rewards.losses import platt_scaling
from rlhf.rewards.report_card import accuracy_interval, concordance, measure


@pytest.mark.parametrize("temperature", [0.5, 3])
def test_calibration_recovers_the_temperature_that_made_the_labels(temperature):
    torch.manual_seed(0)
    differences = 2 * temperature * torch.randn(20_000)
    leads = torch.where(torch.rand(20_000) < (differences / temperature).sigmoid(), differences, -differences)
    found, _ = fit_temperature(leads)
    assert found == pytest.approx(temperature, rel=0.05)
    assert calibration_error(leads / found) < 0.015 < calibration_error(leads) / 3


def test_a_few_pairs_without_a_mistake_do_not_give_certainty():
    found, _ = fit_temperature(torch.full((18,), 5.0))
    assert torch.tensor(5 / found).sigmoid() == pytest.approx(19 / 20, abs=0.002)


def test_for_independent_pairs_the_interval_is_wilsons():
    expected = stats.binomtest(400, 500).proportion_ci(method="wilson")
    assert accuracy_interval(np.arange(500) < 400, np.arange(500)) == pytest.approx(list(expected), abs=2e-4)


def test_the_interval_covers_the_truth_when_prompts_differ():
    random, prompts = np.random.default_rng(0), np.repeat(np.arange(6), 200)
    covered = 0
    for _ in range(300):
        low, high = accuracy_interval(random.random(1200) < random.beta(16, 4, 6)[prompts], prompts)
        covered += low <= 0.8 <= high
    assert 0.91 <= covered / 300 <= 0.99


def test_the_length_figures():
    completions = [("aaa", "a"), ("bb", "bbbb"), ("c", "ccccc"), ("dd", "ee")]
    scores = torch.tensor([[3.0, 1], [2, 4], [9, 5], [0, -1]])
    found = measure([Pair("q", *pair, "here") for pair in completions], scores, 1)
    assert (found["accuracy"], found["length_baseline"]) == (0.75, 1.5 / 4)
    assert (found["shorter_won_accuracy"], found["shorter_won_pairs"]) == (0.5, 2)
    ranks = np.corrcoef([6, 1.5, 4, 7, 1.5, 8, 4, 4], [5, 3, 4, 6, 8, 7, 2, 1])
    assert found["length_correlation"] == pytest.approx(ranks[0, 1])


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3)), min_size=2, max_size=12))
def test_concordance_is_the_share_of_rightly_ordered_pairs(rows):
    outcomes = [(np.sign(a - b) + 1) / 2 for (a, high), (b, low) in permutations(rows, 2) if high > low]
    assert concordance(*np.array(rows).T) == (pytest.approx(np.mean(outcomes)) if outcomes else None)


def test_platt_scaling_recovers_the_line_that_made_the_thumbs():
    torch.manual_seed(0)
    scores = 4 * torch.randn(20_000)
    found = platt_scaling(scores, (torch.rand(20_000) < ((scores + 3) / 2).sigmoid()).float())
    assert (found.temperature, found.offset) == pytest.approx((2, -3), rel=0.05)
