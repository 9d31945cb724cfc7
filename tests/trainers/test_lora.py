"""LoRA for the policy, against peft and plain transformers."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import rlhf
from rlhf import UserError
from tests import tiny

IDS = torch.tensor([[5, 60, 7, 90, 11]])
load = AutoModelForCausalLM.from_pretrained


def assert_reference_is(trainer, model):
    rollout, _ = trainer.collector.collect(list(trainer.prompts.train), [0])
    for row, (prompt, completion) in enumerate(
        zip(rollout.data.prompts, rollout.data.completions, strict=True)
    ):
        expected = tiny.plain_log_prob(model, prompt, completion)
        assert_close(rollout.reference_log_prob[row, : len(completion)], expected, atol=1e-4, rtol=0)


@pytest.fixture
def adapter(tmp_path, chat_model):
    config = LoraConfig(task_type="CAUSAL_LM", r=3, lora_dropout=0.5, init_lora_weights=False)
    get_peft_model(load(chat_model), config).save_pretrained(tmp_path / "adapter")
    return str(tmp_path / "adapter")


@pytest.mark.parametrize("model", ["base_model", "chat_model"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_it_learns_and_the_adapter_on_its_base_is_the_saved_model(request, policy_recipe, model, precision):
    base = request.getfixturevalue(model)
    changes = {"optimizer.lr": 2e-2, "rewards.0.function": tiny.vowel_share, "steps": 30, "batch_size": 24}
    run = rlhf.train(policy_recipe, changes, model=base, lora={"rank": 4}, precision=precision)
    assert run.metrics[0]["reward"] < 0.25 and run.metrics[-1]["reward"] > 0.5
    adapted = PeftModel.from_pretrained(load(base), run.path / "adapter").eval()
    assert_close(load(run.model)(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)


def test_policy_reference_and_critic_share_one_base_which_stays_the_reference(policy_recipe, base_model):
    trainer = rlhf.trainer(policy_recipe, {"optimizer.lr": 1e-2}, lora={"rank": 2}, critic="separate")
    trainer.step()
    assert trainer.step()["reference_kl"] != 0
    assert_reference_is(trainer, load(base_model))
    policy, collector = trainer.learner.policy, trainer.collector
    held = {
        own.data_ptr(): own.numel()
        for part in (policy.model, policy.critic, collector.reference)
        for own in part.parameters()
    }
    assert sum(held.values()) < 1.25 * load(base_model).num_parameters()


@pytest.mark.parametrize("lora", [None, {}], ids=["merged", "continued"])
def test_starting_from_an_adapter_the_reference_is_the_adapted_model(
    policy_recipe, chat_model, adapter, lora
):
    start = PeftModel.from_pretrained(load(chat_model), adapter).eval()
    trainer = rlhf.trainer(policy_recipe, model=adapter, lora=lora)
    assert trainer.step()["reference_kl"] == pytest.approx(0, abs=1e-4)
    assert_reference_is(trainer, start)
    run = rlhf.train(policy_recipe, {"optimizer.lr": 0}, model=adapter, lora=lora)
    assert_close(load(run.model)(IDS).logits, start(IDS).logits, atol=1e-4, rtol=0)
    if lora is not None:
        assert_close(
            *(load_file(f"{folder}/adapter_model.safetensors") for folder in (run.path / "adapter", adapter))
        )


def test_an_adapters_rank_cannot_change(policy_recipe, adapter):
    with pytest.raises(UserError, match="keeps its rank of 3"):
        rlhf.trainer(policy_recipe, model=adapter, lora={"rank": 8})


def test_a_critic_from_the_reward_model_gets_adapters_too(policy_recipe, chat_model, chat_reward_model):
    keys = {
        "model": chat_model,
        "rewards": [{"model": chat_reward_model}],
        "critic": "separate",
        "critic_init": "reward",
    }
    trainer = rlhf.trainer(policy_recipe, lora={"rank": 2}, **keys)
    assert {name for name in trainer.optimizer.trainable if "lora_" not in name} == {
        "critic.weight",
        "critic.bias",
    }
    assert trainer.step()["reward"] == rlhf.trainer(policy_recipe, **keys).step()["reward"]


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_that_added_tokens_keeps_their_embeddings(policy_recipe, chat_model, tmp_path):
    def grown():
        model = load(chat_model)
        model.resize_token_embeddings(tiny.VOCABULARY + 1, mean_resizing=False)
        return model

    get_peft_model(grown(), LoraConfig(task_type="CAUSAL_LM", r=2)).save_pretrained(tmp_path / "sft")
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "sft")
    run = rlhf.train(policy_recipe, model=tmp_path / "sft", lora={})
    adapted = PeftModel.from_pretrained(grown(), run.path / "adapter").eval()
    assert_close(adapted(IDS).logits, load(run.model)(IDS).logits, atol=1e-4, rtol=0)
