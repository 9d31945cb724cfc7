"""From a recipe to a finished run. The CLI and the Python calls share this path.

`train` checks every stage and then runs each. A `Stage` joins one recipe to its run folder, and `prepare`
reads its data and picks its trainer. All that can be checked is checked before torch loads, so whatever needs
torch is imported where it is used.
"""

import datetime
import gc
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rlhf.core.presets import CustomSettings
from rlhf.data.conversions import Conversion, recording
from rlhf.data.splits import READERS, Splits, without_trained
from rlhf.errors import UserError
from rlhf.experiments.lineage import trained_before
from rlhf.hub import pin_revisions
from rlhf.parallel.process_group import agreed, check_launcher, join, launch, launched_processes
from rlhf.recipe.control import CompatibleRecipe, OffPolicyRecipe, OnPolicyRecipe
from rlhf.recipe.loading import Source, load_recipe
from rlhf.recipe.paths import check_model_exists, is_template_source
from rlhf.recipe.run_date import run_date
from rlhf.recipe.schema import DpoRecipe, LanguageRecipe, PolicyRecipe, Recipe, RewardRecipe, SupervisedRecipe
from rlhf.recipe.stages import plan_stages
from rlhf.recipe.tasks import unused_keys
from rlhf.rewards.functions import reward_functions
from rlhf.runs.disk import discard, explained_write_errors
from rlhf.runs.folder import LENGTH_KEYS, Run
from rlhf.runs.identity import all_changes, run_identity, user_callables, without_volatile_values
from rlhf.runs.model_card import run_length
from rlhf.runs.trackers import check_trackers
from rlhf.terminal import is_main_process, note, printable
from rlhf.user_code import forget_user_files, shield_pool_workers

if TYPE_CHECKING:
    from rlhf.core.algorithms import Algorithm
    from rlhf.runs.checkpoints import Checkpoint
    from rlhf.trainers.base import Trainer


def train(
    recipe: Source, overrides: Mapping[str, Any] | None = None, *, accept_changes: bool = False, **keys: Any
) -> Run:
    """Run a recipe and its stages, and return the finished run. It resumes from its newest checkpoint.

    With `accept_changes`, it does so although the user's code has changed since.
    """
    whole = load_recipe(recipe, overrides, **keys)
    check_launcher(whole)
    if (whole.processes or 1) > launched_processes():
        launch(partial(_train_stages, whole, accept_changes), whole.processes or 1)
    else:
        join()
        _train_stages(whole, accept_changes)
    return _run_of(whole)


def trainer(recipe: Source, overrides: Mapping[str, Any] | None = None, **keys: Any) -> "Trainer":
    """A trainer to drive from your own loop. It writes nothing until you call `save`."""
    whole = load_recipe(recipe, overrides, **keys)
    check_launcher(whole)
    if (whole.processes or 1) > launched_processes():
        raise UserError("processes: to run your own loop on several, start your script with torchrun.")
    join()
    _reset_process(whole)
    stage = Stage(plan_stages(whole)[-1], whole, made_here={})
    stage.check_source()
    return stage.new_trainer()


def dry_run(whole: Recipe, accept_changes: bool = False, gpu: int | None = None) -> None:
    """Check everything that needs no weights, and print what each stage would do. It writes nothing.

    With `gpu`, memory is planned for cards of so many bytes, in place of this machine.
    """
    check_launcher(whole)
    stages = _checked_stages(whole, accept_changes)
    unmade: dict[str, LanguageRecipe] = {}
    for stage in stages if is_main_process() else ():
        if stages[-1].is_done() or stage.is_done():
            print(printable(f"{stage.run.path} is finished.\n"))
            continue
        print(printable(f"{stage.recipe.title}. {stage.describe_start()}\n"))
        with run_date(stage.date):
            stage.prepared.preview(unmade, gpu)
        if isinstance(stage.recipe, LanguageRecipe):
            unmade[str(stage.run.model)] = stage.recipe


