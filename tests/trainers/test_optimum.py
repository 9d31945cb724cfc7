"""With a fixed KL penalty, training must end at π_ref·exp(r/β). Here every completion can be listed."""

import itertools

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import rlhf
from tests import tiny

WORDS, EOS, LONGEST, BETA = ["a", "<eos>", "b"], tiny.EOS, 3, 0.4
COMPLETIONS = [
    [*start, last]
    for length in range(LONGEST)
    for start in itertools.product([0, 2], repeat=length)
    for last in ([EOS] if length < LONGEST - 1 else range(3))
]


def reward(ids):
    """It depends on the order and on the length, so that a slip in credit or weighting shows."""
    return 1.0 * (ids[:2] == [0, 2]) + 0.5 * (ids[-1] == EOS) - 0.3 * ids.count(2) + 0.2 * len(ids)


@torch.no_grad()
def distribution(model):
    return torch.stack([tiny.plain_log_prob(model, [0], ids).sum() for ids in COMPLETIONS]).exp()


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three-words")
    core = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(WORDS)}, "a"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(folder)
    tiny.make_model(
        "gpt2", vocab_size=3, num_hidden_layers=1, max_position_embeddings=6, pad_token_id=None
    ).save_pretrained(folder)
    return {
        "task": "policy",
        "model": str(folder),
        "data": {"train": tiny.write_rows(folder / "prompts.jsonl", [{"prompt": "a"}])},
        "rewards": [{"function": lambda completion_ids: list(map(reward, completion_ids))}],
        "reference_kl": {"coefficient": BETA},
        "generation": {"max_new_tokens": LONGEST},
        "optimizer": {"lr": 3e-3, "value_head_lr": 1e-2},
        "precision": "fp32",
        "steps": 150,
        "batch_size": 64,
    }


@pytest.mark.parametrize("name", ["reinforce", "a2c", "ppo-clip", "ppo-penalty", "rloo"])
def test_the_policy_ends_at_the_reference_tilted_by_the_reward(recipe, name, tmp_path):
    reference = distribution(AutoModelForCausalLM.from_pretrained(recipe["model"]))
    optimum = (reference.log() + torch.tensor([reward(ids) for ids in COMPLETIONS]) / BETA).softmax(0)
    assert reference.sum() == pytest.approx(1) and (reference - optimum).abs().sum() / 2 > 0.25

    trainer = rlhf.trainer(recipe, {"algorithm.name": name})
    for _ in range(trainer.steps):
        trainer.step()
    trainer.save(tmp_path)
    distance = (distribution(AutoModelForCausalLM.from_pretrained(tmp_path)) - optimum).abs().sum() / 2
    print(f"total variation {distance:.4f}")
    assert distance < 0.03
