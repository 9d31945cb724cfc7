from functools import partial

import pytest
import torch
from torch.testing import assert_close

from rlhf.core.token_budget import TokenBudget
from rlhf.models import memory
from rlhf.models.chat import Renderer
from rlhf.models.language_model import TokenBatch
from rlhf.models.placement import Placement
from rlhf.recipe.schema import ChatSettings
from rlhf.rollouts.engine import DecodeLoop, Engine, PlainSampler
from rlhf.rollouts.sampler import Request, StopCriteria, draw
from tests.tiny import checked, make_model, make_tokenizer, plain_log_prob, plain_log_softmax, streams

PROMPTS = [[5, 6, 7], [8], [5, 6, 9, 10, 11, 12], [5, 6, 7], [30, 31]]
SAMPLERS = {
    "own": partial(DecodeLoop, budget=TokenBudget(512)),
    "plain": partial(PlainSampler, budget=TokenBudget(512)),
}


def test_each_token_takes_a_share_of_the_unit_interval_equal_to_its_probability():
    logits = torch.tensor([0.0, 0.2, 0.0, 0.5, 0.3, 0.0]).log().expand(1000, -1)
    tokens, log_prob = draw(logits, (torch.arange(1000) + 0.5) / 1000)
    assert tokens.bincount(minlength=6).tolist() == [0, 200, 0, 500, 300, 0]
    assert_close(log_prob, logits[0, tokens])
    assert draw(logits[:2], torch.tensor([0, 1 - 2**-24]))[0].tolist() == [1, 4]


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_checkpoints_generation_settings_do_not_shape_samples(kind):
    model = make_model()
    model.generation_config.update(
        do_sample=True,
        top_k=2,
        top_p=0.1,
        temperature=0.1,
        repetition_penalty=9.0,
        suppress_tokens=[*range(99)],
    )
    uniforms = streams([0], range(5), 4)
    completions = SAMPLERS[kind](checked(model, temperature=1.3), []).sample(PROMPTS, uniforms)
    for prompt, completion, row in zip(PROMPTS, completions.ids, uniforms, strict=True):
        cumulative = plain_log_softmax(make_model(), prompt, completion, temperature=1.3).exp().cumsum(dim=1)
        assert completion == (cumulative <= row[:, None]).sum(dim=1).tolist()


@pytest.mark.parametrize("kind", SAMPLERS)
def test_every_stop_id_ends_a_completion_and_a_cut_off_one_stays_as_sampled(kind):
    model, uniforms = checked(make_model()), streams([0], range(5), 6)
    free = SAMPLERS[kind](model, []).sample(PROMPTS, uniforms).ids
    stopped = SAMPLERS[kind](model, [free[0][2], free[1][0], free[3][5]]).sample(PROMPTS, uniforms)
    assert stopped.ids == [free[0][:3], free[1][:1], free[2], free[3], free[4]]
    assert stopped.finished == [True, True, False, True, False]


def test_a_completion_depends_on_its_own_stream_and_not_on_the_batch(monkeypatch):
    sampler = DecodeLoop(checked(make_model("gpt2")), list(range(100, 130)), TokenBudget(512))
    together = sampler.sample(PROMPTS, streams([7], range(5), 9)).ids
    alone = [sampler.sample([PROMPTS[row]], streams([7], [row], 9)).ids[0] for row in range(5)]
    monkeypatch.setattr(memory, "MAX_DECODE_ROWS", 2)
    in_batches = sampler.sample(PROMPTS, streams([7], range(5), 9)).ids
    assert together == alone == in_batches
    assert together[0] != together[3]  # The same prompt, in another place.


@pytest.mark.parametrize("kind", SAMPLERS)
def test_in_bf16_sampler_and_learner_agree_although_the_logits_share_a_large_offset(kind):
    model = checked(make_model("gpt2", tie_word_embeddings=False))
    model.model.transformer.ln_f.weight.data[0], model.model.transformer.ln_f.bias.data[0] = 0, 100
    model.model.lm_head.weight.data[:, 0] = -1
    Placement(torch.device("cpu"), torch.bfloat16).frozen(model, model.backbone.layers)
    completions = SAMPLERS[kind](model, []).sample(PROMPTS, streams([0], range(5), 8))
    scored = model.log_prob(TokenBatch(PROMPTS, completions.ids))
    assert (completions.log_prob.flatten() - scored).abs().mean() < 0.02  # Uncentred, bf16 steps by 0.5 here.


@pytest.mark.parametrize("vocabulary", [512, 1000])
def test_drawing_by_blocks_picks_the_token_that_a_running_sum_does(vocabulary):
    random = torch.Generator().manual_seed(0)
    logits, uniforms = 3 * torch.randn(300, vocabulary, generator=random), torch.rand(300, generator=random)
    logits[:, 200:600] = logits[:, -3:] = -torch.inf
    uniforms[:2] = torch.tensor([0, 1 - 2**-24])
    cumulative = logits.double().softmax(dim=1).cumsum(dim=1)
    tokens, log_prob = draw(logits, uniforms)
    assert torch.equal(tokens[2:], (cumulative <= uniforms[:, None]).sum(dim=1)[2:])
    assert log_prob.isfinite().all()


def test_each_request_has_its_own_limit_and_the_version_of_the_weights_that_sampled_it():
    first, second = (checked(make_model(seed=seed)) for seed in (0, 1))
    stops = StopCriteria(Renderer(make_tokenizer(), ChatSettings()), [])
    engine, requests = Engine(first, stops, TokenBudget(512)), [Request([5, 6], 2, [0]), Request([8], 5, [1])]
    for version, model in enumerate([first, second]):
        engine.update_weights(model, version)
        for request, found in zip(requests, engine.generate(requests), strict=True):
            assert (len(found.ids), found.finish_reason) == (request.max_new_tokens, "length")
            expected = plain_log_prob(make_model(seed=version), request.prompt_ids, found.ids)
            assert found.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
            assert found.policy_version == version
