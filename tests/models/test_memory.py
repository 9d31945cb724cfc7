"""Running out of memory, saving it, and estimating it."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig

import rlhf
from rlhf import UserError
from rlhf.cli import main
from rlhf.errors import RunFailed
from rlhf.models import memory
from rlhf.models.backbone import Backbone
from rlhf.recipe.yaml_text import to_yaml
from tests import tiny


def fail_past(monkeypatch, tokens):
    """A large pass asks the real allocator for more than any machine has."""
    run = Backbone.run

    def limited(self, ids, *rest):
        if len(ids) > tokens:
            torch.empty(2**60, dtype=torch.uint8)
        return run(self, ids, *rest)

    monkeypatch.setattr(Backbone, "run", limited)


@pytest.mark.parametrize("task", ["policy", "reward"])
def test_out_of_memory_goes_on_with_smaller_passes_to_the_same_weights(request, monkeypatch, capsys, task):
    recipe = request.getfixturevalue(f"{task}_recipe") | {"batch_size": 24, "token_budget": 512}
    recipe["optimizer"]["eps"] = 1e-4
    roomy, tight = rlhf.trainer(recipe), rlhf.trainer(recipe)
    roomy.step()
    fail_past(monkeypatch, 70)
    tight.step()
    assert "Going on with a token_budget of 64" in capsys.readouterr().err
    assert_close(tight.optimizer.snapshot(), roomy.optimizer.snapshot(), atol=1e-5, rtol=0)


def test_a_retry_does_not_count_the_gradients_of_the_failed_attempt(policy_recipe, monkeypatch):
    recipe = policy_recipe | {"batch_size": 48, "token_budget": 128}
    expected, trainer = rlhf.trainer(recipe).step(), rlhf.trainer(recipe)
    backward, calls = torch.Tensor.backward, []

    def second_fails(self):
        calls.append(backward(self))
        if len(calls) == 2:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.Tensor, "backward", second_fails)
    assert trainer.step()["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)


def test_where_no_budget_is_small_enough_the_keys_are_named(policy_recipe, monkeypatch):
    trainer = rlhf.trainer(policy_recipe)
    fail_past(monkeypatch, 1)
    with pytest.raises(RunFailed, match=r"Out of memory\..*activation_checkpointing.*lora"):
        trainer.step()


@pytest.mark.parametrize("task", ["policy", "reward"])
def test_activation_checkpointing_keeps_less_and_learns_the_same(request, task):
    kept, snapshots = [], []
    for recomputes in (False, True):
        trainer = rlhf.trainer(request.getfixturevalue(f"{task}_recipe"), activation_checkpointing=recomputes)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda cells, sizes=sizes: sizes.append(cells.numel()) or cells, lambda cells: cells
        ):
            trainer.step()
        kept.append(sum(sizes))
        snapshots.append(trainer.optimizer.snapshot())
    assert kept[1] < kept[0] / 4
    assert_close(*snapshots, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "changes", [{}, {"critic": "separate"}, {"freeze": 0.5}, {"lora": {"rank": 2}, "critic": "separate"}]
)
def test_the_estimate_counts_the_weights_that_a_trainer_holds(policy_recipe, changes):
    trainer = rlhf.trainer(policy_recipe | changes)
    memory_estimate = memory.MemoryEstimate(trainer.recipe, longest=20, uses_critic=True)
    parts = (trainer.learner.policy.model, trainer.learner.policy.critic, trainer.collector.reference)
    held = {own for part in parts for own in part.parameters()}
    assert memory_estimate.trained == pytest.approx(
        sum(own.numel() for own in held if own.requires_grad), abs=33
    )
    assert memory_estimate.frozen == pytest.approx(
        sum(own.numel() for own in held if not own.requires_grad), rel=0.05
    )


QWEN = {"vocab_size": 152_064, "num_hidden_layers": 28}
SHAPES = {
    "7B": {
        "hidden_size": 3584,
        "intermediate_size": 18_944,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    },
    "1.5B": {
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
    },
}
LORA = {"lora": {"rank": 16}}
QLORA = LORA | {"quantization": "4bit", "precision": "fp16"}


@pytest.fixture
def shaped(policy_recipe, tmp_path):
    """A recipe for a model that is only a config, with no key that says how to run."""

    def recipe(shape, **keys):
        config = AutoConfig.for_model("llama", **QWEN | SHAPES[shape], tie_word_embeddings=shape != "7B")
        config.save_pretrained(tmp_path / shape)
        tiny.make_tokenizer().save_pretrained(tmp_path / shape)
        sizes = {"batch_size": 64, "generation": {"max_new_tokens": 512}, "precision": "auto"}
        return policy_recipe | sizes | {"model": str(tmp_path / shape)} | keys

    return recipe


def on_card(recipe, gib):
    return memory.MemoryEstimate(rlhf.load_recipe(recipe), 640, uses_critic=True, gpu=gib * memory.GIB)


def test_the_defaults_fit_7b_on_small_cards_and_fill_a_large_one(shaped):
    small = {"rewards": [{"model": shaped("1.5B")["model"]}]}
    cases = [(24, LORA), (24, LORA | small), (15, QLORA), (15, QLORA | small)]
    for gib, keys in cases:
        plan = memory.plan_run(on_card(shaped("7B", **keys), gib), processes=1)
        assert plan.peak <= gib * memory.GIB and plan.token_budget >= 1024
        assert plan.recomputes or "rewards" not in keys
    plan = memory.plan_run(on_card(shaped("1.5B"), 80), processes=1)
    assert plan.token_budget >= 16_384 and not plan.recomputes


def test_the_estimate_counts_the_bytes_of_4_bit_weights(shaped):
    linear, tables = 28 * 3584 * (2 * 3584 + 2 * 512 + 3 * 18_944), 2 * 152_064 * 3584
    adapters = 28 * 16 * (4 * 3584 + 2 * (3584 + 512) + 3 * (3584 + 18_944))
    expected = linear * 9 / 16 + 2 * tables + 18 * adapters
    assert on_card(shaped("7B", **QLORA), 15).state(1, False) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("gib", "keys", "advice"),
    [
        (24, {"critic": "separate"}, r"fit with lora: \{rank: 16\}\.$"),
        (15, LORA, r"fit with quantization: 4bit\.$"),
        (6, QLORA, "No key brings it below"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_the_keys_that_would_help(shaped, gib, keys, advice):
    with pytest.raises(UserError, match=advice):
        memory.plan_run(on_card(shaped("7B", **keys), gib), processes=1)


def test_it_is_refused_before_any_weight_is_read(shaped, monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda *_: 8 * memory.GIB)
    with pytest.raises(UserError, match="This run needs about"):
        rlhf.trainer(shaped("7B"))


def test_auto_shards_only_what_would_not_fit_and_a_policy_too_large_to_gather_is_refused(shaped):
    cases = [(400, {}, False), (80, {}, True), (24, LORA, False)]
    for gib, keys, sharded in cases:
        assert memory.plan_run(on_card(shaped("7B", **keys), gib), processes=8).sharded == sharded
    with pytest.raises(UserError, match=r"gathers the whole policy, 14\.2 GiB"):
        memory.plan_run(on_card(shaped("7B"), 24), processes=8)


def test_a_dry_run_plans_for_a_card_that_is_not_there(shaped, tmp_path, capsys):
    (file := tmp_path / "recipe.yaml").write_text(to_yaml(shaped("7B", **LORA)))
    for size, verdict in [("24GB", "It fits, in"), ("15", "It would fit with quantization: 4bit.")]:
        assert main(["train", str(file), "--dry_run", f"--gpu={size}"]) == 0
        said = capsys.readouterr().out
        assert verdict in said and f"It has {size[:2]}.0 GiB" in said and "Main memory: about" in said
    assert main(["train", str(file), "--gpu=24GB"]) == 2


@pytest.mark.parametrize(("allowed", "free"), [(80, 50), (24, 10)])
def test_the_kv_cache_takes_most_of_what_is_free_on_a_gpu(monkeypatch, allowed, free):
    """Of 80 GiB, other programs hold 16, and tensors 14 of the 20 that torch has reserved."""
    monkeypatch.setattr(memory, "gpu_memory", lambda _: allowed * memory.GIB)
    for name, gib in [("memory_reserved", 20), ("memory_allocated", 14)]:
        monkeypatch.setattr(torch.cuda, name, lambda _, gib=gib: gib * memory.GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (44 * memory.GIB, 80 * memory.GIB))
    assert memory.cache_memory(torch.device("cuda")) == pytest.approx(0.7 * free * memory.GIB)


def test_a_dry_run_shows_what_each_model_sees_and_writes_nothing(
    policy_recipe, reward_recipe, tmp_path, capsys
):
    reward_recipe["chat"] = {"system": "Judge."}
    recipe = policy_recipe | {"stages": {"judge": reward_recipe}, "rewards": [{"model": "stage:judge"}]}
    (tmp_path / "recipe.yaml").write_text(to_yaml(recipe))
    assert main(["train", str(tmp_path / "recipe.yaml"), "--dry_run"]) == 0
    said = capsys.readouterr().out.replace("\n  | ", "\n")
    turns = [("system", "Judge."), ("user", "One"), ("assistant", "[the completion]")]
    chat = tiny.make_tokenizer(tiny.TEMPLATE).apply_chat_template(
        [{"role": role, "content": text} for role, text in turns], tokenize=False
    )
    assert chat in said and "in 4 tokens:\n<bos>One\n" in said and said.count("Memory: about") == 2
    assert not (tmp_path / "run").exists()
