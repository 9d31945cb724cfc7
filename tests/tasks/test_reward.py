"""The reward-model trainer on tiny models, against plain `transformers`."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rlhf
from rlhf.data.rows import as_messages
from rlhf.reward.preferences import calibration_error, preference_loss, wins
from tests import tiny

# Its pad token is its EOS, which also ends each turn.
ENDS_IN_PAD = tiny.TEMPLATE.replace("<end>", "<eos>")
# It drops a reply's thinking once another turn follows, so the prompt's ids are not a prefix of the whole.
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


def plain_scores(model, tokenizer, prompts, replies):
    """As a user of transformers would: one padded batch."""
    rows = list(zip(prompts, replies, strict=True))
    if tokenizer.chat_template:
        dialogues = [as_messages(prompt) + as_messages(reply, "assistant") for prompt, reply in rows]
        batch = tokenizer.apply_chat_template(dialogues, padding=True, return_tensors="pt")
    else:
        batch = tokenizer([prompt + reply for prompt, reply in rows], padding=True, return_tensors="pt")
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


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_learns_and_scores_the_same_in_plain_transformers(reward_recipe, tmp_path, kind):
    run = rlhf.train(reward_recipe, model=save_kind(tmp_path / "start", kind), steps=25)
    after = run.summary["eval"]["after"]
    assert (after["accuracy"], after["length_baseline"]) == (1, 0.5)
    prompts, replies = ["hidden|Q1", "A longer question", "Q2", "Q2"], ["7!", "?", "14 and more?", "14!"]
    expected = plain_scores(*open_plain(run.model), prompts, replies)
    assert rlhf.RewardModel.load(run.path).score(prompts, replies) == pytest.approx(
        expected.tolist(), abs=1e-4
    )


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

    trainer.weights.step = lambda: None  # Leaves the gradients in place.
    assert trainer.step()["loss"] == pytest.approx(loss.item(), abs=1e-5)
    gradients = [[p.grad for p in side.parameters()] for side in (trainer.model, plain)]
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
    run = rlhf.train(reward_recipe, {"chat.system": "Judge."})
    prompts = [as_messages("Judge.", "system") + as_messages(f"Q{n}") for n in range(24, 34)] * 2
    replies = [f"{n * 7}{mark}" for mark in "!?" for n in range(24, 34)]
    expected = plain_scores(*open_plain(run.model), prompts, replies)
    assert json.loads((run.model / "config.json").read_text())["rlhf"]["offset"] == pytest.approx(
        expected.mean().item(), abs=1e-5
    )
    assert rlhf.RewardModel.load(run.model).score(["Q24"], ["168!"]) == pytest.approx(
        [expected[0].item()], abs=1e-5
    )


def test_training_can_go_on_from_a_reward_model(reward_recipe):
    first = rlhf.train(reward_recipe, steps=10)
    second = rlhf.trainer(reward_recipe, model=first.model)
    assert second.evaluate() == pytest.approx(first.summary["eval"]["after"], abs=1e-5)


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
    assert len(rlhf.trainer(reward_recipe, data).train_pairs) == 2
    report = capsys.readouterr().err
    assert "1 of 4 rows that have identical sides" in report
    assert "1 of 3 rows that do not fit 40 tokens" in report and "long.jsonl, line 3" in report
