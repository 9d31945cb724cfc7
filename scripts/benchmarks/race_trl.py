"""TRL's sides of the race. They take `lr`, `kl`, and the keys of `GIVEN`."""

import tempfile
from typing import Any

import torch
from datasets import Dataset
from race_referee import MODEL, PROMPTS, WORK, Referee
from side import DTYPES
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
    pipeline,
    set_seed,
)
from trl_settings import shared_settings

GIVEN = {"batch": 32, "epochs": 1, "minibatches": 2, "group": 4, "precision": "bf16"} | WORK["settings"]
BATCH, DTYPE, NEW_TOKENS = int(GIVEN["batch"]), DTYPES[GIVEN["precision"]], 20


class Watcher(TrainerCallback):
    """Scores texts with the reward model, and shows them to the referee after their step."""

    def __init__(self) -> None:
        self.model = pipeline("text-classification", WORK["reward_model"], dtype=DTYPE)
        self.referee, self.texts = Referee(), []

    def score(self, texts: list[str]) -> list[float]:
        self.texts += texts
        return [found["score"] for found in self.model(texts, batch_size=BATCH, function_to_apply="none")]

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.referee.start()

    def on_step_end(self, *_: Any, model: Any, **__: Any) -> None:
        texts, self.texts = self.texts, []
        self.referee.after_step(texts, getattr(model, "policy", model).save_pretrained)


def ppo(prompts: list[str], tokenizer: Any, settings: dict[str, Any], watcher: Watcher) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    policy, reference = (AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE) for _ in range(2))
    value = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1, dtype=DTYPE)
    torch.nn.init.zeros_(value.score.weight)
    stand_in, get_reward = torch.nn.Linear(1, 1), ppo_trainer.get_reward

    def by_text(model: Any, ids: torch.Tensor, *more: Any) -> Any:
        """TRL's PPO takes only a reward model with the policy's tokenizer, and this one has its own."""
        if model is not stand_in:
            return get_reward(model, ids, *more)
        return None, torch.tensor(watcher.score(tokenizer.batch_decode(ids, skip_special_tokens=True))), None

    ppo_trainer.get_reward = by_text
    minibatches = int(GIVEN["minibatches"])
    # TRL's batch is the micro-batch × the accumulation steps, and it is cut into `num_mini_batches`.
    settings |= {
        "per_device_train_batch_size": BATCH // minibatches,
        "gradient_accumulation_steps": minibatches,
    }
    config = PPOConfig(
        **settings,
        total_episodes=2 * WORK["most_samples"],
        local_rollout_forward_batch_size=BATCH,
        num_mini_batches=minibatches,
        num_ppo_epochs=int(GIVEN["epochs"]),
        response_length=NEW_TOKENS,
        temperature=1.0,
        stop_token="eos",
        kl_coef=float(GIVEN["kl"]),
        num_sample_generations=0,
    )
    rows = Dataset.from_dict({"input_ids": tokenizer(prompts).input_ids})
    trainer = PPOTrainer(config, tokenizer, policy, reference, stand_in, rows, value, callbacks=[watcher])
    trainer.accelerator.gradient_accumulation_steps = 1  # Or else all minibatches would make one update.
    return trainer


def grpo(prompts: list[str], tokenizer: Any, settings: dict[str, Any], watcher: Watcher) -> Any:
    from trl import GRPOConfig, GRPOTrainer

    def reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        return watcher.score([prompt + text for prompt, text in zip(prompts, completions, strict=True)])

    config = GRPOConfig(
        **settings,
        max_steps=2 * WORK["most_samples"] // BATCH,
        num_generations=int(GIVEN["group"]),
        max_completion_length=NEW_TOKENS,
        beta=float(GIVEN["kl"]),
        disable_dropout=True,
        model_init_kwargs={"dtype": DTYPE},
    )
    rows = Dataset.from_dict({"prompt": prompts})
    return GRPOTrainer(MODEL, reward, config, rows, processing_class=tokenizer, callbacks=[watcher])


def main() -> None:
    set_seed(WORK["seed"])
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.add_special_tokens({"pad_token": tokenizer.convert_ids_to_tokens(200)})
    with tempfile.TemporaryDirectory() as folder:
        settings = shared_settings({"micro_batch": BATCH, "lr": float(GIVEN["lr"])}, folder, BATCH)
        settings |= {"seed": WORK["seed"]}
        (ppo if WORK["side"] == "trl-ppo" else grpo)(PROMPTS, tokenizer, settings, Watcher()).train()


if __name__ == "__main__":
    main()
