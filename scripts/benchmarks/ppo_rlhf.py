"""This project's side of the PPO benchmark. `ppo.py` starts it, and reads the JSON on its last line."""

import argparse
import json
import resource
import time
from pathlib import Path

import rlhf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--precision", required=True)
    parser.add_argument("--critic", required=True)
    arguments = parser.parse_args()
    work = json.loads(arguments.work.read_text())

    trainer = rlhf.trainer(
        {
            "task": "policy",
            "model": work["model"],
            "data": {
                "train": work["prompts"],
                "eval": work["prompts"],
                "max_prompt_tokens": work["prompt_tokens"],
            },
            "rewards": [{"model": work["reward_model"]}],
            # The value clip and λ are TRL's defaults.
            "algorithm": {"epochs": work["epochs"], "minibatches": 1, "value_clip": 0.2, "gae_lambda": 0.95},
            "critic": arguments.critic,
            "critic_init": "reward" if arguments.critic == "separate" else "policy",
            "reference_kl": {"coefficient": work["kl_coefficient"]},
            "generation": {"max_new_tokens": work["new_tokens"]},
            "optimizer": {"lr": work["lr"], "schedule": "constant"},
            "precision": arguments.precision,
            "steps": work["steps"],
            "batch_size": work["batch_size"],
        }
    )
    step_ends = []
    for _ in range(trainer.steps):
        trainer.step()
        step_ends.append(time.time())
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps({"step_ends": step_ends, "peak_gib": peak_gib}))


if __name__ == "__main__":
    main()