def _train_stages(whole: Recipe, accept_changes: bool) -> None:
    stages = _checked_stages(whole, accept_changes)
    last = stages[-1]
    if agreed(last.is_done):
        note(f"{last.run.path} is finished, and is left as it is.")
        return
    with explained_write_errors(last.run.path), last.run.locked() if is_main_process() else nullcontext():
        from rlhf.trainers.base import explained_failures

        with explained_failures():
            for index, stage in enumerate(stages):
                title = f"Stage {index + 1} of {len(stages)}: " if whole.stages else ""
                stage.copy_from_source(last)
                if agreed(stage.is_done):  # Again, now that the folder is locked.
                    note(f"{title}{stage.run.path} is finished.")
                    stage.record_accepted_changes()
                else:
                    note(title + stage.recipe.title)
                    stage.train(last)


def _checked_stages(whole: Recipe, accept_changes: bool) -> list["Stage"]:
    """The last one is the recipe itself, whose folder holds the others."""
    _reset_process(whole)
    whole = _run_of(whole).with_stored_defaults(whole)
    plan = plan_stages(whole)
    made_here = {str(_run_of(stage).model): stage for stage in plan[:-1]}
    written = [*whole.stages.values(), whole]
    stages = [Stage(*forms, made_here, accept_changes) for forms in zip(plan, written, strict=True)]
    for stage in reversed(stages):
        if not stage.is_done():
            stage.check_source()
    return stages


def _reset_process(whole: Recipe) -> None:
    """Take this run's Hub revisions, and nothing that an earlier run has left in the process."""
    inherited = Run(Path(whole.start_from)).revisions if whole.start_from else {}
    pin_revisions(inherited | _run_of(whole).revisions)
    forget_user_files()
    shield_pool_workers()


def _run_of(recipe: Recipe) -> Run:
    return Run(Path(str(recipe.output)))


