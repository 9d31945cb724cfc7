"""Loading tokenizers and weights, checking them, and saving them, with no whole copy in fp32."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import rlhf
from rlhf.models import saving
from rlhf.models.build import CausalLM, build_model
from rlhf.models.checks import in_fp32
from rlhf.models.hardware import default_device
from rlhf.models.head import Head
from rlhf.models.loading import load_tokenizer, shared_tokenizer
from rlhf.models.placement import Placement
from tests import tiny

IDS = torch.tensor([[5, 60, 7, 90, 11]])


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def save_in_bf16(folder, family="llama", **options):
    tiny.make_model(family, **options).bfloat16().save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return str(folder)


def test_a_shared_tokenizer_is_apart_from_changed_ones_and_follows_its_files(tmp_path):
    name = tiny.save_model(tmp_path)
    shared, changed = shared_tokenizer(name), load_tokenizer(name)
    changed.add_tokens(["<new>"])
    assert shared_tokenizer(name) is shared and len(shared) == tiny.VOCABULARY
    changed.save_pretrained(name)
    assert len(shared_tokenizer(name)) == tiny.VOCABULARY + 1


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_the_check_gets_the_numbers_of_fp32_while_the_layers_stay_in_bf16(tmp_path, family):
    name = save_in_bf16(tmp_path, family)
    model = AutoModelForCausalLM.from_pretrained(name)
    before = [(key, id(own), own.data_ptr()) for key, own in model.named_parameters()]
    with in_fp32(model):
        assert_close(model(IDS).logits, load(name)(IDS).logits, atol=1e-5, rtol=0)
        matrices = [own for key, own in model.named_parameters() if ".1." in key and own.ndim > 1]
        assert {own.dtype for own in matrices} == {torch.bfloat16}
    assert [(key, id(own), own.data_ptr()) for key, own in model.named_parameters()] == before


def test_the_check_refuses_an_error_that_bf16_would_hide(tmp_path, monkeypatch):
    source = CausalLM(save_in_bf16(tmp_path), longest=20)
    placement = Placement(default_device(), torch.bfloat16)
    assert build_model(source, placement).module.chunks_head
    logits = Head.logits
    monkeypatch.setattr(Head, "logits", lambda *given: 1.002 * logits(*given))
    assert not build_model(source, placement).module.chunks_head


@pytest.mark.parametrize("keys", [{"lora": {"rank": 2}}, {}], ids=["frozen", "trainable"])
def test_a_few_fp32_weights_among_bf16_ones_are_never_rounded(policy_recipe, tmp_path, keys):
    file = save_in_bf16(tmp_path / "mixed") + "/model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    for layer in range(2):  # In bf16 both are 1.
        weights[f"model.layers.{layer}.input_layernorm.weight"] = torch.full((32,), 1.0001 + layer / 1e4)
    save_file(weights, file, {"format": "pt"})
    trainer = rlhf.trainer(policy_recipe | keys, model=tmp_path / "mixed", precision="bf16")
    assert {own.dtype for own in trainer.model.parameters()} == {torch.bfloat16}
    trainer.save(tmp_path / "saved")
    saved = load_file(tmp_path / "saved/model.safetensors")
    assert_close(saved, {key: tensor.float() for key, tensor in weights.items()}, atol=0, rtol=0)


@pytest.mark.parametrize("lora", [None, {}], ids=["merged", "continued"])
def test_an_adapter_on_a_bf16_base_is_not_rounded(policy_recipe, tmp_path, lora):
    base = save_in_bf16(tmp_path / "base")
    config = LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, modules_to_save=["norm"])
    start = get_peft_model(load(base), config)
    start.get_base_model().model.norm.weight.data += 1e-3
    start.save_pretrained(tmp_path / "adapter")
    trainer = rlhf.trainer(policy_recipe, model=tmp_path / "adapter", lora=lora, precision="bf16")
    trainer.save(tmp_path / "saved")
    assert_close(load(tmp_path / "saved")(IDS).logits, start(IDS).logits, atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe"])
def test_a_model_is_merged_and_written_a_shard_at_a_time(policy_recipe, tmp_path, monkeypatch, family):
    base = save_in_bf16(tmp_path / "base", family)
    lora = {"rank": 2, "modules": ["c_attn" if family == "gpt2" else "v_proj"]}
    trainer = rlhf.trainer(policy_recipe, {"optimizer.lr": 1e-2}, model=base, lora=lora, precision="bf16")
    trainer.step()
    monkeypatch.setattr(saving, "SHARD_BYTES", 1)
    trainer.save(saved := tmp_path / "saved")
    shards = [load_file(file) for file in saved.glob("model-0000?-of-00003.safetensors")]
    assert sorted(key for shard in shards for key in shard) == sorted(load_file(f"{base}/model.safetensors"))
    expected = PeftModel.from_pretrained(load(base), saved / "adapter").eval()(IDS).logits
    assert not torch.allclose(load(base)(IDS).logits, expected, atol=1e-3)
    assert_close(AutoModelForCausalLM.from_pretrained(saved)(IDS).logits, expected, atol=2e-5, rtol=0)
