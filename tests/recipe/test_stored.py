"""A default can change without changing a run in progress."""

import json

import pytest

import rlhf
from rlhf.core.presets import ON_TOKENS
from rlhf.recipe.stored import keys_set_by_user, keys_set_in_format_1
from tests.runs.test_resuming import assert_identical, stop_after


@pytest.fixture
def new_default(monkeypatch):
    return lambda: monkeypatch.setitem(ON_TOKENS["ppo-clip"], "epochs", 3)


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_keeps_the_defaults_that_it_began_with(policy_recipe, tmp_path, new_default, version):
    recipe = policy_recipe | {"steps": 3, "algorithm": {"name": "ppo-clip"}}
    unbroken, run = rlhf.train(recipe, output=tmp_path / "unbroken"), stop_after(1, recipe)
    if version == 1:
        marker = json.loads((run.path / "run.json").read_bytes()) | {"format_version": 1, "set_keys": None}
        (run.path / "run.json").write_text(json.dumps(marker))
    new_default()
    with pytest.raises(rlhf.UserError, match=r"differs in algorithm\.epochs\."):
        rlhf.train(recipe, {"algorithm.epochs": 3})
    stop_after(1, recipe)
    assert_identical(rlhf.train(rlhf.load_recipe(recipe)), unbroken)
    assert rlhf.train(recipe, output=tmp_path / "new").metrics[0]["updates"] == 3


def test_removing_a_key_is_a_change(policy_recipe):
    stop_after(1, policy_recipe | {"algorithm": {"clip": 0.1}})
    with pytest.raises(rlhf.UserError, match=r"differs in algorithm\.clip\."):
        rlhf.train(policy_recipe)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"task": "dpo", "model": "m", "lora": {}, "beta": 0.5}, {"beta", "lora."}),
        ({"task": "sft", "model": "m", "optimizer": {"max_grad_norm": None}}, {"optimizer.max_grad_norm"}),
        (
            {"task": "policy", "model": "m", "algorithm": {"name": "grpo"}, "rewards": [{"model": "r"}]},
            {"algorithm.name", "rewards.0.model"},
        ),
    ],
)
def test_presets_and_loras_rate_are_defaults_in_both_formats(given, expected):
    recipe = rlhf.load_recipe(given)
    stored = recipe.model_dump(
        mode="json",
        exclude={"data", "chat", "evaluation", "checkpoint", "sharding", "activation_checkpointing"},
    )
    for reward in stored.get("rewards", []):
        del reward["include_reasoning"]  # Format 1 did not have it.
    for found in (keys_set_by_user(recipe), keys_set_in_format_1(stored)):
        assert set(found) - {"task", "model", "output", "stages.", "optimizer."} == expected


def test_a_key_that_is_set_to_null_is_a_change(policy_recipe):
    stop_after(1, policy_recipe)
    with pytest.raises(rlhf.UserError, match=r"differs in rewards\.0\.args\.limit\."):
        rlhf.train(policy_recipe, {"rewards.0.args.limit": None})


def test_a_finished_stage_is_copied_although_a_default_has_changed(policy_recipe, tmp_path, new_default):
    recipe = policy_recipe | {"steps": 1, "stages": {"first": policy_recipe | {"steps": 1}}}
    first = rlhf.train(recipe)
    new_default()
    second = rlhf.train(recipe, start_from=first.path, output=tmp_path / "second")
    assert len({(run.path / "stages/first/summary.json").read_text() for run in (first, second)}) == 1
