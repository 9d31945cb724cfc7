"""What all of TRL's sides share."""

from typing import Any

import torch
from peft import LoraConfig
from side import now
from transformers import TrainerCallback

# It would plan anew for each length, and so for each token that is sampled.
torch.backends.cuda.enable_cudnn_sdp(False)


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(now())


def shared_settings(work: dict[str, Any], folder: str, rows: int) -> dict[str, Any]:
    """For one update on `rows` rows."""
    micro_batch = min(work["micro_batch"], rows)
    return {
        "output_dir": folder,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rows // micro_batch,
        "learning_rate": work["lr"],
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "bf16": False,  # This means autocast; the weights' own type sets the precision here.
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def adapters(work: dict[str, Any], task: str) -> LoraConfig | None:
    rank = work["lora_rank"]
    return (
        LoraConfig(task_type=task, r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None
    )
