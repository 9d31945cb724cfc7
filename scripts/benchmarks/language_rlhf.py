"""This project's side of the benchmarks, with a step's time by phase and its matrix work."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from side import now, read_work, report, result, shortness

import rlhf
from rlhf.core.learner import Learner
from rlhf.core.optimizer import Optimizer
from rlhf.models import head, varlen_attention
from rlhf.models.backbone import Backbone
from rlhf.models.memory import GIB, LIBRARIES
from rlhf.models.scorer import Scorer
from rlhf.parallel.process_group import leave
from rlhf.rewards.combined import CombinedReward
from rlhf.rollouts import cache
from rlhf.rollouts.collector import Collector
from rlhf.terminal import is_main_process
from rlhf.trainers import reward
from rlhf.trainers.supervised import SupervisedTrainer

PHASES = {
    "sample": [(Collector, "run")],
    "score": [(CombinedReward, "__call__")],
    "reference and critic": [(Collector, "annotate")],
    "learn": [(Learner, "update"), (reward, "backward_pairs"), (SupervisedTrainer, "_measure")],
    "optimizer": [(Optimizer, "step")],
}
PATCHES = ExitStack()


def recipe(work: dict[str, Any]) -> dict[str, Any]:
    job, file = work["job"], work[f"{work['job']}_file"]
    shared = {key: work[key] for key in ("model", "precision", "steps")}
    shared["optimizer"] = {"lr": work["lr"], "schedule": "constant"}
    shared["lora"] = {"rank": work["lora_rank"]} if work["lora_rank"] else None
    if job == "reward":
        data = {"train": file, "held_out": 0, "validation_share": 0, "max_tokens": work["pair_tokens"]}
        return shared | {"task": "reward", "data": data, "batch_size": work["pairs"]}
    if job in ("dpo", "sft"):
        data = {"train": file, "held_out": 0, "max_tokens": work["pair_tokens"]}
        return shared | {"task": job, "data": data, "batch_size": work["pairs" if job == "dpo" else "turns"]}
    shared |= {
        "task": "policy",
        "data": {"train": file, "held_out": 0, "max_prompt_tokens": work["prompt_tokens"]},
        "reference_kl": {"coefficient": work["kl_coefficient"]},
        "generation": {"max_new_tokens": work["new_tokens"]},
        "batch_size": work["batch_size"],
    }
    if job == "grpo":
        algorithm = {"name": "grpo", "group_size": work["group_size"]}
        return shared | {"rewards": [{"function": shortness}], "algorithm": algorithm}
    # The value clip and λ are TRL's defaults.
    algorithm = {"epochs": work["epochs"], "minibatches": 1, "value_clip": 0.2, "gae_lambda": 0.95}
    return shared | {"rewards": [{"model": work["reward_model"]}], "algorithm": algorithm}


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    def wrapped(*given: Any, **options: Any) -> Any:
        return around(lambda: original(*given, **options), *given)

    PATCHES.enter_context(patch.object(owner, name, wrapped))


def time_phases(seconds: Counter[str]) -> None:
    """Time in an inner phase is not counted in the outer one."""
    for phase, indices in PHASES.items():

        def timed(call: Callable[[], Any], *_: Any, phase: str = phase) -> Any:
            started, inner = now(), seconds.total()
            result = call()
            seconds[phase] += now() - started - (seconds.total() - inner)
            return result

        for owner, name in indices:
            wrap(owner, name, timed)


def count_products(work: Counter[str], trainer: Any) -> None:
    """Two operations for each weight and token, and twice that again for a backward pass."""
    model, samples = trainer.model, hasattr(trainer, "sampler")
    table = model.get_input_embeddings().weight.numel()
    in_layers = sum(parameter.numel() for parameter in model.base_model.parameters()) - table

    def counting(weights: int, index: int) -> Callable[..., Any]:
        def counted(call: Callable[[], Any], *given: Any) -> Any:
            operations = 2 * weights * len(given[index]) * (3 if torch.is_grad_enabled() else 1)
            work["operations"] += operations
            work["learning_operations"] += operations * (torch.is_grad_enabled() or not samples)
            return call()

        return counted

    wrap(Backbone, "run", counting(in_layers, 1))
    wrap(head._ChunkedStatistics, "apply", counting(table, 0))
    wrap(cache, "draw", counting(table, 0))


def fast_paths(trainer: Any) -> dict[str, bool]:
    """Which of a GPU's fast paths a trainer has taken, once it has run."""
    module = getattr(trainer, "policy", None) or next(
        own for own in vars(trainer).values() if isinstance(own, Scorer)
    )
    backbone = getattr(module, "backbone", None) or module.model.backbone
    paths = {"packing": backbone.packed, "fused layers": backbone.fused}
    if backbone.dtype != torch.float32:
        kinds = [works for kind, works in varlen_attention._WORKS.items() if backbone.dtype in kind]
        paths["variable-length attention"] = bool(kinds) and all(kinds)
    if hasattr(trainer, "sampler"):
        paged = trainer.sampler.paged_cache
        paths |= {
            "paged cache": bool(paged),
            "graphs": bool(paged and paged.graphs and paged.graphs.recorded),
        }
    return paths


def measure(work: dict[str, Any]) -> dict[str, Any]:
    trainer = rlhf.trainer(recipe(work), work.get("changes", {}))
    tokens = [trainer.step().get("tokens")]
    step_ends, seconds, products = [now()], Counter[str](), Counter[str]()
    with PATCHES:
        time_phases(seconds)
        count_products(products, trainer)
        for _ in range(trainer.steps - 1):
            tokens.append(trainer.step().get("tokens"))
            step_ends.append(now())
    steady = max(trainer.steps - 1, 1)
    return result(
        step_ends,
        phases={phase: amount / steady for phase, amount in seconds.items()},
        **{name: amount / steady for name, amount in products.items()},
        tokens=tokens,
        planned_gib=(trainer.memory_plan.peak - LIBRARIES) / GIB,
        token_budget=trainer.budget.tokens,
        fast_paths=fast_paths(trainer),
    )


if __name__ == "__main__":
    found = measure(read_work())
    if is_main_process():
        report(found)
    leave()
