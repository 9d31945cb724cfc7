"""QLoRA, against transformers' and peft's own 4-bit models."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
)

import rlhf
from rlhf import UserError
from rlhf.models.language_model import TokenBatch
from rlhf.models.quantization import Linear4bit, import_bitsandbytes
from tests import tiny
from tests.models.test_multimodal import save_multimodal

pytestmark = [
    pytest.mark.skipif(import_bitsandbytes() is None, reason="bitsandbytes is not installed"),
    pytest.mark.filterwarnings("ignore:inner dimension", "ignore:fan_in_fan_out"),
]
QLORA = {"lora": {"rank": 4}, "quantization": "4bit"}
PROMPT, COMPLETION = [5, 60, 7], [90, 11, 70, 74]


def in_4bit(name, auto_class=AutoModelForCausalLM, **options):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    model = auto_class.from_pretrained(name, quantization_config=config, device_map={"": "cpu"})
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # That kernel computes in bf16.
    return model


def quantized_scorer(recipe, name):
    trainer = rlhf.trainer(recipe, rewards=[{"model": name, "quantization": "4bit", "name": "own"}])
    return trainer._reward.parts["own"].source.members[0].scorer


@torch.no_grad()
def assert_same_log_prob(ours, plain, atol):
    found = ours.log_prob(TokenBatch([PROMPT], [COMPLETION])).cpu()
    assert_close(found, tiny.plain_log_prob(plain, PROMPT, COMPLETION), atol=atol, rtol=0)


@pytest.mark.parametrize("model", ["base_model", "chat_model"])
def test_it_learns_on_the_fast_path_and_what_is_saved_keeps_it(request, policy_recipe, tmp_path, model):
    base = request.getfixturevalue(model)
    changes = {"optimizer.lr": 2e-2, "rewards.0.function": tiny.vowel_share, "steps": 24, "batch_size": 24}
    trainer = rlhf.trainer(policy_recipe | QLORA, changes, model=base)
    rewards, policy = [trainer.step()["reward"] for _ in range(24)], trainer.policy.model
    assert policy.owns_decode_loop and rewards[0] < 0.25 and max(rewards) > 0.5
    trainer.save(saved := tmp_path / "saved")
    assert_same_log_prob(trainer.collector.reference, in_4bit(base), 1e-4)
    assert_same_log_prob(policy, PeftModel.from_pretrained(in_4bit(base), saved / "adapter").eval(), 1e-4)
    assert_same_log_prob(policy, AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32), 0.1)
    assert {tensor.dtype for tensor in load_file(saved / "model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize(("task", "precision"), [("sft", "bf16"), ("dpo", "fp16"), ("reward", "bf16")])
def test_the_other_tasks_learn(reward_recipe, task, precision):
    trainer = rlhf.trainer(
        reward_recipe | QLORA, {"optimizer.lr": 1e-2}, task=task, precision=precision, steps=8
    )
    losses = [trainer.step()["loss"] for _ in range(8)]
    assert losses[-1] < 0.9 * losses[0]
    assert sum(isinstance(module, Linear4bit) for module in trainer.model.modules()) == 2 * 7


def test_a_reference_and_a_critic_share_the_4_bit_weights(policy_recipe):
    trainer = rlhf.trainer(
        policy_recipe | QLORA, critic="separate", activation_checkpointing=True, freeze=0.5
    )
    assert trainer.step()["grad_norm"] > 0
    parts = torch.nn.ModuleList([trainer.policy.model, trainer.policy.critic, trainer.collector.reference])
    layers = [module.packed.codes for module in parts.modules() if isinstance(module, Linear4bit)]
    assert len(layers) == 3 * len({codes.data_ptr() for codes in layers}) == 3 * 2 * 4
    assert sum(codes.nbytes for codes in layers) == 3 * (2 * 12 * 32 * 32) // 2


@pytest.mark.parametrize("model", ["base_model", "chat_model"])
def test_a_checkpoint_that_is_already_in_4_bits(request, policy_recipe, tmp_path, model):
    start = in_4bit(request.getfixturevalue(model), bnb_4bit_use_double_quant=True)
    start.save_pretrained(name := tmp_path / "4bit")
    tiny.make_tokenizer().save_pretrained(name)
    with pytest.raises(UserError, match="only be trained with lora"):
        rlhf.trainer(policy_recipe, model=name)
    trainer = rlhf.trainer(policy_recipe, {"optimizer.lr": 2e-2}, model=name, lora={"rank": 2}, freeze=0.5)
    assert not any(".0." in name for name in trainer.optimizer.trainable)
    trainer.step()
    trainer.save(saved := tmp_path / "saved")
    policy = trainer.policy.model
    assert_same_log_prob(policy, PeftModel.from_pretrained(start, saved / "adapter").eval(), 1e-4)
    assert_same_log_prob(policy, AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32), 0.1)
    again = rlhf.trainer(policy_recipe, model=saved / "adapter", lora={})
    assert_same_log_prob(again.policy.model, start, 1e-4)


@pytest.mark.parametrize("model", ["chat_model", "encoder_model"])
def test_a_reward_model_in_4_bits_keeps_what_qlora_taught_it(request, policy_recipe, reward_recipe, model):
    trainer = rlhf.trainer(reward_recipe | QLORA, model=request.getfixturevalue(model))
    trainer.step()
    trainer.save(reward_recipe["output"])
    scorer = quantized_scorer(policy_recipe, reward_recipe["output"])
    texts = [PROMPT, COMPLETION]
    assert scorer.shares_prefixes == trainer.scorer.shares_prefixes
    assert_close(scorer.score_all(texts), trainer.scorer.score_all(texts), atol=1e-5, rtol=0)


def test_a_frozen_reward_model_scores_as_transformers_does_in_4_bits(policy_recipe, chat_reward_model):
    scorer = quantized_scorer(policy_recipe, chat_reward_model)
    expected = in_4bit(chat_reward_model, AutoModelForSequenceClassification)(torch.tensor([PROMPT])).logits
    assert_close(scorer.score_all([PROMPT]).cpu(), expected[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quantization": "4bit"}, "needs lora"),
        (QLORA | {"sharding": "fsdp"}, "cannot be sharded"),
        ({"rewards": [{"function": tiny.mean_id, "quantization": "4bit"}]}, "only for a model"),
    ],
)
def test_what_cannot_be_quantized_is_refused(policy_recipe, keys, message):
    with pytest.raises(UserError, match=message):
        rlhf.load_recipe(policy_recipe | keys)


def test_it_resumes_and_is_evaluated_on_its_4_bit_base(policy_recipe, tmp_path, capsys):
    recipe = policy_recipe | QLORA | {"optimizer": {"lr": 1e-2, "schedule": "constant"}}
    rlhf.train(recipe, steps=1)
    runs = rlhf.train(recipe), rlhf.train(recipe, output=tmp_path / "unbroken")
    assert_close(*(load_file(run.path / "adapter/adapter_model.safetensors") for run in runs))
    rlhf.evaluate(runs[0].path, samples=1)
    assert "its adapter is put on its base" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["llava", "qwen3_5"])
def test_a_multimodal_checkpoint_in_4_bits_is_saved_whole(reward_recipe, tmp_path, family):
    start = in_4bit(save_multimodal(tmp_path / "start", family), AutoModelForImageTextToText)
    start.save_pretrained(name := tmp_path / "4bit")
    tiny.make_tokenizer(tiny.TEMPLATE).save_pretrained(name)
    rlhf.trainer(reward_recipe, task="sft", model=name, lora={"rank": 2}).save(tmp_path / "saved")
    saved, report = type(start).from_pretrained(
        tmp_path / "saved", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()) and not hasattr(saved.config, "quantization_config")
    ids = torch.tensor([PROMPT + COMPLETION])
    assert_close(saved(ids).logits, start(ids).logits, atol=0.05, rtol=0)
