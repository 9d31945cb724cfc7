"""A run keeps to the Hub revisions that it began with. These use the libraries' caches, offline."""

import shutil

import datasets
import huggingface_hub
import pytest

import rlhf
from rlhf.hub import load_hub_dataset, pin_revisions, pinned_revisions
from tests import tiny
from tests.runs.test_resuming import assert_identical, stop_after

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture(autouse=True)
def caches(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    yield
    pin_revisions({})


def test_a_resume_and_an_evaluation_load_the_first_revision_of_a_model(policy_recipe, tmp_path):
    def publish(commit, seed):
        repository = tmp_path / "hub" / "models--org--tiny"
        tiny.save_model(repository / "snapshots" / commit, "gpt2", seed=seed)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)

    recipe = policy_recipe | {"model": "org/tiny"}
    publish(OLD, seed=0)
    unbroken, run = rlhf.train(recipe, output=tmp_path / "unbroken"), stop_after(1, recipe)
    expected = rlhf.evaluate(unbroken.path, samples=1)
    publish(NEW, seed=1)
    assert_identical(rlhf.train(recipe), unbroken)
    assert run.revisions == {"org/tiny": OLD}
    assert rlhf.train(recipe, output=tmp_path / "later").revisions == {"org/tiny": NEW}
    assert rlhf.evaluate(run.path, samples=1) == expected


def test_a_data_set_keeps_its_revision_although_the_cache_has_a_newer_one(tmp_path):
    def publish(commit):
        (source := tmp_path / commit / "set").mkdir(parents=True)
        tiny.write_rows(source / "train.jsonl", [{"prompt": commit}])
        datasets.load_dataset(str(source), cache_dir=str(source.parent / "cache"))
        (built,) = source.parent.glob("cache/**/dataset_info.json")
        return shutil.copytree(built.parent, tmp_path / "datasets/org___set/default/0.0.0" / commit)

    pin_revisions({})
    first = publish(OLD)
    assert load_hub_dataset("org/set", None)["train"]["prompt"] == [OLD]
    pins = pinned_revisions()
    publish(NEW)
    assert pins == {"datasets/org/set": OLD}
    assert load_hub_dataset("org/set", None)["train"]["prompt"] == [OLD]
    shutil.rmtree(first)
    with pytest.raises(rlhf.UserError, match="not in the cache"):
        load_hub_dataset("org/set", None)
