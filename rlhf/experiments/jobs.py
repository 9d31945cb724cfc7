"""Running recipes side by side, each in a process with its own cores or GPUs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from rlhf import pipeline
from rlhf.errors import RunFailed, Stopped, UserError
from rlhf.parallel.supervisor import Outcome, Supervisor, supervising
from rlhf.recipe.loading import plain
from rlhf.recipe.overrides import dotted
from rlhf.recipe.schema import LanguageRecipe, Recipe
from rlhf.recipe.yaml_text import to_yaml
from rlhf.terminal import note, printable

Slot = dict[str, str]
"""The environment variables that give a job its share of the machine."""
IN_THIS_PROCESS: list[Slot] = [{}]

# For the estimate of memory, before any data is tokenised.
USUAL_TOKENS = 1024


def holds_objects(recipe: Recipe) -> bool:
    """A function that was given from Python cannot go to another process by name."""
    return any(map(callable, dotted(plain(recipe)).values()))


def run_all(recipes: Sequence[Recipe], slots: Sequence[Slot]) -> Iterator[tuple[Recipe, str | None]]:
    """Each recipe as it ends, with why it failed. A stop signal saves the running ones, and stops."""
    if slots == IN_THIS_PROCESS:
        yield from ((recipe, _run_here(recipe)) for recipe in recipes)
        return
    waiting, free, taken = list(enumerate(recipes)), list(slots), {}
    with supervising() as supervisor:
        while supervisor.running or (waiting and not supervisor.signals):
            if waiting and free and not supervisor.signals:
                index, recipe = waiting.pop(0)
                try:
                    _start(supervisor, index, recipe, free[0])
                    taken[index] = free.pop(0)
                except OSError as error:
                    yield recipe, str(error)
            elif supervisor.running:
                index, outcome = supervisor.wait()
                free.append(taken.pop(index))
                if not supervisor.signals:
                    yield recipes[index], _failure(recipes[index], outcome)
    if supervisor.signals:
        note("Stopped. The same command goes on from here.")
        raise Stopped(supervisor.signals[0])


def _run_here(recipe: Recipe) -> str | None:
    try:
        pipeline.train(recipe)
    except (UserError, RunFailed) as error:
        return str(error)
    return None


def _start(supervisor: Supervisor, index: int, recipe: Recipe, slot: Slot) -> None:
    """Its recipe and its log lie beside its folder."""
    given = Path(f"{recipe.output}.yaml")
    given.parent.mkdir(parents=True, exist_ok=True)
    given.write_text(to_yaml(recipe.model_dump(mode="json", exclude_unset=True)), "utf-8")
    supervisor.start(index, partial(pipeline.train, str(given)), slot | {"PYTHONUTF8": "1"}, _log(recipe))


def _log(recipe: Recipe) -> Path:
    return Path(f"{recipe.output}.log")


def _failure(recipe: Recipe, outcome: Outcome) -> str | None:
    """For the report. The log gets the whole of it, with any traceback."""
    if outcome.kind == "finished":
        return None
    cause, output = outcome.describe("It"), ""
    with suppress(OSError), _log(recipe).open("a+", encoding="utf-8", errors="replace") as log:
        log.seek(0)
        output = log.read()
        log.write(f"error: {printable(cause)}\n")
    if outcome.kind == "exception":
        return f"It failed with {outcome.message.splitlines()[-1]}"
    if outcome.kind == "exited" and outcome.status > 0 and output.strip():
        return f"{cause} Its last line was: {output.strip().splitlines()[-1]}"
    return cause


def plan_slots(recipes: Sequence[Recipe], runs: int, jobs: int | None) -> list[Slot]:
    """`recipes` has one of each kind of run. By default, as many as GPUs, or cores and memory, allow."""
    if any(map(holds_objects, recipes)):
        return IN_THIS_PROCESS

    import torch

    cores, each = torch.get_num_threads(), recipes[0].processes or 1
    models = [recipe for recipe in recipes if isinstance(recipe, LanguageRecipe)]
    gpus = _visible_gpus(torch.cuda.device_count()) if models else []
    if jobs is None:
        threads = max(getattr(recipe, "threads", 1) for recipe in recipes)
        jobs = len(gpus) // each if gpus else min(cores // (each * threads), _fit_in_memory(models) // each)
    jobs = max(min(jobs, runs), 1)
    slots = [{"OMP_NUM_THREADS": str(max(cores // (jobs * each), 1))} for _ in range(jobs)]
    for job, slot in enumerate(slots if gpus else []):
        assigned = (gpus[(job * each + index) % len(gpus)] for index in range(each))
        slot["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(assigned))
    return slots


def _visible_gpus(count: int) -> list[str]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (named.split(",") if named else list(map(str, range(count))))[:count]


def _fit_in_memory(recipes: Sequence[LanguageRecipe]) -> int:
    need = 2**29
    if recipes:
        from rlhf.models.memory import MemoryEstimate

        need = max(
            MemoryEstimate(recipe, USUAL_TOKENS, uses_critic=True).peak(1, False) for recipe in recipes
        )
    return psutil.virtual_memory().available // need
