"""Agreement, learning, a resume, speed beside TRL, and LoRA's memory. Start it with scripts/gpu-check."""

import argparse
import gc
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from language import print_table, product_rate, rows_of, sides_of
from random_models import save_model, save_pairs
from safetensors.torch import load_file
from side import DTYPES, now
from transformers import AutoModelForCausalLM
from work import write_work

import rlhf
from rlhf.core.policy import Needs
from rlhf.models import varlen_attention
from rlhf.models.hardware import default_device
from rlhf.models.memory import GIB, cache_bytes
from rlhf.rollouts.sampler import Request

FULL = {
    "batch_size": 64,
    "group_size": 8,
    "prompt_tokens": 256,
    "new_tokens": 256,
    "pairs": 64,
    "pair_tokens": 512,
}
TINY = {"batch_size": 8, "group_size": 4, "prompt_tokens": 24, "new_tokens": 8, "pairs": 4, "pair_tokens": 48}
TOLERANCES = {"fp32": 1e-3, "bf16": 0.1}
REQUIRED = {"ppo": 3, "grpo": 3, "reward": 2}


def low_share(completion_ids: list[list[int]]) -> list[float]:
    return [fmean(token < 150 for token in ids) for ids in completion_ids]


class Check:
    def __init__(self, folder: Path, tiny: bool, peers: Path) -> None:
        self.folder, self.tiny, self.peers, self.sizes = folder, tiny, peers, TINY if tiny else FULL
        self.pairs = save_pairs(
            folder / "pairs.jsonl", 4 * self.sizes["batch_size"], self.sizes["prompt_tokens"] - 8
        )

    def recipe(self, shape: str, **changes: Any) -> dict[str, Any]:
        shape = "tiny" if self.tiny else shape
        if not (model := self.folder / shape).exists():
            save_model(model, shape, mean_length=self.sizes["new_tokens"])
        return {
            "task": "policy",
            "model": str(model),
            "data": {"train": self.pairs, "max_eval_rows": 8},
            "rewards": [{"function": low_share}],
            "generation": {"max_new_tokens": self.sizes["new_tokens"]},
            "batch_size": self.sizes["batch_size"],
            "steps": 2,
        } | changes

    def agreement(self, precision: str) -> dict[str, Any]:
        """The sampler's and the learner's log-probabilities, against the plain pass in fp32."""
        trainer = rlhf.trainer(self.recipe("small", precision=precision))
        rollout, _ = trainer.collector.collect([trainer.prompts.train[row // 2] for row in range(8)], [0])
        plain = AutoModelForCausalLM.from_pretrained(trainer.recipe.model, dtype=torch.float32).to(
            trainer.device
        )
        expected = torch.cat(
            [
                plain(torch.tensor([prompt + completion], device=trainer.device))
                .logits[0, len(prompt) - 1 : -1]
                .log_softmax(dim=1)[range(len(completion)), completion]
                for prompt, completion in zip(rollout.data.prompts, rollout.data.completions, strict=True)
            ]
        )
        found = {
            "sampler": rollout.sampler_log_prob,
            "learner": trainer.learner.policy(rollout, Needs()).log_prob,
        }
        errors = {
            name: (cells[rollout.action_mask] - expected).abs().max().item() for name, cells in found.items()
        }
        return errors | {
            "passed": max(errors.values()) <= TOLERANCES[precision],
            "replays_graphs": trainer.sampler._replayer._record is not None,
            "variable_length_attention": any(varlen_attention._WORKS.values()),
        }

    def learning(self) -> dict[str, Any]:
        changes = {
            "optimizer": {"lr": 5e-3},
            "generation": {"max_new_tokens": 8},
            "steps": 30,
            "batch_size": 32,
        }
        trainer = rlhf.trainer(self.recipe("tiny", **changes))
        rewards = [trainer.step()["reward"] for _ in range(trainer.steps)]
        return {"first": rewards[0], "last": rewards[-1], "passed": rewards[-1] > rewards[0] + 0.2}

    def resume(self) -> dict[str, Any]:
        recipe = self.recipe(
            "tiny", optimizer={"lr": 1e-3, "schedule": "constant", "eps": 1e-4}, precision="fp32"
        )
        rlhf.train(recipe, steps=1, output=self.folder / "resumed")
        runs = [rlhf.train(recipe, output=self.folder / name) for name in ("resumed", "unbroken")]
        ours, expected = (load_file(run.model / "model.safetensors") for run in runs)
        error = max((ours[name] - expected[name]).abs().max().item() for name in expected)
        return {"largest_difference": error, "passed": error <= 1e-5}

    def decoding(self, shape: str) -> dict[str, Any]:
        """Each step must read the weights, and the cache of every live row."""
        trainer, steps = (
            rlhf.trainer(self.recipe(shape, freeze=0.99, reference_kl={"coefficient": 0})),
            self.sizes["new_tokens"],
        )
        prompts = [trainer.prompts.train[row].ids for row in range(self.sizes["batch_size"])]
        for _ in range(2):
            started, completions = (
                now(),
                trainer.sampler.generate([Request(ids, steps, [0, row]) for row, ids in enumerate(prompts)]),
            )
        seconds, lengths = now() - started, [len(completion.ids) for completion in completions]
        cached = sum(
            (len(prompt) + length / 2) * length for prompt, length in zip(prompts, lengths, strict=True)
        )
        read = max(lengths) * trainer.memory_estimate.size * trainer.dtype.itemsize + cached * cache_bytes(
            trainer.model.config, trainer.dtype
        )
        return {
            "seconds": seconds,
            "mean_length": fmean(lengths),
            "share_of_bandwidth": read / seconds / bandwidth(),
        }

    def speed(self, shape: str, job: str) -> dict[str, Any]:
        folder = self.folder / f"work-{shape}"
        if not folder.exists():
            folder.mkdir()
            write_work(folder, self.recipe(shape)["model"], self.pairs, steps=2, **self.sizes)
        precision = "fp32" if self.tiny else "bf16"
        sides = sides_of(job, precision, str(self.peers), [self.sizes["batch_size"] // 4])
        sides = [side for side in sides if "TRL" not in side.name or self.peers.is_dir()]
        for side in sides:
            side.run(folder / "work.json")
        print_table(rows := rows_of(job, sides, product_rate(DTYPES[precision])))
        result: dict[str, Any] = {"sides": {side.name: side.rounds[0] for side in sides}, "table": rows}
        if self.peers.is_dir():
            result["speed"] = {side.name: sides[0].steady[0] / side.steady[0] for side in sides[1:]}
            result["passed"] = self.tiny or min(result["speed"].values()) >= REQUIRED[job]
        return result

    def lora_in_24_gib(self) -> dict[str, Any]:
        """The allocator is held to 24 GiB, as a smaller card would hold it. So this item comes last."""
        recipe = self.recipe("7B", lora={}, batch_size=8, token_budget=2048, activation_checkpointing=True)
        if on_gpu := torch.cuda.is_available():
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(min(24 * GIB / torch.cuda.mem_get_info()[1], 1.0))
            torch.cuda.reset_peak_memory_stats()
        seconds = rlhf.trainer(recipe).step()["seconds"]
        return {"seconds": seconds, "peak_gib": torch.cuda.max_memory_allocated() / GIB if on_gpu else None}

    def items(self) -> dict[str, Callable[[], dict[str, Any]]]:
        items = {f"agreement {precision}": partial(self.agreement, precision) for precision in DTYPES}
        items |= {"learning": partial(self.learning), "resume": partial(self.resume)}
        for shape in ["tiny"] if self.tiny else ["0.5B", "1.5B"]:
            items[f"decoding {shape}"] = partial(self.decoding, shape)
            items |= {f"{job} {shape}": partial(self.speed, shape, job) for job in REQUIRED}
        return {**items, "lora": self.lora_in_24_gib}


def bandwidth() -> float:
    """Bytes a second that a large copy reads and writes."""
    source = torch.ones(2**28 if torch.cuda.is_available() else 2**24, device=default_device())
    target, started = source.clone(), now()
    for _ in range(10):
        target.copy_(source)
    return 20 * source.nbytes / (now() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument(
        "--peers", type=Path, required=True, help="as scripts/benchmark fills it; without it, no TRL"
    )
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--only", nargs="+", default=[""], help="items whose names hold one of these words")
    parser.add_argument("--minutes", type=float, default=8, help="no item starts after this")
    arguments, started = parser.parse_args(), time.monotonic()
    if not (arguments.tiny or torch.cuda.is_available()):
        sys.exit("There is no GPU here. --tiny runs on a CPU.")
    results: dict[str, Any] = {}
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        for name, item in Check(Path(folder), arguments.tiny, arguments.peers.resolve()).items().items():
            if not any(word in name for word in arguments.only):
                continue
            try:
                in_time = time.monotonic() - started < 60 * arguments.minutes
                results[name] = item() if in_time else {"skipped": "out of time; run it with --only"}
            except (Exception, SystemExit):
                results[name] = {"passed": False, "error": traceback.format_exc()}
            gc.collect()
            torch.cuda.empty_cache()
            arguments.out.write_text(
                json.dumps({"device": device, "torch": torch.__version__, "items": results}, indent=2)
            )
    if failed := [name for name, result in results.items() if result.get("passed") is False]:
        sys.exit(f"Failed: {', '.join(failed)}. See {arguments.out}.")


if __name__ == "__main__":
    main()
