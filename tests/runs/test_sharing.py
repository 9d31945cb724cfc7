"""What a run writes down, and what may leave the machine."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
from accelerate import tracking

import rlhf
from rlhf.runs.trackers import Trackers
from tests import tiny


def files_holding(folder, *texts):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path.name for path in files if any(text.encode() in path.read_bytes() for text in texts)]


def test_the_card_has_the_recipe_and_results_but_no_path_or_argument(policy_recipe, tmp_path):
    arguments = {"key": "a-secret", "pin": 918273645, "table": {"b-secret": [0.5]}}
    run = rlhf.train(policy_recipe, {"rewards.0.args": arguments})
    card = (run.model / "README.md").read_text("utf-8")
    assert "lr: 0.001" in card and "train: prompts.jsonl" in card and "pin: …" in card
    assert f"{run.summary['eval']['after']['reward']:+.2f}" in card
    assert not files_holding(run.model, "a-secret", "b-secret", "918273645", str(tmp_path.parent))


def test_bound_and_closed_over_values_are_written_nowhere(policy_recipe, tmp_path):
    table = {"c-secret": "d-secret"}
    functions = [
        partial(tiny.mean_id, key="a-secret", pin=918273645),
        lambda prompts: [len(table)] * len(prompts),
    ]
    run = rlhf.train(policy_recipe, rewards=[{"function": function} for function in functions])
    rlhf.evaluate(run.path, rewards=[{"function": functions[0]}], samples=1)
    assert not files_holding(tmp_path, "-secret", "918273645")
    with pytest.raises(rlhf.UserError, match="mean_id was given from Python"):  # Not scored without its key.
        rlhf.evaluate(run.path)


def test_a_message_shows_no_bound_value(policy_recipe):
    with pytest.raises(rlhf.UserError, match=r"not \{'function': the function mean_id\}"):
        rlhf.load_recipe(policy_recipe, rewards={"function": partial(tiny.mean_id, key="a-secret")})


def test_trackers_get_no_argument_and_capture_nothing(policy_recipe, tmp_path, monkeypatch):
    sent = {}
    wandb = SimpleNamespace(
        init=lambda **options: sent.update(options),
        config=SimpleNamespace(update=lambda values, **_: sent.update(config=values)),
    )
    automatic = {"mlflow.user": "ada", "mlflow.source.name": "/home/ada/a.py", "team": "asked-for"}
    registry = SimpleNamespace(resolve_tags=lambda: automatic)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setitem(sys.modules, "mlflow.tracking.context.registry", registry)
    monkeypatch.setattr(tracking.MLflowTracker, "start", lambda self: sent.update(tags=automatic | self.tags))
    recipe = rlhf.load_recipe(policy_recipe, {"rewards.0.args.pin": 918273645}, trackers=["wandb", "mlflow"])
    Trackers(recipe, tmp_path / "run")
    assert sent["config"]["optimizer.lr"] == 1e-3 and sent["config"]["rewards.0.args.pin"] == "…"
    assert str(tmp_path.parent) not in str(sent["config"])
    assert sent["settings"]["console"] == "off" and sent["settings"]["x_disable_meta"]
    assert sent["tags"] == {"mlflow.user": "", "mlflow.source.name": "", "team": "asked-for"}
