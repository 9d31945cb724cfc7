"""Reward models pass between TRL and this package with their scores."""

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig
from trl import RewardConfig, RewardTrainer

import rlhf
from rlhf.data.rows import as_messages

ROWS = [
    {
        "prompt": as_messages(f"Q{n}"),
        "chosen": as_messages(f"{n * 7}!", "assistant"),
        "rejected": as_messages("no" * n, "assistant"),
    }
    for n in range(1, 5)
]


def trl_trainer(model, folder, **options):
    config = RewardConfig(
        str(folder),
        max_steps=3,
        learning_rate=1e-2,
        bf16=False,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
    )
    pairs = Dataset.from_list(ROWS)
    return RewardTrainer(str(model), config, train_dataset=pairs, eval_dataset=pairs, **options)


def our_loss(model):
    score = rlhf.RewardModel.load(model).score
    chosen, rejected = (
        torch.tensor(score([row["prompt"] for row in ROWS], [row[side] for row in ROWS]))
        for side in ("chosen", "rejected")
    )
    return pytest.approx(F.softplus(rejected - chosen).mean().item(), abs=1e-4)


def test_trl_scores_our_model_as_we_do(reward_recipe, tmp_path):
    run = rlhf.train(reward_recipe)
    assert trl_trainer(run.model, tmp_path).evaluate()["eval_loss"] == our_loss(run.model)


@pytest.mark.parametrize("lora", [None, LoraConfig(task_type="SEQ_CLS", r=2)], ids=["whole", "lora"])
def test_we_score_trls_model_as_it_does(chat_model, tmp_path, lora):
    trainer = trl_trainer(chat_model, tmp_path, peft_config=lora)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    assert trainer.evaluate()["eval_loss"] == our_loss(tmp_path / "saved")
