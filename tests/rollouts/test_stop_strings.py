"""Stop strings, against completions that were sampled without them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlhf
from rlhf.core.token_budget import TokenBudget
from rlhf.models.chat import Renderer
from rlhf.recipe.schema import ChatSettings
from rlhf.rollouts.engine import build_sampler
from rlhf.rollouts.sampler import StopStrings, random_streams
from tests import tiny

RENDERER, PROMPTS = Renderer(tiny.make_tokenizer(), ChatSettings()), [[5, 6, 7], [8], [9, 10]]
MODELS = {family: tiny.checked(tiny.make_model(family)) for family in ("llama", "bloom")}


def sample(family, strings):
    stops = StopStrings(RENDERER, strings)
    sampler = build_sampler(MODELS[family], [tiny.EOS], TokenBudget(512), stops)
    return stops.finish(PROMPTS, sampler.sample(PROMPTS, random_streams([0], range(3), 16)))


@pytest.mark.parametrize("family", MODELS)
@given(st.integers(0, 2), st.integers(0, 12), st.integers(1, 3))
def test_a_completion_ends_with_the_token_that_completes_its_stop_string(family, row, start, size):
    free, whole = sample(family, [])
    stop = whole[row].replace("\ufffd", "")[start : start + size] or "never"
    completions, texts = sample(family, [stop])
    assert texts == [text.partition(stop)[0] for text in whole]
    for ids, finished, uncut, text in zip(
        completions.ids, completions.finished, free.ids, whole, strict=True
    ):
        assert ids == uncut[: len(ids)]
        if stop in text:
            assert finished and stop in RENDERER.decode(ids) and stop not in RENDERER.decode(ids[:-1])


def test_training_and_eval_use_them(policy_recipe):
    run = rlhf.train(
        policy_recipe,
        {"generation.stop": list("abcdefghijklmnopqrstuvwxyz"), "generation.max_new_tokens": 99},
    )
    assert not any(
        letter.isascii() and letter.islower()
        for sample in run.lines("samples.jsonl")
        for letter in sample["completion"].replace("<bos>", "")
    )
    assert run.metrics[0]["finished"] == 1 and rlhf.evaluate(run.path)["after"]["length"]["mean"] < 25
