"""Every shipped recipe runs, with tiny models and a few rows in place of its own."""

import pytest

import rlhf
from rlhf.recipe.control import ControlRecipe
from rlhf.recipe.loading import shipped_recipes
from rlhf.recipe.paths import STAGE
from tests import tiny


def shrunk(recipe, prefix, rows, chat_model, scorer):
    changes = {
        "steps": 1,
        "batch_size": 8,
        "data": {"train": rows, "eval": None, "subset": None, "eval_split": None},
    }
    if not recipe.model.startswith(STAGE):
        changes["model"] = chat_model
    if recipe.task == "policy":
        changes["generation.max_new_tokens"] = 4
        for index, reward in enumerate(recipe.rewards):
            if reward.model and not reward.model.startswith(STAGE):
                changes[f"rewards.{index}.model"] = scorer
        if recipe.judge_models:
            changes["evaluation.judge"] = {"model": scorer, "label": None}
    return {prefix + key: value for key, value in changes.items()}


@pytest.mark.parametrize("name", shipped_recipes())
def test_it_runs_at_a_tiny_size(name, tmp_path, chat_model, chat_reward_model):
    recipe = rlhf.load_recipe(name)
    if isinstance(recipe, ControlRecipe):
        changes = {"steps": 1010, "eval_episodes": 1, "max_episode_steps": 20}
    else:
        pairs = [{"prompt": f"Q{n}", "chosen": "a", "rejected": "b", "answer": "#### 1"} for n in range(8)]
        parts = (tiny.write_rows(tmp_path / "rows.jsonl", pairs), chat_model, chat_reward_model)
        changes = shrunk(recipe, "", *parts) | {"processes": recipe.processes and 2}
        for stage_name, stage in recipe.stages.items():
            changes |= shrunk(stage, f"stages.{stage_name}.", *parts)
    run = rlhf.train(name, changes, output=tmp_path / "run")
    assert run.summary["steps"] >= changes["steps"] and run.report.exists()
    assert all((run.path / "stages" / stage / "model" / "config.json").exists() for stage in recipe.stages)
