"""A model's card, and pushing it to a stand-in for the Hub."""

from types import SimpleNamespace
from unittest.mock import create_autospec

import huggingface_hub
import pytest

import rlhf
from rlhf.cli import main


@pytest.fixture
def run(policy_recipe):
    return rlhf.train(policy_recipe, {"rewards.0.args.key": "a-secret"})


@pytest.fixture
def hub(monkeypatch):
    stand_in = create_autospec(huggingface_hub.HfApi, instance=True)
    stand_in.create_repo.return_value = SimpleNamespace(repo_id="me/tuned")
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: stand_in)
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: "token")
    return stand_in


def test_the_card_has_the_recipe_and_results_but_no_path_or_argument(run, tmp_path):
    card = (run.model / "README.md").read_text("utf-8")
    assert "lr: 0.001" in card and "train: prompts.jsonl" in card
    assert f"{run.summary['eval']['after']['reward']:+.2f}" in card
    for path in run.model.iterdir():
        assert not any(text.encode() in path.read_bytes() for text in ("a-secret", str(tmp_path.parent)))


def test_only_the_model_is_pushed_and_privately(run, hub):
    assert main(["push", str(run.path), "me/tuned"]) == 0
    hub.create_repo.assert_called_once_with("me/tuned", private=True, exist_ok=True)
    hub.upload_folder.assert_called_once_with(repo_id="me/tuned", folder_path=run.model)


def test_a_public_repository_needs_the_flag(run, hub, capsys):
    hub.repo_info.return_value = SimpleNamespace(private=False)
    assert main(["push", str(run.path), "me/tuned"]) == 2 and "--public" in capsys.readouterr().err
    hub.upload_folder.assert_not_called()