class Stage:
    """One recipe with its run folder: whether it is done, where it starts, and its training."""

    def __init__(
        self, recipe: Recipe, written: Recipe, made_here: Mapping[str, Recipe], accept_changes: bool = False
    ) -> None:
        """`written` still says `stage:NAME`, so that the folder's recipe.yaml repeats the run anywhere."""
        self.recipe, self.written, self.accept_changes = recipe, written, accept_changes
        self.run = _run_of(recipe)
        self.source = Run(Path(recipe.start_from)) if recipe.start_from else None
        self.date = self.run.date or datetime.date.today()
        self._conversions: set[Conversion] = set()
        with recording(self._conversions):
            self.prepared = prepare(recipe, made_here)
        self._callables = user_callables(written)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The first process's, since a global in the user's code may differ by process."""
        identity = run_identity(self.written)
        if self.run.has_begun and identity["code"].keys() & self.run.changes(identity):
            identity = without_volatile_values(identity, self.written)
        if launched_processes() > 1:
            from rlhf.parallel.collectives import gather

            return gather([identity])[0]
        return identity

    def is_done(self) -> bool:
        return self.run.is_done(self.identity, self.accept_changes)

    def check_source(self) -> None:
        """A run with a checkpoint of its own no longer needs the one that it started from."""
        source = self.source
        if source is None or self.run.finished or self.run.checkpoints.newest_first():
            return
        if not source.exists:
            raise UserError(f"--from: {source.path} is not a run's folder.")
        changed = source.changes(self.identity)
        if "task" in changed:
            raise UserError(f"--from: {source.path} is a run of another task.")
        if key := next((key for key in changed if key in ("lora", "lora.rank")), None):
            raise UserError(
                f"--from: with another {key}, this run would not train the same weights as {source.path}. "
                f"To start from its model, use --model={source.model}."
            )
        if not source.checkpoints.newest_first():
            model = f" To start from its model, use --model={source.model}." if source.finished else ""
            raise UserError(f"--from: {source.path} has no checkpoint.{model}")

    def describe_start(self) -> str:
        if found := self.run.checkpoints.newest_first():
            return f"It would resume from step {found[0].step:,}."
        return f"It would start from {self.source.path}." if self.source else "It would start from step 0."

    def copy_from_source(self, last: "Stage") -> None:
        """With `--from`, a stage that the other run has finished with the same keys is copied."""
        from rlhf.parallel.collectives import wait_for_all

        if last.source is None or self is last:
            return
        theirs = Run(last.source.path / "stages" / self.run.path.name)
        if agreed(lambda: theirs.finished and not self.run.exists and not theirs.changes(self.identity)):
            if not last.run.has_begun:
                last._claim()
            if is_main_process():
                self.run.copy_result(theirs)
            wait_for_all()

    def record_accepted_changes(self) -> None:
        """A finished stage may share the code that was mended, and must not stop the next resume."""
        if self.accept_changes and agreed(lambda: self.run.changes(self.identity)):
            self._claim(self.run.summary["steps"])
            if is_main_process():
                self.run.finish(self.run.summary)

    def train(self, last: "Stage") -> None:
        from rlhf.runs.resume import newest_whole
        from rlhf.trainers.loop import TrainingLoop

        if checkpoint := newest_whole(self.run.checkpoints):
            trainer, notes = self._resumed_trainer(checkpoint)
        else:
            if self.run.has_steps:
                note(f"{self.run.path} holds an attempt with no checkpoint, so it starts again from step 0.")
            trainer, notes = self.new_trainer(), {}
        if last is not self and not last.run.has_begun:
            last._claim()
        self._claim(trainer.steps_done)
        TrainingLoop(trainer, self.recipe, self.run, notes, self._callables).train()
        del trainer
        gc.collect()  # The next stage needs the memory.

    def new_trainer(self) -> "Trainer":
        from rlhf.runs.resume import newest_whole, start_from

        with run_date(self.date):
            trainer = self.prepared.build()
        if self.source and (checkpoint := newest_whole(self.source.checkpoints)):
            start_from(trainer, checkpoint, self.source.changes(self.identity))
            note(f"Starting from the checkpoint of step {checkpoint.step:,} in {self.source.path}.")
        return trainer

    def _resumed_trainer(self, checkpoint: "Checkpoint") -> tuple["Trainer", dict[str, Any]]:
        """With the run's notes."""
        from rlhf.parallel.collectives import wait_for_all
        from rlhf.runs.resume import resume

        with run_date(self.date), recording(self._conversions):
            trainer = self.prepared.build()
        changed, manifest = all_changes(self.run.identity, self.identity), checkpoint.manifest()
        if manifest and manifest.format_version == 1 and isinstance(self.recipe, LanguageRecipe):
            from rlhf.runs.upgrade import resume_format_1

            planned = None if self.recipe.steps or LENGTH_KEYS & set(changed) else manifest.steps
            notes = resume_format_1(
                trainer, self.run, checkpoint, self._conversions, planned, not self.source
            )
        else:
            notes = resume(trainer, checkpoint)
        note(f"Resuming from the checkpoint of step {checkpoint.step:,}.")
        if manifest and LENGTH_KEYS & set(changed):
            note(f"Extending from {manifest.steps:,} to {trainer.steps:,} steps, on the new schedule.")
        if accepted := [key for key in changed if key not in LENGTH_KEYS]:
            note(f"It goes on with a change in {', '.join(accepted)}, which the run records.")
        wait_for_all()
        for newer in self.run.checkpoints.newest_first() if is_main_process() else ():
            if newer.step > checkpoint.step:
                discard(newer.path)  # It is damaged, and must not count among those that are kept.
        return trainer, notes

    def _claim(self, step: int = 0) -> None:
        from rlhf.parallel.collectives import wait_for_all

        wait_for_all()  # Until every process has looked at the folder as it was.
        if is_main_process():
            self.run.claim(self.written, self.identity, self.date, step)
        wait_for_all()
        agreed(lambda: self.run.exists)


class Prepared(NamedTuple):
    """A checked recipe, with its data read and its code imported."""

    build: Callable[[], "Trainer"]
    preview: Callable[[Mapping[str, LanguageRecipe], int | None], None]
    """Prints a dry run. It takes the stage that will make each model that does not exist yet, and `gpu`."""


