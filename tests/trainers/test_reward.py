"""The reward-model trainer on tiny models, against plain `transformers`."""

import json
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rlhf
from rlhf.cli import main
from rlhf.data.rows import as_messages
from rlhf.rewards.bradley_terry import calibration_error, preference_loss, wins
from tests import tiny

# Its pad token is its EOS, which also ends each turn.
ENDS_IN_PAD = tiny.TEMPLATE.replace("<end>", "<eos>")
# It drops reasoning once another turn follows, so the prompt's ids are not a prefix of the whole.
REWRITES = (
    "{% for m in messages %}<turn>{{ m.content if loop.last else m.content.split('|')[-1] }}<end>{% endfor %}"
)
KINDS = {
    "encoder": ("distilbert", None, True),
    "roberta": ("roberta", None, True),
    "base decoder": ("gpt2", None, False),
    "chat decoder": ("llama", tiny.TEMPLATE, False),
    "ends in pad": ("qwen2", ENDS_IN_PAD, False),
    "rewrites turns": ("llama", REWRITES, False),
    "plain path": ("bloom", None, False),
}


def save_kind(folder, kind):
    family, template, classifier = KINDS[kind]
    return tiny.save_model(folder, family, template, classifier=classifier)


def plain_scores(model, tokenizer, prompts, completions):
    """As a user of transformers would: one padded batch."""
    rows = list(zip(prompts, completions, strict=True))
    if tokenizer.chat_template:
        dialogues = [
            as_messages(prompt) + as_messages(completion, "assistant") for prompt, completion in rows
        ]
        batch = tokenizer.apply_chat_template(dialogues, padding=True, return_tensors="pt")
    else:
        batch = tokenizer(
            [prompt + completion for prompt, completion in rows], padding=True, return_tensors="pt"
        )
    return model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, 0]


