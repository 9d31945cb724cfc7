"""Training the text of a multimodal model keeps the rest of it."""

import json

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForImageTextToText

import rlhf
from tests import tiny

IDS = torch.tensor([[5, 60, 7, 90, 11]])
TEXT = tiny.FAMILIES["llama"] | {"vocab_size": tiny.VOCABULARY + 4, "head_dim": 8, "initializer_range": 0.15}
TEXT |= {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": tiny.EOS}
# The towers have more weights than the text's layers, so that neither can pass for the other.
VISION = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 32}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
LINEAR = {f"linear_{key}": 8 for key in ("key_head_dim", "value_head_dim")}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
LINEAR |= {"layer_types": ["linear_attention", "full_attention"]}
FAMILIES = {
    "gemma3": ({}, VISION),
    "llava": ({"model_type": "llama"}, VISION | {"model_type": "clip_vision_model"}),
    "mistral3": ({"model_type": "mistral"}, VISION | {"model_type": "pixtral", "head_dim": 16}),
    "qwen2_5_vl": ({"rope_parameters": MROPE}, QWEN_VISION),
    "qwen3_5": ({"rope_parameters": MROPE} | LINEAR, QWEN_VISION),
}
PROCESSOR = {"preprocessor_config.json": {"size": 8}, "processor_config.json": {"patch_size": 4}}
LORA = {"lora": {"rank": 2}}
load = AutoModelForImageTextToText.from_pretrained


def save_multimodal(folder, family):
    text, vision = FAMILIES[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=TEXT | text, vision_config=dict(vision))
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny.make_tokenizer(tiny.TEMPLATE).save_pretrained(folder)
    for name, contents in PROCESSOR.items():
        (folder / name).write_text(json.dumps(contents))
    return str(folder)


@pytest.mark.parametrize(
    ("family", "task", "changes"),
    [
        ("gemma3", "policy", {"critic": "separate"}),
        ("gemma3", "sft", LORA),
        ("llava", "dpo", {"freeze": 0.5, "activation_checkpointing": True}),
        ("mistral3", "policy", LORA),
        ("qwen2_5_vl", "sft", {}),
        ("qwen3_5", "policy", {}),
        ("qwen3_5", "dpo", LORA),
    ],
)
def test_the_saved_model_has_the_trained_text_and_the_original_towers(
    policy_recipe, reward_recipe, tmp_path, family, task, changes
):
    start = save_multimodal(tmp_path / "start", family)
    recipe = policy_recipe if task == "policy" else reward_recipe | {"task": task}
    trainer = rlhf.trainer(recipe | changes, model=start, optimizer={"lr": 1e-2, "weight_decay": 0.1})
    trainer.step()
    trainer.step()
    trainer.save(tmp_path / "saved")

    original = load(start)
    saved, report = type(original).from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(report.values()) and saved.config.architectures == original.config.architectures
    before, after = original.state_dict(), saved.state_dict()
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    with torch.no_grad():
        trainer.model.set_attn_implementation("eager")
        assert_close(saved(IDS).logits, trainer.model(IDS).logits, atol=1e-4, rtol=0)
    for name, contents in PROCESSOR.items():
        assert json.loads((tmp_path / "saved" / name).read_text()) == contents


@pytest.mark.parametrize("lora", [None, {}], ids=["merged", "continued"])
@pytest.mark.parametrize("opener", ["AutoModelForImageTextToText", "AutoModelForCausalLM"])
def test_an_adapter_loads_whichever_class_it_was_trained_in(policy_recipe, tmp_path, opener, lora):
    start = save_multimodal(tmp_path / "start", "qwen3_5")
    config = LoraConfig(r=2, target_modules=["q_proj", "qkv"], init_lora_weights=False)
    adapted = get_peft_model(getattr(transformers, opener).from_pretrained(start), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    rlhf.trainer(policy_recipe, model=tmp_path / "adapter", lora=lora).save(tmp_path / "saved")
    assert_close(load(tmp_path / "saved")(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)
    assert (tmp_path / "saved" / "preprocessor_config.json").exists()


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_multimodal_base_trains_a_reward_model(reward_recipe, tmp_path, family):
    run = rlhf.train(reward_recipe, model=save_multimodal(tmp_path / "start", family), steps=1)
    ids = rlhf.RewardModel.load(run.model).fit(["Q"], [["A"]])[0].ids
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(run.model)
    (score,) = rlhf.RewardModel.load(run.model).score(["Q"], ["A"])
    assert score == pytest.approx(plain(torch.tensor(ids)).logits.item(), abs=1e-4)
