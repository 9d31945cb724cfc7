"""This project's side of the benchmarks, with a step's time by phase and its matrix work."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from side import now, read_work, report, shortness

import rlhf
from rlhf.core.learner import Learner
from rlhf.core.optimizer import Optimizer
from rlhf.models import head
from rlhf.models.backbone import Backbone
from rlhf.parallel.process_group import leave
from rlhf.rewards.combined import CombinedReward
from rlhf.rollouts import engine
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
    setattr(owner, name, lambda *given, **options: around(lambda: original(*given, **options), *given))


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
    model = trainer.model
    table = model.get_input_embeddings().weight.numel()
    in_layers = sum(parameter.numel() for parameter in model.base_model.parameters()) - table

    def counting(weights: int, index: int) -> Callable[..., Any]:
        def counted(call: Callable[[], Any], *given: Any) -> Any:
            work["operations"] += 2 * weights * len(given[index]) * (3 if torch.is_grad_enabled() else 1)
            return call()

        return counted

    wrap(Backbone, "run", counting(in_layers, 1))
    wrap(head._ChunkedStatistics, "apply", counting(table, 0))
    wrap(engine, "draw", counting(table, 0))


def main() -> None:
    work = read_work()
    trainer = rlhf.trainer(recipe(work), work.get("changes", {}))
    trainer.step()
    step_ends, seconds, products = [now()], Counter[str](), Counter[str]()
    time_phases(seconds)
    count_products(products, trainer)
    for _ in range(trainer.steps - 1):
        trainer.step()
        step_ends.append(now())
    if is_main_process():
        steady = max(trainer.steps - 1, 1)
        phases = {phase: amount / steady for phase, amount in seconds.items()}
        report(step_ends, phases=phases, operations=products["operations"] / steady)
    leave()


if __name__ == "__main__":
    main()