def open_plain(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def test_bradley_terry_by_the_formula():
    margins = torch.tensor([3.0, 1 / 3, 1.0]).log()
    assert_close(preference_loss(margins), -torch.tensor([0.75, 0.25, 0.5]).log())
    assert wins(margins).tolist() == [1, 0, 0.5]
    # Four pairs at 75% of which three win, and one at 95% that loses.
    assert calibration_error(torch.tensor([3, 3, 3, 1 / 3, 1 / 19]).log()) == pytest.approx(
        0.95 / 5, abs=1e-6
    )


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["whole", "lora"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_learns_and_scores_the_same_in_plain_transformers(reward_recipe, tmp_path, kind, lora):
    run = rlhf.train(reward_recipe, model=save_kind(tmp_path / "start", kind), steps=25, lora=lora)
    after = run.summary["eval"]["after"]
    assert (after["accuracy"], after["length_baseline"]) == (1, 0.5)
    prompts, completions = ["hidden|Q1", "A longer question", "Q2", "Q2"], ["7!", "?", "14 and more?", "14!"]
    expected = plain_scores(*open_plain(run.model), prompts, completions)
    assert rlhf.RewardModel.load(run.path).score(prompts, completions) == pytest.approx(
        expected.tolist(), abs=1e-4
    )
    held = [(f"Q{n}", f"{n * 7}{mark}") for n in range(24, 34) for mark in "!?"]
    for folder in [run.model, *run.path.glob("adapter")]:
        chosen, rejected = (
            torch.tensor(rlhf.RewardModel.load(folder).score(*zip(*held, strict=True))).view(-1, 2).T
        )
        assert F.softplus(rejected - chosen).mean().item() == pytest.approx(after["loss"], abs=1e-4)
    assert (run.path / "adapter" / "adapter_model.safetensors").exists() == bool(lora)


@pytest.mark.parametrize("budget", [1, 4096])
@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_and_gradient_are_those_of_plain_transformers(reward_recipe, tmp_path, kind, budget):
    rows = [{"prompt": f"hidden|Q{n % 2}", "chosen": "yes" * n, "rejected": "no"} for n in range(1, 5)]
    data = {"train": tiny.write_rows(tmp_path / "few.jsonl", rows)}
    model = save_kind(tmp_path / "start", kind)
    trainer = rlhf.trainer(reward_recipe | {"data": data}, model=model, batch_size=4, token_budget=budget)
    trainer.save(tmp_path / "before")
    plain, tokenizer = open_plain(tmp_path / "before")
    chosen, rejected = (
        plain_scores(plain, tokenizer, [row["prompt"] for row in rows], [row[side] for row in rows])
        for side in ("chosen", "rejected")
    )
    loss = F.softplus(rejected - chosen).mean()
    loss.backward()

    trainer.optimizer.step = lambda: None  # Leaves the gradients in place.
    assert trainer.step()["loss"] == pytest.approx(loss.item(), abs=1e-5)
    gradients = [[p.grad.to_dense() for p in side.parameters()] for side in (trainer.model, plain)]
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("spare_tokens", [True, False])
def test_the_score_is_read_at_the_last_real_token_when_texts_end_in_the_pad_token(
    reward_recipe, tmp_path, spare_tokens
):
    start = save_kind(tmp_path / "start", "ends in pad")
    if spare_tokens:
        tokenizer = tiny.make_tokenizer(ENDS_IN_PAD)
        tokenizer.unk_token = "<end>"
        tokenizer.save_pretrained(start)
    run = rlhf.train(reward_recipe, model=start)
    plain, tokenizer = open_plain(run.model)
    ids = tokenizer.apply_chat_template(as_messages("Q") + as_messages("A", "assistant"))["input_ids"]
    assert ids[-1] == tiny.EOS and tokenizer.pad_token_id == (tiny.END if spare_tokens else tiny.VOCABULARY)
    expected = plain.score(plain.model(torch.tensor([ids])).last_hidden_state[0, -1]).item()
    assert rlhf.RewardModel.load(run.model).score(["Q"], ["A"])[0] == pytest.approx(expected, abs=1e-5)
    assert plain_scores(plain, tokenizer, ["Q", "Longer"], ["A", "A"])[0].item() == pytest.approx(
        expected, abs=1e-5
    )


def test_the_offset_is_the_mean_held_out_score_and_the_system_prompt_is_kept(reward_recipe):
    run = rlhf.train(reward_recipe, {"chat.system": "Judge."}, lora={})
    prompts = [as_messages("Judge.", "system") + as_messages(f"Q{n}") for n in range(24, 34)] * 2
    completions = [f"{n * 7}{mark}" for mark in "!?" for n in range(24, 34)]
    expected = plain_scores(*open_plain(run.model), prompts, completions)
    assert json.loads((run.model / "config.json").read_text())["rlhf"]["offset"] == pytest.approx(
        expected.mean().item(), abs=1e-5
    )
    for folder in (run.model, run.path / "adapter"):
        found = rlhf.RewardModel.load(folder).score(["Q24"], ["168!"])
        assert found == pytest.approx([expected[0].item()], abs=1e-5)


def test_training_can_go_on_from_a_reward_model(reward_recipe):
    first = rlhf.train(reward_recipe, steps=10)
    second = rlhf.trainer(reward_recipe, model=first.model)
    assert second.evaluate()["loss"] == pytest.approx(first.summary["eval"]["after"]["loss"], abs=1e-5)


def test_bf16_learns_too(reward_recipe):
    assert rlhf.train(reward_recipe, precision="bf16", steps=20).summary["eval"]["after"]["accuracy"] == 1


def test_fewer_rows_than_a_batch_still_train(reward_recipe):
    run = rlhf.train(reward_recipe, batch_size=100, epochs=1)
    losses = [run.summary["eval"][side]["loss"] for side in ("before", "after")]
    assert len(run.metrics) == 1 and losses[1] < losses[0] - 0.05


def test_pairs_that_cannot_be_learned_from_are_left_out_and_counted(reward_recipe, tmp_path, capsys):
    rows = [{"prompt": "Q", "chosen": "a" * size, "rejected": "a" * size + "b"} for size in (1, 2, 60)]
    rows.append({"prompt": "Q", "chosen": "same", "rejected": "same"})
    data = {"data.train": tiny.write_rows(tmp_path / "long.jsonl", rows), "data.max_tokens": 40}
    assert len(rlhf.trainer(reward_recipe, data).dataset.train) == 2
    report = capsys.readouterr().err
    assert "1 of 4 rows that have identical sides" in report
    assert "1 of 3 training rows that do not fit 40 tokens" in report and "long.jsonl, line 3" in report


def test_lora_changes_each_matrix_by_its_rank_and_leaves_the_rest(reward_recipe):
    run = rlhf.train(reward_recipe, lora={"rank": 2, "modules": ["v_proj"]}, steps=3, precision="bf16")
    start, end = (open_plain(name)[0].model.state_dict() for name in (reward_recipe["model"], run.model))
    ranks = {
        name: torch.linalg.matrix_rank(end[name] - start[name], atol=1e-6).item()
        for name in start
        if not torch.equal(start[name], end[name][: len(start[name])])
    }
    assert ranks == {f"layers.{layer}.self_attn.v_proj.weight": 2 for layer in (0, 1)}


@pytest.mark.parametrize("budget", [1, 4096])
def test_margins_ties_smoothing_centring_and_rankings_give_the_formulas_gradient(
    reward_recipe, tmp_path, budget
):
    rows = [
        {"prompt": "Q", "chosen": "a", "rejected": "b", "margin": 3},
        {"prompt": "Q", "responses": ["c", "a", "dd"], "scores": [1, 2, 1]},
    ]
    data = {"train": tiny.write_rows(tmp_path / "few.jsonl", rows), "ties": "soft"}
    loss = {"margin_scale": 0.5, "label_smoothing": 0.1, "centring": 0.2}
    trainer = rlhf.trainer(reward_recipe | {"data": data}, loss=loss, batch_size=4, token_budget=budget)
    trainer.save(tmp_path / "before")
    plain, tokenizer = open_plain(tmp_path / "before")
    a, b, c, d = plain_scores(plain, tokenizer, ["Q"] * 4, ["a", "b", "c", "dd"])
    leads, sums = torch.stack([a - b - 1.5, a - c, a - d, c - d]), torch.stack([a + b, a + c, a + d, c + d])
    expected = (
        F.binary_cross_entropy_with_logits(leads, torch.tensor([0.9, 0.9, 0.9, 0.5]))
        + 0.2 * sums.square().mean()
    )
    expected.backward()

    trained = []
    trainer.scorer.register_forward_hook(
        lambda _, texts, scores: trained.extend(texts[0] * scores.requires_grad)
    )
    trainer.optimizer.step = lambda: None
    assert trainer.step()["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert_close(
        *([p.grad.to_dense() for p in side.parameters()] for side in (trainer.model, plain)),
        atol=1e-4,
        rtol=1e-3,
    )
    assert len(trained) == 4


def test_the_best_model_is_kept_and_the_reported_pairs_play_no_part(reward_recipe, tmp_path):
    """The validation pairs say the opposite of the rest, so the least trained model is best on them."""
    opposite = [{"prompt": f"V{n}", "chosen": f"{n}?", "rejected": f"{n}!"} for n in range(9)]
    changes = {"data.validation": tiny.write_rows(tmp_path / "opposite.jsonl", opposite), "validate_every": 2}
    changes |= {"optimizer.schedule": "constant", "steps": 12}
    best = rlhf.train(reward_recipe, changes)
    losses = {line["step"]: line["validation_loss"] for line in best.metrics if "validation_loss" in line}
    step = min(losses, key=losses.get)
    assert best.summary["eval"]["after"]["kept_step"] == step < 12

    stopped = rlhf.train(reward_recipe, changes | {"steps": step}, keep="last", output=tmp_path / "stopped")
    assert_close(*(open_plain(run.model)[0].state_dict() for run in (best, stopped)), atol=0, rtol=0)
    assert best.summary["eval"]["after"]["temperature"] == pytest.approx(10)


def test_probability_means_what_it_says(reward_recipe, tmp_path, capsys):
    """Training sees clean labels. Everywhere else "!" wins four times in five."""
    noisy = [
        {"prompt": f"Q{n}", "chosen": f"{n}{'!?'[n % 5 == 0]}", "rejected": f"{n}{'?!'[n % 5 == 0]}"}
        for n in range(30, 230)
    ]
    files = {"data.validation": noisy[::2], "data.eval": noisy[1::2]}
    changes = {key: tiny.write_rows(tmp_path / f"{key}.jsonl", rows) for key, rows in files.items()}
    run = rlhf.train(reward_recipe, changes, steps=20, keep="last")
    after = run.summary["eval"]["after"]
    assert after["accuracy"] == pytest.approx(0.8) and after["temperature"] > 2 and after["ece"] < 0.12

    capsys.readouterr()
    assert main(["score", str(run.path), changes["data.eval"]]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert fmean(max(line["probability"], 1 - line["probability"]) for line in lines) == pytest.approx(
        0.8, abs=0.03
    )
    assert max(abs(line["chosen"] - line["rejected"]) for line in lines) > 3  # The scores stay raw.


def test_the_card_exposes_a_model_that_learned_only_length(reward_recipe, encoder_model, tmp_path, capsys):
    rows = [
        {"prompt": f"Q{n}", "chosen": "word " * (n % 7 + 2 + n % 3), "rejected": "word " * (n % 7 + 1)}
        for n in range(400)
    ]
    data = {"train": tiny.write_rows(tmp_path / "longer.jsonl", rows), "held_out": 0.2}
    run = rlhf.train(reward_recipe | {"data": data}, model=encoder_model, steps=30)
    after = run.summary["eval"]["after"]
    assert after["accuracy"] > 0.9 and (after["length_baseline"], after["shorter_won_pairs"]) == (1, 0)
    indices = [
        capsys.readouterr().out,
        (run.path / "report.html").read_text(),
        (run.model / "README.md").read_text(),
    ]
    for warning in ("not shown to beat", "cannot tell quality from length", "follows length", "twice raises"):
        assert all(warning in index for index in indices)


def test_the_cards_mistakes_are_text_and_stay_out_of_the_shared_model(reward_recipe, tmp_path):
    wrong = [{"prompt": "<script>Q1", "chosen": "<b>7?", "rejected": "<b>7!"}]
    run = rlhf.train(reward_recipe, {"data.eval": tiny.write_rows(tmp_path / "wrong.jsonl", wrong)}, steps=25)
    page = (run.path / "report.html").read_text()
    assert (
        "&lt;script&gt;Q1" in page and "&lt;b&gt;7!" in page and "<script" not in page and "<b>" not in page
    )
    assert "Q1" not in (run.model / "README.md").read_text()
    files = [path for path in run.path.rglob("*") if path.is_file()]
    assert [
        path.name
        for path in files
        if b"script&gt;Q1" in path.read_bytes() or b"<script>Q1" in path.read_bytes()
    ] == ["report.html"]

    run.report.unlink()  # The text is found again in the data,
    assert rlhf.report(run.path).read_text() == page
    (tmp_path / "wrong.jsonl").unlink()  # or in the page.
    assert rlhf.report(run.path).read_text() == page
    run.report.unlink()
    assert "data have moved or changed" in rlhf.report(run.path).read_text()

    released = run.summary | {"mistakes": [wrong[0] | {"confidence": 0.9}]}
    (run.path / "summary.json").write_text(json.dumps(released))
    assert "&lt;b&gt;7!" in rlhf.report(run.path).read_text()
