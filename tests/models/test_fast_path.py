"""Packing, the chunked head and the decode loop, against each family's own forward pass."""

import copy

import pytest
import torch
from torch.testing import assert_close

from rlhf import UserError
from rlhf.core.token_budget import TokenBudget
from rlhf.models import attention
from rlhf.models.language_model import TokenBatch
from rlhf.rollouts.engine import DecodeLoop, PlainSampler
from tests.tiny import PACKED_FAMILIES, PLAIN_FAMILIES, checked, make_model, plain_log_prob, streams

SYSTEM = [9, 8, 7, 30, 31, 32, 33]
# Shared prefixes, a repeated row, a row that is a prefix of another, and lengths past the sliding windows.
EPISODES = TokenBatch(
    prompts=[[*SYSTEM, 11, 12], [*SYSTEM, 11, 12], [*SYSTEM, 13], [40], SYSTEM, [*SYSTEM, 11, 12]],
    completions=[[20, 21, 22, 1], [20, 23], list(range(50, 62)), [41], [11, 12, 20], [20, 23]],
)
ALL_FAMILIES = PACKED_FAMILIES + PLAIN_FAMILIES


def assert_same_outputs_and_gradients(model, plain):
    rows = zip(EPISODES.prompts, EPISODES.completions, strict=True)
    expected = torch.cat([plain_log_prob(plain, *row, temperature=0.7) for row in rows])
    found = model.log_prob(EPISODES)
    assert_close(found, expected, atol=2e-5, rtol=1e-5)

    upstream = torch.linspace(-1, 1, len(found), device=found.device)
    found.backward(upstream)
    expected.backward(upstream)
    gradients = [{name: p.grad for name, p in side.named_parameters()} for side in (model.model, plain)]
    assert_close(*gradients, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_outputs_and_gradients_match_the_plain_pass(family):
    plain = make_model(family)
    model = checked(copy.deepcopy(plain), temperature=0.7)
    assert model.chunks_head
    assert model.backbone.packed == model.owns_decode_loop == (family in PACKED_FAMILIES)
    assert_same_outputs_and_gradients(model, plain)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_the_distribution_sampled_is_the_distribution_scored(family):
    plain = make_model(family)
    stops = list(range(100, 125))
    model = checked(copy.deepcopy(plain), temperature=0.7)
    sampler = (DecodeLoop if model.owns_decode_loop else PlainSampler)(model, stops, TokenBudget(12))
    completions = sampler.sample(EPISODES.prompts, streams([1], range(6), 12))
    assert len({len(completion) for completion in completions.ids}) > 1
    for row, (prompt, completion) in enumerate(zip(EPISODES.prompts, completions.ids, strict=True)):
        expected = plain_log_prob(plain, prompt, completion, temperature=0.7)
        assert_close(completions.log_prob[row, : len(completion)], expected, atol=3e-5, rtol=1e-5)


def test_both_samplers_draw_the_same_completions():
    model, uniforms = checked(make_model()), streams([2], range(6), 10)
    stops = list(range(100, 130))
    own = DecodeLoop(model, stops, TokenBudget(512)).sample(EPISODES.prompts, uniforms)
    plain = PlainSampler(model, stops, TokenBudget(512)).sample(EPISODES.prompts, uniforms)
    assert (own.ids, own.finished) == (plain.ids, plain.finished)
    assert set(own.finished) == {True, False}


def test_a_head_that_the_check_cannot_reproduce_takes_the_plain_path(capsys):
    plain = make_model()
    plain.lm_head.register_forward_hook(lambda module, inputs, logits: logits.sin())
    model = checked(copy.deepcopy(plain), temperature=0.7)
    assert not (model.chunks_head or model.backbone.packed or model.owns_decode_loop)
    assert capsys.readouterr().err.count("takes the plain path") == 1
    assert_same_outputs_and_gradients(model, plain)


def test_a_backbone_that_mixes_tokens_outside_attention_is_not_packed(capsys):
    model = make_model()
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, states: states.cumsum(dim=1))
    assert not checked(model).backbone.packed
    assert "its numbers differ" in capsys.readouterr().err


@pytest.mark.parametrize(
    "changes",
    [
        {"sliding_window": 32},
        {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    ],
)
def test_what_the_probe_is_too_short_to_see_is_read_from_the_config(changes):
    assert checked(make_model(**changes), longest=32).backbone.packed
    assert not checked(make_model(**changes), longest=33).backbone.packed


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(UserError, match="not a causal language model"):
        checked(make_model("roberta"))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_long_texts_attend_in_parts_to_the_same_numbers(monkeypatch, family):
    monkeypatch.setattr(attention, "QUERIES_AT_A_TIME", 3)
    monkeypatch.setattr(attention, "MOST_KEYS_KEPT", 4)
    model = checked(make_model(family), temperature=0.7)
    assert model.owns_decode_loop
    assert_same_outputs_and_gradients(model, make_model(family))
