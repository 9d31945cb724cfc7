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


def test_auto_shards_what_would_not_fit_and_a_policy_too_large_to_gather_is_refused(
    policy_recipe, tmp_path, monkeypatch
):
    AutoConfig.for_model("llama").save_pretrained(tmp_path / "7b")
    memory_estimate = memory.MemoryEstimate(
        rlhf.load_recipe(policy_recipe, model=tmp_path / "7b", precision="bf16"), 512
    )
    assert memory_estimate.size == 6_738_415_616  # That of Llama 2 7B.
    for gib, sharded in [(400, False), (80, True)]:
        monkeypatch.setattr(memory, "capacity", lambda *_, gib=gib: gib * 2**30)
        assert memory.choose_sharding(memory_estimate, processes=8) == sharded
    monkeypatch.setattr(memory, "capacity", lambda *_: 24 * 2**30)
    with pytest.raises(UserError, match=r"gathers the whole policy, 12\.6 GiB"):
        memory.choose_sharding(memory_estimate, processes=8)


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
