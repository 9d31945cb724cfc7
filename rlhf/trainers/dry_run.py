"""`--dry_run`: what a stage would do, found without loading any weights."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf.data.rows import PromptRow
from rlhf.data.splits import Splits
from rlhf.models.chat import Renderer
from rlhf.models.memory import GIB, MemoryEstimate, best_plan, shortfall
from rlhf.models.packing import Ids
from rlhf.parallel.process_group import launched_processes
from rlhf.recipe.schema import LanguageRecipe, PolicyRecipe, RewardRecipe, SupervisedRecipe
from rlhf.recipe.stages import with_models
from rlhf.runs.model_card import run_length
from rlhf.terminal import printable
from rlhf.trainers.datasets import PromptDataset, SupervisedDataset
from rlhf.trainers.reward import RewardDataset

Unmade = Mapping[str, LanguageRecipe]
"""The stage that will make each model that does not exist yet. The model that it starts from stands in."""
EXAMPLE_COMPLETION = "[the completion]"


def preview_reward(recipe: RewardRecipe, rows: Splits[Any], unmade: Unmade, gpu: int | None) -> None:
    recipe = _with_stand_ins(recipe, unmade)
    dataset = RewardDataset(recipe, rows)
    texts = dataset.encode(row := dataset.train[0])
    sides = ("chosen", "rejected") if len(texts) == 2 else ("the completion",)
    for side, ids in zip(sides, texts, strict=True):
        _show(f"{row.where}, {side}, as the model sees it", ids, dataset.renderer)
    _estimate(MemoryEstimate(recipe, dataset.longest, gpu=gpu), dataset.steps)


def preview_supervised(recipe: SupervisedRecipe, rows: Splits[Any], unmade: Unmade, gpu: int | None) -> None:
    recipe = _with_stand_ins(recipe, unmade)
    examples = SupervisedDataset(recipe, rows)
    (first, *rest), start = examples.encode(row := examples.train[0])
    _show(f"{row.where}, what the model is given", first[:start], examples.renderer)
    for title, ids in zip(
        ("What it learns to write", "What it learns to avoid"), (first, *rest), strict=False
    ):
        _show(title, ids[start:], examples.renderer)
    _estimate(MemoryEstimate(recipe, examples.longest, gpu=gpu), examples.steps)


def preview_policy(
    recipe: PolicyRecipe, rows: Splits[PromptRow], unmade: Unmade, gpu: int | None, uses_critic: bool
) -> None:
    scorers = recipe.scorer_models
    chats = [unmade[name].chat if name in unmade else None for name in scorers]
    recipe = _with_stand_ins(recipe, unmade)
    prompts = PromptDataset(recipe, rows, chats)
    first = prompts.train[0]
    _show(f"{first.row.where}, as the policy sees it", first.ids, prompts.renderer)
    for view in prompts.scorers:
        if fit := view.renderer.completions(
            first.row.prompt, [EXAMPLE_COMPLETION], view.max_tokens, first.row.template_kwargs
        ):
            _show(f"As the reward model {view.name} sees it", fit.ids[0], view.renderer)
    _estimate(MemoryEstimate(recipe, prompts.longest, uses_critic, gpu), prompts.steps)


def _with_stand_ins[Language: LanguageRecipe](recipe: Language, unmade: Unmade) -> Language:
    def stand_in(name: str) -> str:
        return stand_in(unmade[name].model) if name in unmade else name

    return with_models(recipe, stand_in)


def _show(title: str, ids: Ids, renderer: Renderer) -> None:
    text = renderer.decode(ids)
    print(
        printable(
            f"{title}, in {len(ids):,} tokens:\n" + "".join(f"  | {line}\n" for line in text.split("\n"))
        )
    )


def _estimate(estimate: MemoryEstimate, steps: int) -> None:
    recipe, device = estimate.recipe, estimate.device
    processes = recipe.processes or launched_processes()
    plan, room = best_plan(estimate, processes), estimate.limit
    sharded, peak, state = plan.sharded, plan.peak, estimate.state(processes, plan.sharded)
    mode = (
        f"each of {processes} processes with {'fsdp' if sharded else 'ddp'}"
        if processes > 1
        else "one process"
    )
    print(f"{run_length(recipe, steps)}, which train {estimate.trained / 1e6:,.1f} million weights.")
    print(
        f"Memory: about {peak / GIB:.1f} GiB for {mode}, {state / GIB:.1f} of it for weights, gradients "
        f"and the optimizer. It has {room / GIB:.1f} GiB."
    )
    if advice := shortfall(estimate, processes):
        print(f"It does not fit. {advice}")
    else:
        checkpointing = ", with activation checkpointing" * plan.recomputes
        print(f"It fits, in micro-batches of {plan.token_budget:,} tokens{checkpointing}.")
    if device.type == "cuda":
        print(f"Main memory: about {estimate.host(processes) / GIB:.1f} GiB for each process.")
    model = estimate.saved_bytes * estimate.size
    # The newest checkpoint is written before the oldest goes.
    saved = 12 * estimate.trained * (recipe.checkpoint.keep + 1) * bool(recipe.checkpoint.keep)
    output = Path(str(recipe.output))
    free = shutil.disk_usage(next(folder for folder in [output, *output.parents] if folder.exists())).free
    print(
        f"Disk: {model / GIB:.1f} GiB for the model, and up to {saved / GIB:.1f} for "
        f"checkpoints. {free / GIB:,.0f} GiB are free.\n"
    )
