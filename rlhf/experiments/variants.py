"""What a comparison runs: its options, and the recipe's variants × algorithms × swept values."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Annotated, Any

from pydantic import Field

from rlhf.core.settings import Settings
from rlhf.data.splits import read_prompts
from rlhf.errors import UserError
from rlhf.recipe.loading import Source, load_recipe
from rlhf.recipe.overrides import merge
from rlhf.recipe.schema import LanguageRecipe, PolicyRecipe, Recipe
from rlhf.terminal import silenced

MAX_SEEDS = 1000
MAX_VARIANTS = 200
Changes = dict[str, Any]


class CompareOptions(Settings):
    """The options of `rlhf compare`."""

    algorithms: list[str] = Field(default_factory=list)
    seeds: int = Field(3, ge=1, le=MAX_SEEDS)
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    jobs: int | None = Field(None, ge=1, le=1024)
    tune_lr: bool | list[Annotated[float, Field(gt=0)]] = False
    tune_seeds: int = Field(2, ge=1, le=MAX_SEEDS)
    threshold: float | None = None
    variance_rollouts: int | None = Field(None, ge=0, le=10_000)
    best_of: int = Field(16, ge=0, le=256)


def plan_variants(
    source: Source, overrides: Changes, algorithms: Sequence[str], sweep: Mapping[str, Sequence[Any]]
) -> dict[str, Recipe]:
    """Each variant's recipe, by its label."""
    base = load_recipe(source, overrides)
    short = Counter(key.rpartition(".")[2] for key in sweep)
    axes = [list(base.variants.items()), [(name, {"algorithm.name": name}) for name in algorithms]]
    for key, values in sweep.items():
        name = key if short[last := key.rpartition(".")[2]] > 1 else last
        axes.append([(f"{name}={'null' if value is None else value}", {key: value}) for value in values])
    axes = [axis for axis in axes if axis]
    if (count := math.prod(map(len, axes))) > MAX_VARIANTS:
        raise UserError(f"That makes {count:,} variants, and the limit is {MAX_VARIANTS}.")

    variants: dict[str, Recipe] = {}
    set_their_length = set()
    for choice in product(*axes):
        label = ", ".join(name for name, _ in choice) or _plain_name(base)
        changes: Changes = {}
        for _, keys in choice:
            changes = merge(changes, keys)
        if label in variants:
            raise UserError(f"The variant {label} is given twice.")
        variants[label] = _variant(source, overrides, changes, label, base)
        if changes.keys() & {"steps", "epochs"}:
            set_their_length.add(label)
    return variants | _at_equal_samples(
        {label: variants[label] for label in variants.keys() - set_their_length}, base
    )


def folder_name(label: str) -> str:
    """Safe on any file system, and different for each label."""
    plain = re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:60]
    return plain if plain and plain == label else f"{plain}-{hashlib.sha256(label.encode()).hexdigest()[:6]}"


def _plain_name(recipe: Recipe) -> str:
    return getattr(getattr(recipe, "algorithm", None), "name", recipe.task)


def _variant(source: Source, overrides: Changes, changes: Changes, label: str, base: Recipe) -> Recipe:
    if fixed := changes.keys() & {"task", "seed", "output", "variants", "processes"}:
        raise UserError(f"The variant {label} changes {min(fixed)}, which all variants must share.")
    try:
        recipe = load_recipe(source, merge(overrides, changes))
    except UserError as error:
        raise UserError(f"In the variant {label}: {error}") from None
    return recipe.model_copy(update={"variants": {}, "output": base.output})


def _at_equal_samples(variants: dict[str, Recipe], base: Recipe) -> dict[str, Recipe]:
    """Each takes as many completions or pairs as the recipe itself, whatever its batches and groups."""
    if not isinstance(base, LanguageRecipe):
        return variants
    steps = base.steps
    if steps is None and isinstance(base, PolicyRecipe):
        with silenced():
            rows = len(read_prompts(base.data).train)
        steps = base.step_count(rows, base.batch_size // base.algorithm.group_size)
    if steps is None:  # Epochs of pairs are equal already.
        return variants
    budget = steps * base.batch_size
    return {
        label: variant.model_copy(
            update={"steps": max(round(budget / vars(variant)["batch_size"]), 1), "epochs": None}
        )
        for label, variant in variants.items()
    }
