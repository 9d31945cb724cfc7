"""Training, from Python or the command line. All that can be checked is checked before torch loads."""

import gc
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf.preparing import prepare
from rlhf.recipe.loading import Source, load_recipe
from rlhf.recipe.stages import plan_stages
from rlhf.runs.folder import Run
from rlhf.runs.identity import run_identity
from rlhf.terminal import is_main_process, note

if TYPE_CHECKING:
    from rlhf.tasks.base import Trainer


def train(recipe: Source, overrides: Mapping[str, Any] | None = None, **keys: Any) -> Run:
    """Run a recipe and its stages, and return the finished run. A finished stage is left as it is."""
    whole = load_recipe(recipe, overrides, **keys)
    plan = plan_stages(whole)
    runs = [Run(Path(str(stage.output))) for stage in plan]
    # Folders record recipes as written, with `stage:NAME`, so that recipe.yaml repeats the run anywhere.
    written = [*plan[:-1], whole]

    made_here = {str(run.model) for run in runs[:-1]}
    builders = [prepare(stage, made_here) for stage in plan]
    identities = [run_identity(stage) for stage in [*whole.stages.values(), whole]]
    for run, identity in reversed(list(zip(runs, identities, strict=True))):
        run.check_usable(identity)
    if runs[-1].finished:
        note(f"{runs[-1].path} is finished, and is left as it is.")
        return runs[-1]

    from rlhf.core.distributed import wait_for_all
    from rlhf.tasks.running import run_to_end

    def begin(place: int) -> None:
        wait_for_all()  # Until every process has looked at the folder as it was.
        if is_main_process():
            runs[place].begin(written[place], identities[place])

    for place, (stage, run, build) in enumerate(zip(plan, runs, builders, strict=True)):
        title = f"Stage {place + 1} of {len(plan)}: " if whole.stages else ""
        if run.finished:
            note(f"{title}{run.path} is finished.")
            continue
        note(title + stage.title)
        if run.has_steps:
            note(f"{run.path} holds an unfinished attempt, which starts again from step 0.")
        stage_trainer = build()
        for claimed in dict.fromkeys([len(plan) - 1, place]):
            begin(claimed)
        run_to_end(stage_trainer, stage, run)
        del stage_trainer
        gc.collect()  # The next stage needs the memory.
    return runs[-1]


def trainer(recipe: Source, overrides: Mapping[str, Any] | None = None, **keys: Any) -> "Trainer":
    """A trainer to drive from your own loop. It writes nothing until you call `save`."""
    stage = plan_stages(load_recipe(recipe, overrides, **keys))[-1]
    return prepare(stage, set())()
