"""Agreement, learning, a resume, speed beside TRL, and memory. Start it with scripts/gpu-check."""

import argparse
import gc
import importlib
import json
import multiprocessing
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import language_rlhf
import torch
from language import print_table, product_rate, rows_of, sides_of
from random_models import save_model, save_pairs
from safetensors.torch import load_file
from side import DTYPES, now
from transformers import AutoModelForCausalLM
from work import write_work

import rlhf
from rlhf.core.policy import Needs
from rlhf.models.hardware import default_device
from rlhf.models.memory import GIB, LIBRARIES, cache_bytes
from rlhf.rollouts.sampler import Request

ON_GPU = torch.cuda.is_available()
FULL = {"batch_size": 64, "group_size": 8, "prompt_tokens": 256, "pairs": 64, "pair_tokens": 512}
TINY = {"batch_size": 8, "group_size": 4, "prompt_tokens": 24, "pairs": 4, "pair_tokens": 48}
# The limit on a completion. A random model ends one with a chance of two in this many, at each token.
SHORT, LONG, TINY_TOKENS = 512, 4096, 8
# In a log-probability, and in the gradient as a share of its norm.
TOLERANCES = {"fp32": 1e-3, "bf16": 0.05, "fp16": 0.01}
REQUIRED = {"ppo": 3, "grpo": 3, "reward": 2, "dpo": 2}
# TRL tries each. Where it samples, that is most of its step, and one is enough.
PEER_MICRO_BATCHES = {"ppo": [16], "grpo": [16], "reward": [8, 16], "dpo": [8, 16]}
PEERS = {"trl_ppo.py": "trl-1.12", "trl_newest.py": "trl-1.21"}
SMALL_CARDS = {"lora": (24, {}), "qlora": (15, {"quantization": "4bit", "precision": "fp16"})}


def free_memory() -> None:
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def import_side(script: str, folder: str) -> None:
    sys.path.insert(0, folder)
    sys.stdout = sys.stderr
    importlib.import_module(Path(script).stem)


def run_side(script: str, work: dict[str, Any]) -> tuple[dict[str, Any], float]:
    try:
        started = time.time()
        return importlib.import_module(Path(script).stem).measure(work), started
    finally:
        free_memory()


def verdict(passed: bool, fast_paths: dict[str, bool]) -> dict[str, Any]:
    fell_back = [name for name, used in fast_paths.items() if ON_GPU and not used]
    return {"passed": passed and not fell_back, "fell_back": fell_back}


def low_share(completion_ids: list[list[int]]) -> list[float]:
    return [fmean(token < 150 for token in ids) for ids in completion_ids]