def prepare(recipe: Recipe, made_here: Mapping[str, Recipe]) -> Prepared:
    """Read the data and import the user's code. `made_here` gives the stage that will make a model."""
    check_trackers(recipe)
    if recipe.variants:
        note("Only `rlhf compare` runs a recipe's variants. This is the recipe without them.")
    if unused := unused_keys(recipe):
        note(f"This algorithm does not read {', '.join(unused)}.")
    if not isinstance(recipe, LanguageRecipe):
        trainer = _control_trainer(recipe)
        return Prepared(lambda: trainer, lambda *_: print(f"{run_length(recipe, trainer.steps)}.\n"))
    # Huge pages made a step on a CPU a tenth faster. torch reads this when it is imported.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if recipe.batch_size < (processes := recipe.processes or launched_processes()):
        raise UserError(f"batch_size is {recipe.batch_size}, too few for {processes} processes.")
    scorers = recipe.scorer_models if isinstance(recipe, PolicyRecipe) else []
    for model in [recipe.model, *scorers]:
        if model not in made_here:
            check_model_exists(model)
    template = recipe.chat.template
    if template is not None and not is_template_source(template) and not Path(template).is_file():
        raise UserError(f"chat.template: there is no file {template}.")
    rows = without_trained(READERS[recipe.task](recipe.data), trained_before(recipe, made_here))
    if isinstance(recipe, PolicyRecipe):
        return _prepare_policy(recipe, rows)
    if isinstance(recipe, SupervisedRecipe):
        return _prepare_supervised(recipe, rows)
    assert isinstance(recipe, RewardRecipe)
    return _prepare_reward(recipe, rows)


def _prepare_reward(recipe: RewardRecipe, pairs: Splits[Any]) -> Prepared:
    def build() -> "Trainer":
        from rlhf.trainers.reward import RewardTrainer

        return RewardTrainer(recipe, pairs)

    def preview(unmade: Mapping[str, LanguageRecipe], gpu: int | None) -> None:
        from rlhf.trainers.dry_run import preview_reward

        preview_reward(recipe, pairs, unmade, gpu)

    return Prepared(build, preview)


def _prepare_supervised(recipe: SupervisedRecipe, rows: Splits[Any]) -> Prepared:
    def build() -> "Trainer":
        from rlhf.trainers.dpo import DpoTrainer
        from rlhf.trainers.sft import SftTrainer

        return DpoTrainer(recipe, rows) if isinstance(recipe, DpoRecipe) else SftTrainer(recipe, rows)

    def preview(unmade: Mapping[str, LanguageRecipe], gpu: int | None) -> None:
        from rlhf.trainers.dry_run import preview_supervised

        preview_supervised(recipe, rows, unmade, gpu)

    return Prepared(build, preview)


def _prepare_policy(recipe: PolicyRecipe, prompts: Splits[Any]) -> Prepared:
    functions = reward_functions(recipe.rewards, prompts.train + prompts.eval)
    judge = recipe.evaluation.judge
    judge_functions = reward_functions([judge] if judge else [], prompts.eval)
    # Building an algorithm loads torch, so only the user's parts are worth checking this early.
    parts = (recipe.algorithm.advantage, recipe.algorithm.objective)
    algorithm = _algorithm(recipe) if any(isinstance(part, CustomSettings) for part in parts) else None

    def build() -> "Trainer":
        from rlhf.trainers.policy import PolicyTrainer

        return PolicyTrainer(recipe, prompts, functions, judge_functions, algorithm or _algorithm(recipe))

    def preview(unmade: Mapping[str, LanguageRecipe], gpu: int | None) -> None:
        from rlhf.trainers.dry_run import preview_policy

        preview_policy(recipe, prompts, unmade, gpu, (algorithm or _algorithm(recipe)).estimator.uses_critic)

    return Prepared(build, preview)


def _control_trainer(recipe: Recipe) -> "Trainer":
    """It costs no more to build than to check."""
    from rlhf.control.environments import find_spec

    assert isinstance(recipe, OnPolicyRecipe | OffPolicyRecipe | CompatibleRecipe)
    if not isinstance(recipe, OnPolicyRecipe) and (recipe.processes or launched_processes()) > 1:
        raise UserError(
            f"{recipe.algorithm.name} runs in one process. Only on-policy algorithms take several."
        )
    spec = find_spec(recipe.env)
    if isinstance(recipe, OnPolicyRecipe):
        from rlhf.trainers.control import OnPolicyTrainer

        return OnPolicyTrainer(recipe, spec, _algorithm(recipe))
    from rlhf.trainers.control import ReplayTrainer

    return ReplayTrainer(recipe, spec)


def _algorithm(recipe: PolicyRecipe | OnPolicyRecipe) -> "Algorithm":
    from rlhf.core.algorithms import build_algorithm

    return build_algorithm(recipe.algorithm)
