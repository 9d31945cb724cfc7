"""Training, from Python or the command line. All that can be checked is checked before torch loads."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf.errors import UserError
from rlhf.recipe.loading import Source, load_recipe
from rlhf.recipe.schema import LanguageRecipe, Recipe
from rlhf.recipe.stages import plan_stages
from rlhf.runs.folder import Run
from rlhf.runs.group import agreed, check_launcher, join, launched_processes
from rlhf.stage import Stage
from rlhf.terminal import is_main_process, note, printable

if TYPE_CHECKING:
    from rlhf.tasks.base import Trainer


def train(recipe: Source, overrides: Mapping[str, Any] | None = None, **keys: Any) -> Run:
    """Run a recipe and its stages, and return the finished run. It goes on from where it last stood."""
    whole = load_recipe(recipe, overrides, **keys)
    check_launcher(whole)
    if (whole.processes or 1) > launched_processes():
        from rlhf.runs.launching import launch

        launch(partial(_train_here, whole), whole.processes or 1)
    else:
        join()
        _train_here(whole)
    return Run(Path(str(whole.output)))


def trainer(recipe: Source, overrides: Mapping[str, Any] | None = None, **keys: Any) -> "Trainer":
    """A trainer to drive from your own loop. It writes nothing until you call `save`."""
    whole = load_recipe(recipe, overrides, **keys)
    check_launcher(whole)
    if (whole.processes or 1) > launched_processes():
        raise UserError("processes: to run your own loop on several, start your script with torchrun.")
    join()
    stage = Stage(plan_stages(whole)[-1], whole, made_here=())
    stage.check_source()
    return stage.new_trainer()


def dry_run(whole: Recipe) -> None:
    """Check everything that needs no weights, and print what each stage would do. It writes nothing."""
    check_launcher(whole)
    stages = _checked_stages(whole)
    unmade: dict[str, LanguageRecipe] = {}
    for stage in stages if is_main_process() else ():
        if stages[-1].is_done or stage.is_done:
            print(printable(f"{stage.run.path} is finished.\n"))
            continue
        print(printable(f"{stage.recipe.title}. {stage.describe_start()}\n"))
        stage.prepared.preview(unmade)
        if isinstance(stage.recipe, LanguageRecipe):
            unmade[str(stage.run.model)] = stage.recipe


def _checked_stages(whole: Recipe) -> list[Stage]:
    plan = plan_stages(whole)
    made_here = {str(Run(Path(str(stage.output))).model) for stage in plan[:-1]}
    written = [*whole.stages.values(), whole]
    stages = [Stage(*forms, made_here) for forms in zip(plan, written, strict=True)]
    for stage in reversed(stages):
        if not stage.is_done:
            stage.check_source()
    return stages


def _train_here(whole: Recipe) -> None:
    stages = _checked_stages(whole)
    last = stages[-1]
    if agreed(lambda: last.is_done):
        note(f"{last.run.path} is finished, and is left as it is.")
        return
    with last.run.locked() if is_main_process() else nullcontext():
        from rlhf.tasks.failures import explained_failures

        with explained_failures():
            for place, stage in enumerate(stages):
                title = f"Stage {place + 1} of {len(stages)}: " if whole.stages else ""
                _take_over_stage(stage, last)
                if agreed(partial(getattr, stage, "is_done")):  # Again, now that the folder is locked.
                    note(f"{title}{stage.run.path} is finished.")
                else:
                    note(title + stage.recipe.title)
                    stage.train(last)


def _take_over_stage(stage: Stage, last: Stage) -> None:
    """With `--from`, a stage that the other run has finished with the same keys is copied."""
    if last.source is None or stage is last:
        return
    theirs = Run(last.source.path / "stages" / stage.run.path.name)
    if agreed(lambda: theirs.finished and not stage.run.exists and not theirs.changes(stage.identity)):
        from rlhf.core.distributed import wait_for_all

        last.claim()
        if is_main_process():
            stage.run.copy_result(theirs)
        wait_for_all()
