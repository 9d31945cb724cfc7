"""SFT and DPO, against their losses written out over plain `transformers`."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import rlhf
from rlhf.cli import main
from rlhf.data.splits import read_examples, read_prompts
from rlhf.models.backbone import Backbone
from rlhf.recipe.data import DataSettings
from tests import tiny

ROWS = [{"prompt": f"Q{n}", "chosen": "yes" + "!" * n, "rejected": "no"} for n in range(6)]
USER, ASSISTANT = ({"role": role, "content": role} for role in ("user", "assistant"))


@pytest.fixture
def recipe(tmp_path, chat_model):
    data = {"train": tiny.write_rows(tmp_path / "pairs.jsonl", ROWS)}
    keys = {"model": chat_model, "data": data, "precision": "fp32", "steps": 3, "batch_size": 6}
    return keys | {
        "optimizer": {"lr": 1e-3, "eps": 1e-4, "schedule": "constant"},
        "output": str(tmp_path / "run"),
    }


def completion_log_probs(model, side):
    """For each row, [completion tokens], the end of the turn among them."""
    tokenizer = tiny.make_tokenizer()
    prompts = [tokenizer.encode(f"<turn>user\n{row['prompt']}<end><turn>assistant\n") for row in ROWS]
    completions = [tokenizer.encode(f"{row[side]}<end>", add_special_tokens=False) for row in ROWS]
    return [tiny.plain_log_prob(model, *pair) for pair in zip(prompts, completions, strict=True)]


def lead(model):
    chosen, rejected = (
        torch.stack([own.sum() for own in completion_log_probs(model, side)])
        for side in ("chosen", "rejected")
    )
    return chosen - rejected


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_three_steps_equal_adam_on_the_written_out_loss(recipe, chat_model, task):
    run, model = (
        rlhf.train(recipe, task=task, token_budget=70),
        AutoModelForCausalLM.from_pretrained(chat_model),
    )
    adam, start = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-4), lead(model).detach()
    for line in run.metrics:
        if task == "sft":
            loss = -torch.cat(completion_log_probs(model, "chosen")).mean()
        else:
            loss = -F.logsigmoid(0.1 * (lead(model) - start)).mean()
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
        adam.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
    assert_close(
        AutoModelForCausalLM.from_pretrained(run.model).state_dict(), model.state_dict(), atol=2e-5, rtol=0
    )


@pytest.mark.parametrize(
    "changes", [{"task": "sft", "sharding": "ddp"}, {"task": "dpo", "sharding": "fsdp"}], ids=str
)
def test_two_processes_and_a_resume_reach_the_same_weights(recipe, tmp_path, changes, monkeypatch):
    recipe |= {"task": changes["task"], "token_budget": 70, "batch_size": 5}
    whole = rlhf.train(recipe, output=tmp_path / "whole")
    rlhf.train(recipe, steps=1)
    if changes["sharding"] == "fsdp":  # As `accelerate launch` asks for it.
        for key in ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING"):
            monkeypatch.setenv(key, "true")
    spread = rlhf.train(recipe | changes, processes=2)
    assert_close(*(load_file(run.model / "model.safetensors") for run in (spread, whole)), atol=2e-5, rtol=0)


def test_dpo_with_lora_in_bf16_learns_and_eval_sets_it_against_its_start(recipe):
    def starts_with_y(completions):
        return [float(text.startswith("y")) for text in completions]

    changes = {"optimizer.lr": 2e-2, "trl": {"loss_type": ["sigmoid", "sft"]}, "precision": "bf16"}
    run = rlhf.train(recipe, changes, task="dpo", lora={"rank": 8}, steps=25)
    assert [run.summary["eval"][side]["accuracy"] for side in ("before", "after")] == [0.5, 1]
    result = rlhf.evaluate(
        run.path, rewards=[{"function": starts_with_y}], generation={"max_new_tokens": 2}, samples=64
    )
    assert result["change"]["reward"]["low"] > 0


def test_a_base_model_learns_to_write_its_example_and_stop(recipe, base_model, tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "alpaca.jsonl", [{"instruction": "Say", "output": " hi"}])
    run = rlhf.train(
        recipe, {"data.train": rows, "optimizer.lr": 2e-2}, task="sft", model=base_model, steps=60
    )
    ids = tiny.make_tokenizer()("Say", return_tensors="pt").input_ids
    written = AutoModelForCausalLM.from_pretrained(run.model).generate(ids, max_new_tokens=9)[
        0, ids.shape[1] :
    ]
    assert tiny.make_tokenizer().decode(written) == " hi<eos>"
    assert main(["train", str(run.path / "recipe.yaml"), "--dry_run", f"--output={tmp_path / 'new'}"]) == 0
    assert "learns to write, in 4 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "p", "completion": "c"}, [("p", "c")]),
        ({"question": "p", "answer": "c"}, [("p", "c")]),
        ({"Question": "p", "Answer": "c"}, [("p", "c")]),
        ({"prompt": "user", "messages": [USER, ASSISTANT, USER]}, [([USER], "assistant")]),
        ({"text": "c"}, [("", "c")]),
        ({"prompt": "p", "response_a": "a", "response_b": "c", "winner": "b"}, [("p", "c")]),
        (
            {"messages": [USER, ASSISTANT] * 2},
            [([USER, ASSISTANT, USER], "assistant"), ([USER], "assistant")],
        ),
    ],
)
def test_each_layout_gives_its_examples(tmp_path, row, expected):
    rows = read_examples(DataSettings(train=tiny.write_rows(tmp_path / "rows.jsonl", [row]))).train
    assert [(own.prompt, own.completions[0]) for own in rows] == expected


def test_no_completion_is_learned_from_a_tie_or_against_its_scores(tmp_path, capsys):
    rows = [ROWS[0] | {"score_chosen": own, "score_rejected": 2} for own in (1, 2, 3)]
    assert main(["data", tiny.write_rows(tmp_path / "rows.jsonl", rows), "--sft"]) == 0
    printed = capsys.readouterr()
    assert len(printed.out.splitlines()) == 1 and "1 of 3 rows are usable" in printed.err


def test_a_whole_text_is_not_wrapped_in_the_template(recipe, tmp_path):
    rows = tiny.write_rows(tmp_path / "texts.jsonl", [{"text": "a"}, {"text": "<bos><turn>a<end>"}])
    examples = rlhf.trainer(recipe, {"data.train": rows}, task="sft").dataset
    letter = tiny.make_tokenizer().convert_tokens_to_ids("a")
    expected = [[tiny.BOS, letter, tiny.EOS], [tiny.BOS, tiny.TURN, letter, tiny.END]]
    assert list(map(examples.encode, examples.train)) == [([ids], 1) for ids in expected]


def test_sft_holds_out_the_dialogues_that_rl_does(tmp_path):
    rows = [{"messages": [USER | {"content": str(n)}, ASSISTANT] * 2} for n in range(200)]
    settings = DataSettings(train=tiny.write_rows(tmp_path / "rows.jsonl", rows))
    first, second = ({row.where for row in read(settings).eval} for read in (read_examples, read_prompts))
    assert first == second and len(first) > 2


def test_keys_that_trl_would_not_get_to_use_are_refused(recipe):
    with pytest.raises(rlhf.UserError, match="learning_rate is not one of the loss's keys"):
        rlhf.train(recipe, task="dpo", trl={"learning_rate": 1})


def test_a_dialogues_turns_share_a_batch_and_a_pass(recipe, tmp_path, monkeypatch):
    rows = [{"messages": [USER | {"content": f"{n}"}, ASSISTANT] * 3} for n in range(4)]
    data = {"train": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    trainer, passes, run = rlhf.trainer(recipe, task="sft", data=data, batch_size=3), [], Backbone.run
    monkeypatch.setattr(Backbone, "run", lambda self, ids, *rest: passes.append(ids) or run(self, ids, *rest))
    for _ in rows:
        trainer.step()
    template = tiny.make_tokenizer(tiny.TEMPLATE).apply_chat_template
    assert sorted(ids.tolist() for ids in passes) == [template(row["messages"])["input_ids"] for row in rows]
