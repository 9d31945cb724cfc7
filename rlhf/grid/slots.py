"""How many of a grid's jobs fit on this machine at once, and each one's share of it."""

import os
from collections.abc import Sequence

from rlhf.grid.pool import Slot
from rlhf.recipe.schema import LanguageRecipe, Recipe

# For the estimate of memory, before any data is tokenised.
USUAL_TOKENS = 1024


def plan_slots(recipes: Sequence[Recipe], runs: int, jobs: int | None) -> list[Slot]:
    """`recipes` has one of each kind of run. By default, as many as GPUs, or cores and memory, allow."""
    import torch

    cores, each = torch.get_num_threads(), recipes[0].processes or 1
    models = [recipe for recipe in recipes if isinstance(recipe, LanguageRecipe)]
    gpus = _visible_gpus(torch.cuda.device_count()) if models else []
    if jobs is None:
        threads = max(getattr(recipe, "threads", 1) for recipe in recipes)
        jobs = len(gpus) // each if gpus else min(cores // (each * threads), _fit_in_memory(models) // each)
    jobs = max(min(jobs, runs), 1)
    slots = [{"OMP_NUM_THREADS": str(max(cores // (jobs * each), 1))} for _ in range(jobs)]
    for place, slot in enumerate(slots if gpus else []):
        own = (gpus[(place * each + index) % len(gpus)] for index in range(each))
        slot["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(own))
    return slots


def _visible_gpus(count: int) -> list[str]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (named.split(",") if named else list(map(str, range(count))))[:count]


def _fit_in_memory(recipes: Sequence[LanguageRecipe]) -> int:
    import psutil

    need = 2**29
    if recipes:
        from rlhf.tasks.memory import Footprint

        need = max(Footprint(recipe, USUAL_TOKENS, uses_critic=True).peak(1, False) for recipe in recipes)
    return psutil.virtual_memory().available // need
