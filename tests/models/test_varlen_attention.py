"""A GPU's forms of attention over a prefix tree, run on the CPU with a stand-in for FlashAttention."""

import pytest
import torch

from rlhf.models import attention, varlen_attention
from rlhf.models.backbone import Backbone
from tests.models.test_fast_path import assert_same_outputs_and_gradients
from tests.tiny import checked, make_model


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
