"""`rlhf push`, with huggingface_hub's own choice of files and a stand-in for its requests."""

import tarfile
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import CommitOperationAdd

import rlhf
from rlhf.cli import main

STALE = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
STALE += [
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_config.json",
]
OTHERS = [".gitattributes", "LICENSE", "model-q4.gguf", "model-notes.safetensors", "training_args.bin"]
OTHERS += ["old/model.safetensors", "model-1/part-of-it.safetensors", "onnx/model.onnx"]


class Hub(huggingface_hub.HfApi):
    def __init__(self):
        super().__init__()
        self.files, self.private, self.created = {*STALE, *OTHERS}, True, []

    def create_repo(self, repo_id, **options):
        self.created.append((repo_id, options))
        return SimpleNamespace(repo_id=repo_id)

    def repo_info(self, repo_id):
        return SimpleNamespace(private=self.private)

    def list_repo_files(self, **_):
        return sorted(self.files)

    def _validate_yaml(self, *_, **__):
        pass

    def create_commit(self, operations, **_):
        for operation in operations:
            if operation.path_in_repo == "README.md":
                self.card = Path(operation.path_or_fileobj).read_text("utf-8")
            change = self.files.add if isinstance(operation, CommitOperationAdd) else self.files.remove
            change(operation.path_in_repo)


@pytest.fixture
def hub(monkeypatch):
    stand_in = Hub()
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: stand_in)
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: "token")
    monkeypatch.setattr("huggingface_hub.hf_api.is_xet_available", lambda: False)
    return stand_in


@pytest.fixture
def run(policy_recipe, chat_model):
    return rlhf.train(policy_recipe, model=chat_model, steps=1)


def test_only_the_model_is_pushed_privately_and_only_stale_weights_are_deleted(run, hub, capsys):
    written = {path.name for path in run.model.iterdir()}
    (run.model / "private").mkdir()
    for name in ("notes.txt", ".env", "private/config.json"):
        (run.model / name).write_text("a-secret")
    assert main(["push", str(run.path), "me/tuned"]) == 0
    assert hub.created == [("me/tuned", {"private": True, "exist_ok": True})]
    assert hub.files == {*written, *OTHERS}
    assert "not part of the model: .env, notes.txt, private/config.json." in capsys.readouterr().err


def test_a_public_repository_needs_the_flag(run, hub, capsys):
    hub.private = False
    assert main(["push", str(run.path), "me/tuned"]) == 2 and "--public" in capsys.readouterr().err
    assert hub.files == {*STALE, *OTHERS}


def test_a_run_whose_weights_are_gone_does_not_empty_the_repository(run, hub):
    (run.model / "model.safetensors").unlink()
    assert main(["push", str(run.path), "me/tuned"]) == 2 and hub.files == {*STALE, *OTHERS}


def test_a_card_of_format_1_goes_without_its_values_or_not_at_all(tmp_path, hub, capsys):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    run = tmp_path / "format-1/grpo/finished"
    card, bound = run / "model/README.md", "mean_id((), {'key':'a/b-secret'})"
    recipe = (run / "recipe.yaml").read_text().replace(" args: {}", " args: {pin: 918273}")
    (run / "recipe.yaml").write_text(recipe.replace("mean_id", bound))
    old = card.read_text().replace("mean_id", f"{bound}\n      args:\n        pin: 918273") + "\nMine.\n"

    card.write_text(old.replace("## Recipe", "## How it was made"))
    assert main(["push", str(run), "me/old"]) == 2 and "may show a key" in capsys.readouterr().err
    assert not hub.created

    card.write_text(old)
    assert main(["push", str(run), "me/old"]) == 0
    assert "secret" not in hub.card and "918273" not in hub.card
    assert "mine.py:mean_id(…)" in hub.card and hub.card.endswith("\n\nMine.\n")
