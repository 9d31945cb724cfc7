"""Reward models from thumbs, ratings, votes and scores, and SFT and DPO on the same files."""

import json
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import rlhf
from rlhf.cli import main
from tests import tiny
from tests.trainers.test_reward import open_plain, plain_scores


def with_files(recipe, tmp_path, **splits):
    return recipe | {
        "data": {key: tiny.write_rows(tmp_path / f"{key}.jsonl", rows) for key, rows in splits.items()}
    }


def scored(run, path, capsys):
    capsys.readouterr()
    assert main(["score", str(run.path), str(path)]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("column", "values", "targets"),
    [("label", [True, False, 1, "no"], [1, 0, 1, 0]), ("rating", [5, 1, "4", 2], [1, 0, 0.75, 0.25])],
)
def test_the_loss_and_gradient_are_those_of_logistic_regression(
    reward_recipe, tmp_path, column, values, targets
):
    prompts, completions = ["Q", "Q", "R", "R"], ["a", "bb", "a", "a"]
    rows = [
        dict(zip(("prompt", "completion", column), row, strict=True))
        for row in zip(prompts, completions, values, strict=True)
    ]
    trainer = rlhf.trainer(with_files(reward_recipe, tmp_path, train=rows), batch_size=4)
    trainer.save(tmp_path / "before")
    plain, tokenizer = open_plain(tmp_path / "before")
    logits = plain_scores(plain, tokenizer, prompts, completions)
    (expected := F.binary_cross_entropy_with_logits(logits, torch.tensor(targets).float())).backward()

    trainer.optimizer.step = lambda: None  # Leaves the gradients in place.
    assert trainer.step()["loss"] == pytest.approx(expected.item(), abs=1e-5)
    gradients = [[p.grad.to_dense() for p in side.parameters()] for side in (trainer.model, plain)]
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_a_thumbs_model_gives_the_share_of_thumbs_up(reward_recipe, tmp_path, capsys):
    """Training sees clean thumbs. Elsewhere "!" is liked nine times in ten, and "?" three times."""

    def rows(numbers, liked):
        return [
            {"prompt": f"Q{n}", "completion": f"{n % 7}{mark}", "label": n % 10 < tenths}
            for n in numbers
            for mark, tenths in zip("!?", liked, strict=True)
        ]

    splits = {"train": rows(range(20), (10, 0)), "validation": rows(range(20, 70), (9, 3))}
    run = rlhf.train(
        with_files(reward_recipe, tmp_path, **splits, eval=rows(range(70, 100), (9, 3))),
        steps=20,
        keep="last",
    )
    after = run.summary["eval"]["after"]
    assert (after["feedback"], after["accuracy"], after["majority_baseline"]) == (
        "thumbs",
        pytest.approx(0.8),
        pytest.approx(0.6),
    )
    probabilities = [line["probability"] for line in scored(run, tmp_path / "eval.jsonl", capsys)]
    assert [fmean(probabilities[side::2]) for side in (0, 1)] == pytest.approx([0.9, 0.3], abs=0.04)
    assert after["ece"] < 0.05 and "sure of a thumb up, but it got a thumb down" in run.report.read_text()


def test_a_ratings_model_predicts_ratings(reward_recipe, tmp_path, capsys):
    stars = {"!": 90, ".": 60, "?": 10}
    rows = [{"prompt": f"Q{n}", "response": mark, "rating": stars[mark]} for n in range(60) for mark in stars]
    odd = {"prompt": "Odd", "response": "!", "rating": 10}
    recipe = with_files(
        reward_recipe, tmp_path, train=rows[:60], validation=rows[60:150], eval=[*rows[150:], odd]
    )
    run = rlhf.train(recipe, steps=30)
    after = run.summary["eval"]["after"]
    predicted = [line["rating"] for line in scored(run, tmp_path / "eval.jsonl", capsys)]
    assert predicted[:3] == pytest.approx([90, 60, 10], abs=7) and after["accuracy"] > 0.9
    errors = [abs(found - row["rating"]) for found, row in zip(predicted, [*rows[150:], odd], strict=True)]
    assert after["rating_error"] == pytest.approx(fmean(errors), abs=0.01)
    assert after["rating_baseline_error"] == pytest.approx((10 * 30 + 11 * 50) / 31)
    assert "but it was rated 10" in run.report.read_text() and "Odd" in run.report.read_text()


def test_the_card_gives_the_annotators_agreement_with_ties_included(reward_recipe, tmp_path):
    votes = [("x", "x"), ("y", "y"), ("x", "y"), ("x", "x")]
    rows = [
        {"prompt": f"Q{n}", "response_a": "a", "response_b": "b", "v": v, "w": w}
        for n, (v, w) in enumerate(votes)
    ]
    settings = {"data.votes": {"columns": ["v", "w"], "a": "x", "b": "y"}}
    run = rlhf.train(with_files(reward_recipe, tmp_path, train=rows), settings, steps=1)
    after, chance = run.summary["eval"]["after"], (5 / 8) ** 2 + (3 / 8) ** 2
    assert (after["rows"], after["annotator_agreement"]) == (3, 0.75)
    assert after["annotator_kappa"] == pytest.approx((0.75 - chance) / (1 - chance))
    assert "75.0%" in run.report.read_text()


def test_scores_are_a_margin_only_when_asked(reward_recipe, tmp_path):
    def loss(columns, **keys):
        rows = [{"prompt": "Q", "chosen": "a", "rejected": "b"} | columns]
        return rlhf.trainer(with_files(reward_recipe, tmp_path, train=rows), **keys).step()["loss"]

    scores = {"score_chosen": 9, "score_rejected": 2}
    assert loss(scores) == loss({}) < loss(scores, loss={"margin_scale": 0.5}) == loss({"margin": 3.5})
