"""An adapter loads whole, or is refused by name."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import rlhf
from rlhf import UserError
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NEW = tiny.VOCABULARY
IDS = torch.tensor([[5, 60, NEW, 90, 11]])


def open_adapter(kind, folder, policy_recipe):
    return rlhf.RewardModel.load(folder) if kind == "reward" else rlhf.trainer(policy_recipe, model=folder)


@pytest.mark.parametrize("kind", ["policy", "reward"])
@pytest.mark.parametrize(
    ("base", "message"),
    [
        ({"num_hidden_layers": 1}, r"nothing for its model\.layers\.1\.self_attn\.q_proj"),
        ({"num_hidden_layers": 3}, r"lacks model\.layers\.2\.self_attn\.q_proj"),
        ({"hidden_size": 16}, r"size mismatch for model\.layers\.0\.self_attn\.q_proj"),
        ({"family": "gpt2"}, "(q_proj|No modules were targeted)"),
    ],
)
def test_an_adapter_of_another_base_is_refused(policy_recipe, tmp_path, kind, base, message):
    config = LoraConfig(task_type="SEQ_CLS" if kind == "reward" else "CAUSAL_LM", target_modules=["q_proj"])
    get_peft_model(tiny.make_model(classifier=kind == "reward"), config).save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_config.json"
    named = {"base_model_name_or_path": tiny.save_model(tmp_path / "base", **base)}
    file.write_text(json.dumps(json.loads(file.read_text()) | named))
    with pytest.raises(UserError, match=f"The adapter '.*adapter' does not fit its base.*{message}"):
        open_adapter(kind, tmp_path / "adapter", policy_recipe)


def test_a_reward_adapter_that_leaves_part_of_the_head_random_is_refused(tmp_path):
    model = tiny.make_model("distilbert", classifier=True)
    model.base_model.save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=1)
    config = LoraConfig(target_modules=["q_lin"], modules_to_save=["classifier"])
    get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({key: value for key, value in load_file(file).items() if "pre_class" not in key}, file)
    with pytest.raises(UserError, match="pre_classifier"):
        rlhf.RewardModel.load(tmp_path / "adapter")


def with_added_token(folder, tied, rows=NEW + 1, embeddings="auto", tokenizer=True, **settings):
    """An adapter in `folder`, whose every weight has moved as in training."""
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(folder / "base", tie_word_embeddings=tied))
    model.resize_token_embeddings(rows, mean_resizing=False)
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, **settings)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=embeddings)
    if tokenizer:
        grown = tiny.make_tokenizer()
        grown.add_tokens(["<new>"])
        grown.save_pretrained(folder / "adapter")
    return adapted


@pytest.mark.parametrize("lora", [None, {}], ids=["merged", "continued"])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "how",
    [
        {"rows": NEW + 60},
        {"modules_to_save": ["embed_tokens", "lm_head"], "embeddings": False},
        {"modules_to_save": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
        {"trainable_token_indices": [NEW]},
    ],
    ids=["padded table", "both saved", "one saved", "both adapted", "trainable tokens"],
)
def test_an_adapter_with_added_tokens_loads_whole(policy_recipe, tmp_path, how, tied, lora):
    expected = with_added_token(tmp_path, tied, **how)(IDS).logits
    rlhf.trainer(policy_recipe, model=tmp_path / "adapter", lora=lora).save(tmp_path / "saved")
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "saved")(IDS).logits, expected, atol=1e-4, rtol=0
    )
    if lora is not None:
        again = rlhf.trainer(policy_recipe, model=tmp_path / "saved" / "adapter").model
        again.set_attn_implementation("eager")
        assert_close(again(IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"embeddings": False}, "a tokenizer of 261 tokens, and embeddings for 260"),
        ({"embeddings": False, "modules_to_save": ["embed_tokens"]}, "neither holds all of lm_head.weight"),
        ({"target_modules": ["embed_tokens"]}, "neither holds all of lm_head.weight"),
        ({"tokenizer": False}, "Save its tokenizer"),
    ],
)
def test_an_adapter_that_lost_part_of_its_added_tokens_is_refused(policy_recipe, tmp_path, how, message):
    with_added_token(tmp_path, tied=False, **how)
    with pytest.raises(UserError, match=message):
        rlhf.trainer(policy_recipe, model=tmp_path / "adapter")


@pytest.mark.parametrize("kind", ["policy", "reward"])
def test_a_folder_with_both_a_model_and_an_adapter_is_refused(policy_recipe, tmp_path, kind):
    folder = tiny.save_model(tmp_path / "both", classifier=kind == "reward")
    get_peft_model(tiny.make_model(classifier=kind == "reward"), LoraConfig()).save_pretrained(folder)
    with pytest.raises(UserError, match="holds both a whole model and an adapter"):
        open_adapter(kind, folder, policy_recipe)
