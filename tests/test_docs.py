"""The manual's examples run, and its generated page is current."""

import re
from pathlib import Path

import pytest

import rlhf
from rlhf.recipe.yaml_text import parse_yaml
from scripts import write_recipe_keys
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("reward_models/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def test_the_list_of_keys_is_current():
    assert write_recipe_keys.PAGE.read_text("utf-8") == write_recipe_keys.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_recipes_are_valid(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
    for block in blocks(page, "yaml"):
        given = parse_yaml(block)
        given = given if given.get("task") == "control" else {"task": "policy", "model": "any"} | given
        assert rlhf.load_recipe(given).task == given["task"]


def test_the_python_examples_run(tmp_path, monkeypatch, base_model, encoder_model):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "pairs.jsonl", [{"prompt": "It was", "chosen": " good", "rejected": " bad"}])
    code = "\n".join(blocks(ROOT / "docs" / "python.md", "python")[:-1])
    code = code.replace("distilbert/distilbert-base-uncased", encoder_model)
    names = {}
    exec(code.replace("distilbert/distilgpt2", base_model), names)
    metrics = names["metrics"]
    assert metrics["reward"] == pytest.approx(metrics["reward/reward"] + 0.5 * metrics["reward/short"])
    assert (tmp_path / "tuned" / "model.safetensors").exists()


def test_the_control_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(blocks(ROOT / "docs" / "control.md", "python")[0], names)
    assert names["total"] > 100  # An untrained policy lasts about 20 steps.


def test_the_example_estimator_and_objective_learn_on_both_tasks(tmp_path, policy_recipe):
    code, recipe = (blocks(ROOT / "docs" / "python.md", language)[-1] for language in ("python", "yaml"))
    assert len(code.splitlines()) < 30
    (tmp_path / "mine.py").write_text(code, "utf-8")
    (tmp_path / "mine.yaml").write_text(recipe, "utf-8")
    run = rlhf.train(tmp_path / "mine.yaml", steps=30_000, output=tmp_path / "control")
    assert run.metrics[-1]["return"] > 60 and run.metrics[-1]["objective/weight"] == pytest.approx(
        1, abs=1e-4
    )

    changes = {"optimizer.lr": 5e-3, "rewards.0.function": tiny.vowel_share, "steps": 40, "batch_size": 32}
    algorithm = parse_yaml(recipe.replace("mine.py", str(tmp_path / "mine.py")))["algorithm"]
    run = rlhf.train(policy_recipe, changes, algorithm=algorithm)
    assert run.metrics[0]["reward"] < 0.4 and run.metrics[-1]["reward"] > 2