class Check:
    def __init__(self, folder: Path, tiny: bool, peers: Path) -> None:
        self.folder, self.tiny, self.sizes = folder, tiny, TINY if tiny else FULL
        count, longest = 8 * self.sizes["batch_size"], self.sizes["prompt_tokens"] - 8
        self.pairs = save_pairs(folder / "pairs.jsonl", count, longest)
        # Each release of TRL has one process for all its jobs, which imports it while the first items run.
        self.workers = {
            script: ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn"), import_side, (script, str(peers / name))
            )
            for script, name in PEERS.items()
            if (peers / name).is_dir()
        }
        for worker in self.workers.values():
            worker.submit(int)

    def recipe(self, shape: str, limit: int = SHORT, **changes: Any) -> dict[str, Any]:
        shape, limit = ("tiny", TINY_TOKENS) if self.tiny else (shape, limit)
        if not (model := self.folder / f"{shape}-{limit}").exists():
            save_model(model, shape, mean_length=limit // 2)
            free_memory()
        return {
            "task": "policy",
            "model": str(model),
            "data": {"train": self.pairs, "max_eval_rows": 8},
            "rewards": [{"function": low_share}],
            "generation": {"max_new_tokens": limit},
            "batch_size": self.sizes["batch_size"],
            "steps": 2,
        } | changes

    def agreement(self, precision: str) -> dict[str, Any]:
        """The sampler's and the learner's log-probabilities and gradient, against the plain pass in fp32."""
        trainer = rlhf.trainer(self.recipe("small", precision=precision))
        rollout, _ = trainer.collector.collect([trainer.prompts.train[row // 2] for row in range(8)], [0])
        plain = AutoModelForCausalLM.from_pretrained(trainer.recipe.model, dtype=torch.float32)
        expected = torch.cat(
            [
                plain.to(trainer.device)(torch.tensor([prompt + completion], device=trainer.device))
                .logits[0, len(prompt) - 1 : -1]
                .log_softmax(dim=1)[range(len(completion)), completion]
                for prompt, completion in zip(rollout.data.prompts, rollout.data.completions, strict=True)
            ]
        )
        learner = trainer.learner.policy(rollout, Needs()).log_prob[rollout.action_mask]
        found = {"sampler": rollout.sampler_log_prob[rollout.action_mask], "learner": learner}
        errors = {name: (cells - expected).abs().max().item() for name, cells in found.items()}

        (learner.sum() + expected.sum()).backward()
        ours, theirs = (
            torch.cat([weight.grad.to_dense().flatten() for weight in model.parameters()])
            for model in (trainer.model, plain)
        )
        errors["gradient"] = ((ours - theirs).norm() / theirs.norm()).item()
        passed = all(error <= TOLERANCES[precision] for error in errors.values())
        return errors | verdict(passed, language_rlhf.fast_paths(trainer))

    def learning(self, **changes: Any) -> dict[str, Any]:
        changes |= {"optimizer": {"lr": 5e-3}, "generation": {"max_new_tokens": 8}, "batch_size": 32}
        trainer = rlhf.trainer(self.recipe("tiny", steps=30, **changes))
        rewards = [trainer.step()["reward"] for _ in range(trainer.steps)]
        return {"first": rewards[0], "last": rewards[-1], "passed": rewards[-1] > rewards[0] + 0.2}

    def resume(self) -> dict[str, Any]:
        recipe = self.recipe(
            "tiny", optimizer={"lr": 1e-3, "schedule": "constant", "eps": 1e-4}, precision="fp32"
        )
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        rlhf.train(recipe, steps=1, output=folder / "resumed")
        runs = [rlhf.train(recipe, output=folder / name) for name in ("resumed", "unbroken")]
        ours, expected = (load_file(run.model / "model.safetensors") for run in runs)
        error = max((ours[name] - expected[name]).abs().max().item() for name in expected)
        return {"largest_difference": error, "passed": error <= 1e-5}

    def decoding(self, shape: str, limit: int = SHORT) -> dict[str, Any]:
        """Each step must read the weights, and the cache of every running row. The prefill is in the time."""
        trainer = rlhf.trainer(self.recipe(shape, limit, freeze=0.99, reference_kl={"coefficient": 0}))
        limit, weights = trainer.recipe.generation.max_new_tokens, trainer.memory_estimate.size
        found: dict[str, Any] = {}
        for rows in (self.sizes["batch_size"], 4 * self.sizes["batch_size"]):
            prompts = [trainer.prompts.train[row].ids for row in range(rows)]
            requests = [Request(ids, limit, [0, row]) for row, ids in enumerate(prompts)]
            for _ in range(2 if limit <= SHORT else 1):
                started, lengths = now(), [len(own.ids) for own in trainer.sampler.generate(requests)]
            seconds = now() - started
            cached = sum((len(ids) + new / 2) * new for ids, new in zip(prompts, lengths, strict=True))
            read = max(lengths) * weights * trainer.dtype.itemsize
            read += cached * cache_bytes(trainer.model.config, trainer.dtype)
            found[f"{rows} rows"] = {
                "seconds": seconds,
                "mean_length": fmean(lengths),
                "tokens_a_second": sum(lengths) / seconds,
                "share_of_bandwidth": read / seconds / bandwidth(),
            }
        return found | verdict(True, language_rlhf.fast_paths(trainer))

    def speed(self, shape: str, job: str, limit: int = SHORT) -> dict[str, Any]:
        recipe, precision = self.recipe(shape, limit), "bf16" if ON_GPU else "fp32"
        if not (file := self.folder / f"work-{shape}-{limit}" / "work.json").exists():
            file.parent.mkdir(exist_ok=True)
            new_tokens = recipe["generation"]["max_new_tokens"]
            write_work(file.parent, recipe["model"], self.pairs, 5, new_tokens=new_tokens, **self.sizes)
        steps = 5 if job in ("reward", "dpo") else 3 if limit <= SHORT else 2
        work = json.loads(file.read_text()) | {"steps": 2 if self.tiny else steps}
        micro_batches = [2] if self.tiny or limit > SHORT else PEER_MICRO_BATCHES[job]
        sides = sides_of(job, precision, "", micro_batches)
        ours = [side for side in sides if side.command[0] not in PEERS]
        theirs = [side for side in sides if side.command[0] in self.workers]
        for side in ours:
            side.add(*run_side(side.command[0], work | side.settings))
        for side in theirs:
            side.add(
                *self.workers[side.command[0]]
                .submit(run_side, side.command[0], work | side.settings)
                .result()
            )
        print_table(rows_of(job, theirs + ours, matrix_rate(precision)))

        found, own = {side.name: side.rounds[0] for side in theirs + ours}, ours[0].rounds[0]
        learning = own["phases"]["learn"] + own["phases"]["optimizer"]
        found["learning_share_of_peak"] = own["learning_operations"] / learning / matrix_rate(precision)
        if theirs:
            best = min(fmean(side.steady) for side in theirs)
            found["speed"] = {side.name: best / fmean(side.steady) for side in ours}
        passed = self.tiny or not theirs or min(found["speed"].values()) >= REQUIRED[job]
        return found | verdict(passed, own["fast_paths"])

    def small_card(self, gib: int, changes: dict[str, Any]) -> dict[str, Any]:
        """PPO with default settings. The allocator is held to `gib`, as a smaller card would hold it."""
        recipe = self.recipe("7B", lora={}, batch_size=self.sizes["batch_size"] // 4, **changes)
        if ON_GPU:
            torch.cuda.set_per_process_memory_fraction(min(gib * GIB / torch.cuda.mem_get_info()[1], 1.0))
        started, trainer = now(), rlhf.trainer(recipe)
        return {
            "loading_seconds": now() - started,
            "step_seconds": [trainer.step()["seconds"] for _ in range(trainer.steps)],
            "peak_gib": torch.cuda.max_memory_allocated() / GIB if ON_GPU else None,
            "planned_gib": (trainer.memory_plan.peak - LIBRARIES) / GIB,
            "token_budget": trainer.budget.tokens,
        } | verdict(trainer.budget.share == 1, language_rlhf.fast_paths(trainer))

    def items(self) -> dict[str, Callable[[], dict[str, Any]]]:
        """The long jobs come last, since TRL takes minutes for each."""
        items = {f"agreement {precision}": partial(self.agreement, precision) for precision in DTYPES}
        items |= {f"learning {name}": partial(self.learning, precision=name) for name in ("auto", "fp16")}
        items["resume"], shapes = partial(self.resume), ["tiny"] if self.tiny else ["0.5B", "1.5B"]
        for shape in shapes:
            items[f"decoding {shape}"] = partial(self.decoding, shape)
            items |= {f"{job} {shape}": partial(self.speed, shape, job) for job in REQUIRED}
        items |= {f"{name} 7B": partial(self.small_card, *card) for name, card in SMALL_CARDS.items()}
        for shape in [] if self.tiny else shapes:
            items[f"long decoding {shape}"] = partial(self.decoding, shape, LONG)
            items |= {f"long {job} {shape}": partial(self.speed, shape, job, LONG) for job in ("grpo", "ppo")}
        return items


@cache
def matrix_rate(precision: str) -> float:
    return product_rate(DTYPES[precision])


@cache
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
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of items, such as 'grpo *'")
    parser.add_argument("--models", type=Path, help="a folder that keeps the random models between runs")
    parser.add_argument("--minutes", type=float, default=8, help="no item starts after this")
    arguments, started = parser.parse_args(), time.monotonic()
    if not (arguments.tiny or ON_GPU):
        sys.exit("There is no GPU here. --tiny runs on a CPU.")
    results: dict[str, Any] = {}
    machine = {"device": torch.cuda.get_device_name() if ON_GPU else "cpu", "torch": torch.__version__}
    with tempfile.TemporaryDirectory() as temporary:
        (folder := arguments.models or Path(temporary)).mkdir(exist_ok=True)
        check = Check(folder.resolve(), arguments.tiny, arguments.peers.resolve())
        items = check.items()
        for name in dict.fromkeys(
            name for pattern in arguments.only for name in items if fnmatch(name, pattern)
        ):
            began = time.monotonic()
            try:
                in_time = began - started < 60 * arguments.minutes
                results[name] = items[name]() if in_time else {"skipped": "out of time; run it with --only"}
            except (Exception, SystemExit):
                results[name] = {"passed": False, "error": traceback.format_exc()}
            free_memory()
            if ON_GPU:
                torch.cuda.set_per_process_memory_fraction(1.0)
                machine |= {"bytes_a_second": bandwidth(), "operations_a_second": matrix_rate("bf16")}
            outcome = {True: "passed", False: "FAILED", None: "skipped"}[results[name].get("passed")]
            print(f"{name}: {outcome} in {time.monotonic() - began:.0f} s", flush=True)
            arguments.out.write_text(json.dumps(machine | {"items": results}, indent=2))
        for worker in check.workers.values():
            worker.shutdown()
    if failed := [name for name, result in results.items() if result.get("passed") is False]:
        sys.exit(f"Failed: {', '.join(failed)}. See {arguments.out}.")


if __name__ == "__main__":
    main()
