"""Time TRL's PPO (`trl.experimental.ppo`, trl 1.12.0) on the work that a JSON file describes.

The file gives `model`, `reward_model`, `prompt_ids`, `batch_size`, `new_tokens`, `epochs`, `steps`, `lr` and
`kl_coefficient`. The last line printed is `{"step_ends": [Unix time of each], "peak_gib": peak RSS}`.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    TrainerCallback,
)
from trl.experimental.ppo import PPOConfig, PPOTrainer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class StepClock(TrainerCallback):
    """Notes when each step ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.time())


def load_tokenizer(name: str, prompts: list[list[int]]) -> PreTrainedTokenizerBase:
    """TRL masks every pad id, so pad with a special token that is neither EOS nor part of a prompt."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    taken = {tokenizer.eos_token_id}.union(*prompts)
    free = [i for i, token in tokenizer.added_tokens_decoder.items() if token.special and i not in taken]
    if not free:
        raise SystemExit(f"{name} has no special token to spare for padding")
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(max(free))
    return tokenizer


def train(work: dict[str, Any], dtype: torch.dtype, micro_batch: int, rollout_batch: int) -> list[float]:
    """Run the steps and return the time at which each ended."""
    torch.manual_seed(0)
    tokenizer = load_tokenizer(work["model"], work["prompt_ids"])
    policy, reference = (AutoModelForCausalLM.from_pretrained(work["model"], dtype=dtype) for _ in range(2))
    reward, value = (
        AutoModelForSequenceClassification.from_pretrained(work["reward_model"], num_labels=1, dtype=dtype)
        for _ in range(2)
    )
    for model in (policy, reference, reward, value):
        model.config.use_cache = False  # Only generation needs a cache, and it has its own switch.
    policy.generation_config.use_cache = True
    policy.generation_config.pad_token_id = tokenizer.pad_token_id
    prompts = Dataset.from_dict({"input_ids": work["prompt_ids"]})
    clock = StepClock()
    with tempfile.TemporaryDirectory() as output_dir:
        config = PPOConfig(
            output_dir=output_dir,
            total_episodes=work["steps"] * work["batch_size"],
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=work["batch_size"] // micro_batch,
            local_rollout_forward_batch_size=rollout_batch,
            num_mini_batches=1,
            num_ppo_epochs=work["epochs"],
            response_length=work["new_tokens"],
            temperature=1.0,
            stop_token="eos",
            kl_coef=work["kl_coefficient"],
            learning_rate=work["lr"],
            lr_scheduler_type="constant",
            optim="adamw_torch_fused",
            bf16=False,  # This means autocast; the weights' own type sets the precision here.
            use_cpu=not torch.cuda.is_available(),
            gradient_checkpointing=False,
            num_sample_generations=0,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = PPOTrainer(config, tokenizer, policy, reference, reward, prompts, value, callbacks=[clock])
        # TRL's loader always shuffles, and on its last batch Accelerate updates after every micro-batch.
        # A plain one keeps both the order of the prompts and the number of updates.
        trainer.dataloader = DataLoader(prompts, work["batch_size"], collate_fn=trainer.data_collator)
        trainer.train()
    return clock.ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="JSON file that describes the work")
    parser.add_argument("--precision", choices=DTYPES, default="fp32", help="type of the weights")
    parser.add_argument("--micro-batch", type=int, default=8, help="rows in a training pass")
    parser.add_argument("--rollout-batch", type=int, help="rows generated and scored at once (default: all)")
    args = parser.parse_args()
    work = json.loads(args.work.read_text())
    rollout_batch = work["batch_size"] if args.rollout_batch is None else args.rollout_batch
    if any(rows < 1 or work["batch_size"] % rows for rows in (args.micro_batch, rollout_batch)):
        parser.error("--micro-batch and --rollout-batch must divide batch_size")
    if len(work["prompt_ids"]) < work["steps"] * work["batch_size"]:
        parser.error("prompt_ids must hold steps x batch_size prompts")
    step_ends = train(work, DTYPES[args.precision], args.micro_batch, rollout_batch)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Bytes on macOS, KiB elsewhere.
    peak_gib = peak / (2**30 if sys.platform == "darwin" else 2**20)
    print(json.dumps({"step_ends": step_ends, "peak_gib": peak_gib}))


if __name__ == "__main__":
    main()
