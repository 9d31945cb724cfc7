"""`rlhf compare`, from Python or the command line."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf.errors import UserError
from rlhf.grid.arms import plan_arms
from rlhf.grid.options import CompareOptions
from rlhf.recipe.loading import Source, load_recipe
from rlhf.recipe.validation import checked
from rlhf.runs.folder import Run
from rlhf.runs.group import launched_processes
from rlhf.terminal import note

if TYPE_CHECKING:
    from rlhf.grid.folder import ComparisonFolder


def compare(
    recipe: Source, overrides: Mapping[str, Any] | None = None, dry_run: bool = False, **keys: Any
) -> "ComparisonFolder":
    """Run a grid, and report on it. `keys` are the command's options, or else more of the recipe's keys."""
    given = {key: keys.pop(key) for key in list(keys) if key in CompareOptions.model_fields}
    options, changes = (
        checked(CompareOptions, given, "", "The options are not valid."),
        {**(overrides or {}), **keys},
    )
    if options.tune_lr and "optimizer.lr" in options.sweep:
        raise UserError("--tune_lr would replace the swept learning rates. Give one of the two.")
    if launched_processes() > 1:
        raise UserError("A comparison starts its own processes. For several in each run, add --processes=N.")
    output = str(load_recipe(recipe, changes).output) + ("" if changes.get("output") else "-compare")
    arms = plan_arms(recipe, changes, options.algorithms, options.sweep)

    from rlhf.grid.comparing import Grid
    from rlhf.grid.folder import ComparisonFolder

    folder = ComparisonFolder(Path(output))
    folder.refuse_other_contents()
    grid = Grid(arms, options, folder)
    grid.describe()
    note(f"{len(arms)} variants × {options.seeds} seeds, in {folder.path}")
    if not dry_run:
        with Run(folder.path).locked():
            grid.run()
    return folder
