"""Continuous batching over the paged cache, against the plain forward pass."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

pytest.importorskip("triton")

from rlhf.core.token_budget import TokenBudget
from rlhf.kernels import paged_attention
from rlhf.models.memory import cache_bytes
from rlhf.rollouts import paged_cache
from rlhf.rollouts.engine import DecodeLoop, new_paged_cache
from tests.tiny import PACKED_FAMILIES, checked, make_model, plain_log_softmax, streams

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 8, 9, 10, 11], [5, 6, 12], [30]]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def small_grids(monkeypatch):
    """The interpreter runs a kernel's programs one by one."""
    monkeypatch.setattr(paged_cache, "BATCH_SIZES", (2, 3))
    monkeypatch.setattr(paged_attention, "MOST_SPLITS", 1)


def assert_samples_as_the_plain_pass(loop, plain, uniforms):
    batch = loop.sample(PROMPTS, uniforms)
    for row, (prompt, ids) in enumerate(zip(PROMPTS, batch.ids, strict=True)):
        log_p = plain_log_softmax(plain, prompt, ids).cpu()
        assert ids == (log_p.exp().cumsum(dim=1) <= uniforms[row, : len(ids), None]).sum(dim=1).tolist()
        assert_close(batch.log_prob[row, : len(ids)], log_p[range(len(ids)), ids], atol=1e-4, rtol=0)
        assert not set(ids[:-1]) & set(loop.stop_ids)
        assert ids[-1] in loop.stop_ids if batch.finished[row] else len(ids) == uniforms.shape[1]


def loop_for(plain, stop_ids=()):
    model = checked(plain)
    assert model.pages_cache
    return DecodeLoop(model, stop_ids, TokenBudget(512), None, new_paged_cache(plain.device, records=True))


@pytest.mark.parametrize("family", PACKED_FAMILIES if torch.cuda.is_available() else ["gemma2"])
def test_rows_that_join_and_leave_sample_as_the_plain_pass(gpu, family):
    loop = loop_for(make_model(family).to(gpu), range(100, 130))
    assert_samples_as_the_plain_pass(loop, make_model(family), streams([1], range(4), 6))


def test_a_row_that_is_preempted_goes_on_with_the_same_tokens(gpu, monkeypatch):
    plain = make_model(num_hidden_layers=1)
    loop, preempted = loop_for(make_model(num_hidden_layers=1).to(gpu)), []
    preempt, loop.paged_cache.interval = loop.paged_cache.preempt, 2
    loop.paged_cache.preempt = lambda steps: preempted.extend(rows := preempt(steps)) or rows
    monkeypatch.setattr(paged_cache, "HEADROOM", 1)
    monkeypatch.setattr(paged_cache, "cache_memory", lambda _: 16 * cache_bytes(plain.config, plain.dtype))
    assert_samples_as_the_plain_pass(loop, plain, streams([2], range(4), 7))
    assert preempted


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=30))
def test_the_pool_never_gives_out_a_slot_that_is_held_and_loses_none(steps):
    pool, rows = paged_cache.Pool(torch.zeros(0, 2), capacity=1000), []
    for count, forks in steps:
        if count == 0 and rows:
            pool.release(rows.pop(0))
            continue
        new = pool.take(count)
        assert len(set(new) - {0}.union(*rows)) == count
        rows.append(np.concatenate([rows[-1], new]) if forks and rows else new)
        pool.hold(rows[-1])
    assert pool.room == 1000 - len(set().union(*rows))


@needs_cuda
def test_graphs_are_recorded_once_and_follow_the_weights(gpu):
    loop, other = loop_for(make_model().to(gpu)), make_model(seed=1)
    loop.sample(PROMPTS, streams([0], range(4), 40))
    recorded = dict(loop.paged_cache.graphs.recorded)
    loop.model.model.load_state_dict(other.state_dict())
    assert_samples_as_the_plain_pass(loop, other, streams([3], range(4), 70))
    assert recorded and all(loop.paged_cache.graphs.recorded[size] is recorded[size] for size in recorded)


@needs_cuda
def test_a_model_that_synchronises_is_not_recorded(gpu, capsys):
    model = make_model().to(gpu)
    model.model.norm.register_forward_hook(lambda _, given, states: states + 0 * states.sum().item())
    assert_samples_as_the_plain_pass(loop_for(model), make_model(), streams([0], range(4), 6))
    assert capsys.readouterr().err.count("CUDA graphs are not used") == 1


@needs_cuda
def test_sixteen_steps_synchronise_five_times(gpu):
    loop, counts = loop_for(make_model().to(gpu)), []
    for steps in (17, 17, 33):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            loop.sample([list(range(100))], streams([0], [0], steps))
            torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("called a synchronizing" in str(warning.message) for warning in caught))
    assert counts[2] - counts[1] == 5
