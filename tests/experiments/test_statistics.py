"""The tests name a false winner no more often than they say, and find a real one."""

import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.experiments.statistics import interquartile_mean, interval, pair_tests
from scripts.false_winners import SHAPES, false_winner_rate


@pytest.fixture(autouse=True, scope="module")
def quick_garbage_collection():
    """statsmodels collects garbage in each correction, which is slow once transformers is loaded."""
    gc.freeze()
    yield
    gc.unfreeze()


def by_seed(*values):
    return dict(enumerate(values))


def test_the_interval_is_students():
    found = interval([1, 2, 3, np.nan])
    assert (found["mean"], found["high"]) == (2, pytest.approx(2 + 4.3027 / 3**0.5, abs=1e-3))
    assert interval([5]) == {"mean": 5, "low": None, "high": None} and interval([None]) is None


def test_the_interquartile_mean_waits_for_ten_seeds_and_ignores_an_outlier():
    assert interquartile_mean(list(range(9))) is None
    found = interquartile_mean([*range(1, 12), 1000])
    assert found["low"] < found["mean"] == 6.5 < found["high"]


def test_pairing_finds_a_steady_lead_under_noise_that_the_seeds_share():
    first = by_seed(10.9, 51.0, 91.1)
    (paired,) = pair_tests({"final": {"a": first, "b": by_seed(10, 50, 90)}})
    (apart,) = pair_tests({"final": {"a": first, "b": {7: 10, 8: 50, 9: 90}}})
    t = 1 / (0.1 / 3**0.5)
    assert paired["p"] == pytest.approx(1 - t / (2 + t**2) ** 0.5)  # Student's, with 2 degrees of freedom.
    assert (paired["winner"], apart["winner"], apart["paired"]) == ("a", None, False)


def test_holms_correction_spans_all_pairs_and_measures():
    arms = {"a": by_seed(5, 6.2, 7.1), "b": by_seed(4, 5, 6.2), "c": by_seed(4.5, 4, 8)}
    tests = sorted(
        pair_tests({"one": arms, "two": {"a": arms["c"], "b": arms["b"]}}), key=lambda test: test["p"]
    )
    expected = np.minimum(
        np.maximum.accumulate([(4 - rank) * test["p"] for rank, test in enumerate(tests)]), 1
    )
    assert [test["corrected_p"] for test in tests] == pytest.approx(expected)


def test_results_at_a_ceiling_tie_and_one_seed_is_not_tested():
    arms = {"a": by_seed(500, 500, 500), "b": by_seed(500, 500, 500), "c": by_seed(1)}
    assert [(test["p"], test["winner"]) for test in pair_tests({"final": arms})] == [(1, None)]


@given(st.lists(st.tuples(*[st.integers(-50, 50)] * 2), min_size=2, max_size=6), st.integers(-999, 999))
def test_order_and_offset_do_not_change_a_test(rows, offset):
    first, second = (np.array(side, float) for side in zip(*rows, strict=True))
    (one,) = pair_tests({"final": {"a": by_seed(*first), "b": by_seed(*second)}})
    (other,) = pair_tests({"final": {"b": by_seed(*second + offset), "a": by_seed(*first + offset)}})
    assert one["p"] == pytest.approx(other["p"]) and one["winner"] == other["winner"]


@pytest.mark.parametrize("shape", SHAPES)
def test_among_equals_at_three_seeds_a_winner_is_rare(shape):
    trials = 300
    rate = false_winner_rate(shape, variants=5, seeds=3, trials=trials)
    assert rate <= 0.05 + 2 * (0.05 * 0.95 / trials) ** 0.5
