"""Stop strings, against completions that were sampled without them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlhf
from rlhf.core.token_budget import TokenBudget
from rlhf.models.chat import Renderer
from rlhf.recipe.schema import ChatSettings
from rlhf.rollouts.engine import Engine
from rlhf.rollouts.sampler import Request, StopCriteria
from tests import tiny

RENDERER, PROMPTS = Renderer(tiny.make_tokenizer(), ChatSettings()), [[5, 6, 7], [8], [9, 10]]
MODELS = {family: tiny.checked(tiny.make_model(family)) for family in ("llama", "bloom")}


def sample(family, strings):
    stops = StopCriteria(RENDERER, [tiny.EOS], strings)
    engine = Engine(MODELS[family], stops, TokenBudget(512))
    found = engine.generate([Request(prompt, 16, [0, row]) for row, prompt in enumerate(PROMPTS)])
    return found, [stops.text(prompt, own.ids) for prompt, own in zip(PROMPTS, found, strict=True)]


@pytest.mark.parametrize("family", MODELS)
@given(st.integers(0, 2), st.integers(0, 12), st.integers(1, 3))
def test_a_completion_ends_with_the_token_that_completes_its_stop_string(family, row, start, size):
    free, whole = sample(family, [])
    stop = whole[row].replace("\ufffd", "")[start : start + size] or "never"
    completions, texts = sample(family, [stop])
    assert texts == [text.partition(stop)[0] for text in whole]
    for own, uncut, text in zip(completions, free, whole, strict=True):
        assert own.ids == uncut.ids[: len(own.ids)]
        if stop in text:
            assert own.finish_reason == "stop"
            assert stop in RENDERER.decode(own.ids) and stop not in RENDERER.decode(own.ids[:-1])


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
