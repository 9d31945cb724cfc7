"""TRL's side of the GRPO, reward, DPO and SFT benchmarks."""

import tempfile
from typing import Any

from datasets import Dataset
from side import DTYPES, read_work, report, result, shortness
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    RewardConfig,
    RewardTrainer,
    SFTConfig,
    SFTTrainer,
)
from trl_settings import StepClock, adapters, shared_settings


def grpo(work: dict[str, Any], folder: str, **own: Any) -> Any:
    config = GRPOConfig(
        **shared_settings(work, folder, work["batch_size"]),
        **own,
        num_generations=work["group_size"],
        max_completion_length=work["new_tokens"],
        beta=work["kl_coefficient"],
        shuffle_dataset=False,
    )
    rows = Dataset.from_list([{"prompt": row["prompt"]} for row in work["grpo_rows"]])
    return GRPOTrainer(
        work["model"], shortness, config, train_dataset=rows, peft_config=adapters(work, "CAUSAL_LM")
    )


def reward(work: dict[str, Any], folder: str, **own: Any) -> Any:
    config = RewardConfig(
        **shared_settings(work, folder, work["pairs"]),
        **own,
        max_length=work["pair_tokens"],
        train_sampling_strategy="sequential",
    )
    rows = Dataset.from_list(work["reward_rows"]).remove_columns("ids")
    return RewardTrainer(work["model"], config, train_dataset=rows, peft_config=adapters(work, "SEQ_CLS"))


def dpo(work: dict[str, Any], folder: str, **own: Any) -> Any:
    config = DPOConfig(
        **shared_settings(work, folder, work["pairs"]),
        **own,
        max_length=work["pair_tokens"],
        train_sampling_strategy="sequential",
    )
    rows = Dataset.from_list(work["dpo_rows"]).remove_columns("ids")
    return DPOTrainer(work["model"], args=config, train_dataset=rows, peft_config=adapters(work, "CAUSAL_LM"))


def sft(work: dict[str, Any], folder: str, **own: Any) -> Any:
    """A step is one epoch, with packing too: there are then fewer micro-batches than it would accumulate."""
    packing = work.get("packing", 0)
    config = SFTConfig(
        **shared_settings(work, folder, work["dialogues"]),
        **own,
        packing=bool(packing),
        max_length=packing or work["pair_tokens"],
    )
    rows = Dataset.from_list(work["sft_rows"])
    return SFTTrainer(work["model"], config, train_dataset=rows, peft_config=adapters(work, "CAUSAL_LM"))


def measure(work: dict[str, Any]) -> dict[str, Any]:
    clock = StepClock()
    with tempfile.TemporaryDirectory() as folder:
        build = {"grpo": grpo, "reward": reward, "dpo": dpo, "sft": sft}[work["job"]]
        trainer = build(
            work, folder, max_steps=work["steps"], model_init_kwargs={"dtype": DTYPES[work["precision"]]}
        )
        trainer.add_callback(clock)
        trainer.train()
    return result(clock.ends)


if __name__ == "__main__":
    report(measure(read_work()))
