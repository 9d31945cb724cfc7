"""The GPU path's logic, run on the CPU with stand-ins for its two CUDA calls."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from rlhf.core.token_budget import TokenBudget
from rlhf.models import attention, varlen_attention
from rlhf.models.backbone import Backbone
from rlhf.rollouts import engine
from rlhf.rollouts.engine import DecodeLoop, SyncSettings
from tests.models.test_fast_path import EPISODES, assert_same_outputs_and_gradients
from tests.tiny import checked, make_model, streams

STOPS, UNIFORMS = list(range(100, 125)), streams([1], range(6), 24)


def sample(model):
    return DecodeLoop(model, STOPS, TokenBudget(512)).sample(EPISODES.prompts, UNIFORMS)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_a_recorded_step_replays_to_the_same_completions(monkeypatch, capsys, family):
    """Like a CUDA graph, a trace keeps operations and tensors, no Python, and refuses to read a value."""
    model, replays = checked(make_model(family, pad_token_id=None)), []
    expected = sample(model)

    def record(step):
        trace = make_fx(step)()
        return lambda: replays.append(None) or trace()

    monkeypatch.setitem(
        engine.SYNC_SETTINGS, "cpu", SyncSettings(interval=4, drop_at=0.25, column_step=16, record=record)
    )
    found = sample(model)
    assert found.ids == expected.ids and len(replays) >= max(map(len, found.ids)) - 1
    for row, ids in enumerate(found.ids):
        assert_close(found.log_prob[row, : len(ids)], expected.log_prob[row, : len(ids)], atol=1e-5, rtol=0)
    assert "is not used" not in capsys.readouterr().err


@pytest.mark.parametrize("record", [lambda step: lambda: -step(), lambda step: 1 / 0], ids=["wrong", "fails"])
def test_a_recording_that_fails_its_check_is_not_used(monkeypatch, capsys, record):
    model = checked(make_model())
    expected = sample(model)
    monkeypatch.setitem(engine.SYNC_SETTINGS, "cpu", SyncSettings(4, 0.25, 16, record))
    assert sample(model).ids == expected.ids
    assert capsys.readouterr().err.count("Replaying the decode step is not used") == 1


def flash_attention(query, key, value, query_starts, key_starts, *_, scale, window_size, from_end=True, **__):
    """As FlashAttention 2 defines it: a sequence's last query lines up with its last key."""
    outputs = []
    split = [
        cells.split(starts.diff().tolist())
        for cells, starts in [(query, query_starts), (key, key_starts), (value, key_starts)]
    ]
    for own, *seen in zip(*split, strict=True):
        keys, values = (cells.repeat_interleave(own.shape[1] // cells.shape[1], dim=1) for cells in seen)
        back = torch.arange(len(own))[:, None] + from_end * (len(keys) - len(own)) - torch.arange(len(keys))
        hidden = (back < 0) | ((back > window_size[0]) & (window_size[0] >= 0))
        scores = (torch.einsum("qhd,khd->hqk", own, keys) * scale).masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
    return torch.cat(outputs)


@pytest.mark.parametrize("from_end", [True, False], ids=["sound", "misaligned"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_variable_length_attention_is_right_or_is_not_used(monkeypatch, capsys, family, from_end):
    model = checked(make_model(family), temperature=0.7)
    monkeypatch.setattr(varlen_attention, "_WORKS", {})
    monkeypatch.setattr(
        varlen_attention,
        "varlen_attn",
        lambda *given, **options: flash_attention(*given, **options, from_end=from_end),
    )
    monkeypatch.setattr(
        Backbone, "attention_over", lambda self, tree: varlen_attention.VarlenAttention(tree, self.device)
    )
    assert_same_outputs_and_gradients(model, make_model(family))
    assert list(varlen_attention._WORKS.values()) == [from_end]
    assert ("Variable-length attention is not used" in capsys.readouterr().err) != from_end


def test_the_fused_kernels_form_of_attention_gives_the_same_numbers(monkeypatch):
    monkeypatch.setattr(attention, "_by_products", attention._by_kernel)
    model = checked(make_model(), temperature=0.7)
    assert model.owns_decode_loop
    assert_same_outputs_and_gradients(model, make_model())
