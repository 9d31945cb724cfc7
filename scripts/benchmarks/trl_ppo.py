"""TRL's side of the PPO benchmark: `trl.experimental.ppo`, whose last release is 1.12.0."""

import tempfile
from typing import Any

import torch
from datasets import Dataset
from side import DTYPES, read_work, report, result
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerBase,
)
from trl.experimental.ppo import PPOConfig, PPOTrainer
from trl_settings import StepClock, adapters, shared_settings


def load_tokenizer(name: str, prompts: list[list[int]]) -> PreTrainedTokenizerBase:
    """TRL masks every pad id, so pad with a special token that is neither EOS nor part of a prompt."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    taken = {tokenizer.eos_token_id}.union(*prompts)
    free = [i for i, token in tokenizer.added_tokens_decoder.items() if token.special and i not in taken]
    if not free:
        raise SystemExit(f"{name} has no special token to spare for padding")
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(max(free))
    return tokenizer


def measure(work: dict[str, Any]) -> dict[str, Any]:
    dtype, prompt_ids = DTYPES[work["precision"]], [row["ids"] for row in work["ppo_rows"]]
    torch.manual_seed(0)
    tokenizer = load_tokenizer(work["model"], prompt_ids)
    policy, reference = (AutoModelForCausalLM.from_pretrained(work["model"], dtype=dtype) for _ in range(2))
    reward, value = (
        AutoModelForSequenceClassification.from_pretrained(work["reward_model"], num_labels=1, dtype=dtype)
        for _ in range(2)
    )
    for model in (policy, reference, reward, value):
        model.config.use_cache = False  # Only generation needs a cache, and it has its own switch.
    policy.generation_config.use_cache = True
    policy.generation_config.pad_token_id = tokenizer.pad_token_id
    prompts = Dataset.from_dict({"input_ids": prompt_ids})
    clock, lora = StepClock(), adapters(work, "CAUSAL_LM")
    reference = None if lora else reference
    with tempfile.TemporaryDirectory() as output_dir:
        config = PPOConfig(
            **shared_settings(work, output_dir, work["batch_size"]),
            total_episodes=work["steps"] * work["batch_size"],
            local_rollout_forward_batch_size=work["batch_size"],
            num_mini_batches=1,
            num_ppo_epochs=work["epochs"],
            response_length=work["new_tokens"],
            temperature=1.0,
            stop_token="eos",
            kl_coef=work["kl_coefficient"],
            num_sample_generations=0,
        )
        trainer = PPOTrainer(
            config, tokenizer, policy, reference, reward, prompts, value, callbacks=[clock], peft_config=lora
        )
        # TRL's loader always shuffles, and on its last batch Accelerate updates after every micro-batch.
        # A plain one keeps both the order of the prompts and the number of updates.
        trainer.dataloader = DataLoader(prompts, work["batch_size"], collate_fn=trainer.data_collator)
        trainer.train()
    return result(clock.ends)


if __name__ == "__main__":
    report(measure(read_work()))
