"""Running recipes side by side, each in a process with its own cores or GPUs."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from queue import SimpleQueue

from rlhf import pipeline
from rlhf.errors import RunFailed, Stopped, UserError
from rlhf.parallel.signals import handling_stops
from rlhf.recipe.loading import plain
from rlhf.recipe.overrides import dotted
from rlhf.recipe.schema import LanguageRecipe, Recipe
from rlhf.recipe.yaml_text import to_yaml
from rlhf.terminal import note

Slot = dict[str, str]
"""The environment variables that give a job its share of the machine."""

# For the estimate of memory, before any data is tokenised.
USUAL_TOKENS = 1024


def holds_objects(recipe: Recipe) -> bool:
    """A function that was given from Python cannot go to another process by name."""
    return any(map(callable, dotted(plain(recipe)).values()))


def run_all(recipes: Sequence[Recipe], slots: Sequence[Slot]) -> Iterator[tuple[Recipe, str | None]]:
    """Each recipe as it ends, with why it failed. Ctrl-C and SIGTERM save the running ones, and stop."""
    if any(map(holds_objects, recipes)):
        yield from ((recipe, _run_here(recipe)) for recipe in recipes)
        return
    pool = _Pool(slots)
    with handling_stops(pool.stop), ThreadPoolExecutor(len(slots)) as threads:
        waiting = {threads.submit(pool.run, recipe): recipe for recipe in recipes}
        try:
            for done in as_completed(waiting):
                if not pool.signals:
                    yield waiting[done], done.result()
        finally:
            threads.shutdown(cancel_futures=True)
    if pool.signals:
        note("Stopped. The same command goes on from here.")
        raise Stopped(pool.signals[0])


def _run_here(recipe: Recipe) -> str | None:
    try:
        pipeline.train(recipe)
    except (UserError, RunFailed) as error:
        return str(error)
    return None


class _Pool:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self.signals: list[int] = []
        self._running: set[subprocess.Popen[bytes]] = set()
        self._free: SimpleQueue[Slot] = SimpleQueue()
        for slot in slots:
            self._free.put(slot)

    def stop(self, signal: int) -> None:
        self.signals.append(signal)
        for process in list(self._running):
            process.terminate()

    def run(self, recipe: Recipe) -> str | None:
        slot = self._free.get()
        try:
            return None if self.signals else self._in_own_process(recipe, slot)
        except OSError as error:
            return str(error)
        finally:
            self._free.put(slot)

    def _in_own_process(self, recipe: Recipe, slot: Slot) -> str | None:
        """Its recipe and its log lie beside its folder."""
        given, log = (Path(f"{recipe.output}.{kind}") for kind in ("yaml", "log"))
        given.parent.mkdir(parents=True, exist_ok=True)
        given.write_text(to_yaml(recipe.model_dump(mode="json", exclude_unset=True)), "utf-8")
        command = [sys.executable, "-m", "rlhf.experiments.worker", "train", str(given)]
        environment = os.environ | slot | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUTF8": "1"}
        with (
            log.open("wb") as output,
            subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=output
            ) as process,
        ):
            self._running.add(process)
            if self.signals:
                process.terminate()
            status = process.wait()
            self._running.remove(process)
        return _cause(status, log.read_text("utf-8", "replace")) if status else None


def _cause(status: int, log: str) -> str:
    if "\nerror: " in f"\n{log}":
        return f"\n{log}".rpartition("\nerror: ")[2].strip()
    if status < 0:
        return f"It was killed by signal {-status}." + " The system does that when memory runs out." * (
            status == -9
        )
    return f"It ended with status {status}, after: {log.strip().rpartition(chr(10))[2]}"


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
    for job, slot in enumerate(slots if gpus else []):
        own = (gpus[(job * each + index) % len(gpus)] for index in range(each))
        slot["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(own))
    return slots


def _visible_gpus(count: int) -> list[str]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (named.split(",") if named else list(map(str, range(count))))[:count]


def _fit_in_memory(recipes: Sequence[LanguageRecipe]) -> int:
    import psutil

    need = 2**29
    if recipes:
        from rlhf.models.memory import MemoryEstimate

        need = max(
            MemoryEstimate(recipe, USUAL_TOKENS, uses_critic=True).peak(1, False) for recipe in recipes
        )
    return psutil.virtual_memory().available // need
