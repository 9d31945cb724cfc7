"""Fused layers and the fused head against each family's own forward pass."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

from rlhf.models import fused_layers
from rlhf.models.checks import choose_paths
from rlhf.models.language_model import LanguageModel
from tests.models.test_fast_path import EPISODES, assert_same_outputs_and_gradients
from tests.tiny import make_model


def fused(plain):
    choose_paths(model := LanguageModel(copy.deepcopy(plain), temperature=0.7), longest=64)
    return model


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"])
def test_outputs_and_gradients_match_the_plain_pass(gpu, family):
    model = fused(plain := make_model(family).to(gpu))
    assert model.backbone.fused
    assert_same_outputs_and_gradients(model, plain)


def test_adapters_and_joined_weights_change_nothing(gpu):
    plain = make_model(attention_bias=True).to(gpu)
    modules = ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    get_peft_model(plain, LoraConfig(r=4, lora_alpha=3, target_modules=modules, init_lora_weights=False))
    for bias in (tensor for name, tensor in plain.named_parameters() if name.endswith("bias")):
        bias.data.normal_()
    model = fused(plain.eval())
    fused_layers.join_weights(model.backbone)
    attention = model.backbone.layers.layers[0].self_attn
    assert attention.k_proj.weight.data_ptr() == attention.q_proj.weight.data_ptr() + 32 * 32 * 4
    assert_same_outputs_and_gradients(model, plain)
    expected = model.log_prob(EPISODES)
    with torch.no_grad():
        assert_close(model.log_prob(EPISODES), expected)


def test_a_layer_that_does_something_more_is_not_fused(gpu, capsys):
    plain = make_model().to(gpu)
    plain.model.layers[1].self_attn.register_forward_hook(lambda _, given, output: (2 * output[0], None))
    model = fused(plain)
    assert model.backbone.packed and not model.backbone.fused
    assert "in place of fused layers" in capsys.readouterr().err
    assert_same_outputs_and_gradients(model, plain)
