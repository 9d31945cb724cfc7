"""Time models, sizes and interfaces that nothing was tuned on. Start it with `scripts/benchmark breadth`."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from language import print_table, product_rate, rows_of, sides_of
from random_models import save_model, save_pairs
from side import DTYPES
from work import write_work

from rlhf.models.hardware import compute_dtype, default_device
from rlhf.models.loading import load_config


class Case(NamedTuple):
    job: str
    model: str
    """A Hub id, or "small": a random Llama of four layers, whose completions average a third of the limit."""
    sizes: dict[str, int]
    peer_micro_batch: int
    """0 leaves the peer out."""


CASES = {
    "GPT-2": Case("ppo", "distilbert/distilgpt2", {"batch_size": 8}, 8),
    "Pythia": Case("grpo", "EleutherAI/pythia-160m", {"batch_size": 8}, 4),
    "360M": Case("reward", "HuggingFaceTB/SmolLM2-360M-Instruct", {"pairs": 4}, 1),
    "LoRA": Case("grpo", "HuggingFaceTB/SmolLM2-135M-Instruct", {"batch_size": 8, "lora_rank": 16}, 2),
    "8-token prompts": Case("grpo", "small", {"prompt_tokens": 8}, 16),
    "2,000-token prompts": Case(
        "grpo", "small", {"prompt_tokens": 2000, "pair_tokens": 4000, "batch_size": 8}, 2
    ),
    "completions up to 2,000": Case("grpo", "small", {"new_tokens": 2000, "batch_size": 8}, 2),
    "batch of 1": Case("ppo", "small", {"batch_size": 1, "group_size": 1}, 1),
    "batch of 256": Case("ppo", "small", {"batch_size": 256, "prompt_tokens": 32}, 32),
    "batch of 16": Case("ppo", "distilbert/distilgpt2", {"batch_size": 16}, 0),
    "batch of 160": Case("ppo", "distilbert/distilgpt2", {"batch_size": 160}, 0),
}


def measure(name: str, arguments: argparse.Namespace, folder: Path) -> list[list[str]]:
    job, model, sizes, micro_batch = CASES[name]
    data, steps = arguments.data, arguments.steps
    if model == "small":
        model = save_model(folder / "small", "small", sizes.get("new_tokens", 48) // 3)
        longest = sizes.get("prompt_tokens", 128) - 3
        data = save_pairs(
            folder / "pairs.jsonl", 2 * steps * max(sizes.get("batch_size", 16), 16), longest, longest // 2
        )
    work = write_work(folder, model, data, steps, **sizes)
    precision = "bf16" if compute_dtype("auto", default_device()) == DTYPES["bf16"] else "fp32"
    theirs, *_, ours = sides_of(job, precision, arguments.peers, [micro_batch or 1])
    ours.settings["precision"] = "auto"
    sides = [theirs, ours] if micro_batch else [ours]
    for side in sides:
        side.run(work)
    rate = product_rate(compute_dtype("auto", default_device(), load_config(model).model_type))
    return [[f"{name}, {job}", *row[1:]] for row in rows_of(job, sides, rate)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="preference pairs")
    parser.add_argument("--peers", required=True, help="the folder that holds each release of TRL")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--steps", type=int, default=3, help="the first counts as start-up")
    arguments, rows = parser.parse_args(), []
    for name in arguments.cases:
        print(name, file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            rows += measure(name, arguments, Path(folder))
    print_table(rows)


if __name__ == "__main__":
    main()
