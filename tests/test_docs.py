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
    for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
        assert (page.parent / link).exists()
    for block in blocks(page, "yaml"):
        given = parse_yaml(block)
        assert rlhf.load_recipe({"task": "policy", "model": "any"} | given).task == given.get(
            "task", "policy"
        )


def test_the_python_examples_run(tmp_path, monkeypatch, base_model, encoder_model):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "pairs.jsonl", [{"prompt": "It was", "chosen": " good", "rejected": " bad"}])
    code = "\n".join(blocks(ROOT / "docs" / "python.md", "python"))
    code = code.replace("distilbert/distilbert-base-uncased", encoder_model)
    names = {}
    exec(code.replace("distilbert/distilgpt2", base_model), names)
    metrics = names["metrics"]
    assert metrics["reward"] == pytest.approx(metrics["reward/reward"] + 0.5 * metrics["reward/short"])
    assert (tmp_path / "tuned" / "model.safetensors").exists()
