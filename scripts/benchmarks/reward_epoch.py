"""One epoch of reward training beside TRL's RewardTrainer, whose time is extrapolated from its first steps.

    python scripts/benchmarks/reward_epoch.py convincing-train.jsonl.gz

Both train every weight of the same model, on every pair of the file.
"""

import argparse
import tempfile
import time

from datasets import Dataset
from transformers import TrainerCallback
from trl import RewardConfig, RewardTrainer

import rlhf


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pairs")
    parser.add_argument("--peer_steps", type=int, default=50)
    parser.add_argument("--peer_batch", type=int, default=2)
    arguments = parser.parse_args()

    whole = {"data.train": arguments.pairs, "data.held_out": 0, "data.validation_share": 0}
    ours = rlhf.trainer("convincing-reward", whole, epochs=1, freeze=0)
    seconds = sum(ours.step()["seconds"] for _ in range(ours.steps))
    rows = [{"prompt": p.prompt, "chosen": p.chosen, "rejected": p.rejected} for p in ours.train_pairs]
    print(f"rlhf: {seconds:.0f} s for {len(rows):,} pairs in {ours.steps} steps", flush=True)

    # TRL ends each plain text with the EOS token, and an encoder has none.
    ours.tokenizer.eos_token = ours.tokenizer.eos_token or ours.tokenizer.sep_token
    with tempfile.TemporaryDirectory() as folder:
        config = RewardConfig(
            folder,
            max_steps=arguments.peer_steps + 1,
            per_device_train_batch_size=arguments.peer_batch,
            bf16=ours.dtype.itemsize == 2,
            use_cpu=ours.device.type == "cpu",
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            report_to=[],
            save_strategy="no",
        )
        clock, pairs = Clock(), Dataset.from_list(rows)
        RewardTrainer(
            ours.recipe.model, config, train_dataset=pairs, processing_class=ours.tokenizer, callbacks=[clock]
        ).train()
    step = (clock.times[-1] - clock.times[0]) / arguments.peer_steps
    epoch = step * len(rows) / arguments.peer_batch
    print(f"TRL: {step:.2f} s a step, so {epoch:.0f} s: {epoch / seconds:.1f}× as long")


if __name__ == "__main__":
    main()
