"""The rule for stored recipes, which lets a default change without changing a run in progress.

A run records which keys the user set. A resume compares those, and takes all others from the stored recipe.
"""

import re
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

from rlhf.errors import UserError
from rlhf.recipe.overrides import dotted, plain, set_key
from rlhf.recipe.paths import rewards_and_judge, stored_recipe
from rlhf.recipe.schema import Recipe
from rlhf.recipe.validation import validate
from rlhf.recipe.yaml_text import parse_yaml

_TOLERANT = {"data.strict": False, "chat.max_refused": 1.0}
# By task, each key whose default is not what runs did before the key existed, and the value that is.
ADDED_KEYS: dict[str, dict[str, Any]] = {
    "sft": _TOLERANT | {"data.shuffle_by": "turn"},
    "dpo": _TOLERANT,
    "reward": _TOLERANT | {"chat.text_pair": False},
    "policy": _TOLERANT | {"evaluation.validation_share": 0.0},
}
# These keys change a result only by rounding, so a run neither compares nor inherits them.
HOW_TO_RUN = {
    "output",
    "token_budget",
    "threads",
    "processes",
    "sharding",
    "activation_checkpointing",
    "checkpoint",
    "trackers",
    "variants",
}
_ABSENT = object()
_OUR_FILE_IN_FORMAT_1 = re.compile(r"^.*?rlhf[/\\]rewards[/\\](rules|endpoint)\.py:")


def keys_set_by_user(recipe: Recipe) -> list[str]:
    """Dotted. An empty section ends in a dot, since it sets the section and none of its keys."""
    given = dotted({key: value for key, value in plain(recipe, only_set=True).items() if key != "stages"})
    return sorted(key + "." * (value == {}) for key, value in given.items())


def keys_set_in_format_1(stored: dict[str, Any]) -> list[str]:
    """That format did not record them, so a key counts as set if it differs from that release's default."""
    task, algorithm, sections = stored["task"], stored.get("algorithm", {}).get("name"), _format_1_defaults()
    names = ["any", task, f"{task} {algorithm}", *([f"{task} lora"] if stored.get("lora") else [])]
    defaults = {key: value for name in names for key, value in sections.get(name, {}).items()}
    defaults["algorithm.name"] = "ppo-clip"

    def is_default(key: str, value: Any) -> bool:
        default = defaults.get(re.sub(r"^(rewards\.\d+|evaluation\.judge)\.", "reward.", key))
        return value in (None, {}, []) if default is None else value == default

    changed = [key for key, value in dotted(stored).items() if not is_default(key, value)]
    return changed + ["lora."] * bool(stored.get("lora"))


def with_added_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """One stage's stored keys in full, with the value that gives its behaviour for each that it lacks."""
    return validate(_with_old_behaviour(stored)).model_dump(mode="json")


def from_run_folder(stored: dict[str, Any]) -> dict[str, Any]:
    """The keys of a run's recipe.yaml, by whichever release, as those that repeat the run today."""
    stored = _with_old_behaviour({key: value for key, value in stored.items() if key != "output"})
    for reward in rewards_and_judge(stored):
        if isinstance(reward, dict) and isinstance(function := reward.get("function"), str):
            reward["function"] = _OUR_FILE_IN_FORMAT_1.sub("rlhf.rewards:", function)
    for name, stage in stages.items() if isinstance(stages := stored.get("stages"), dict) else ():
        stored["stages"][name] = from_run_folder(stage) if isinstance(stage, dict) else stage
    return stored


def refuse_extending_by_copy(recipe: Recipe, keys_in_file: Collection[str]) -> None:
    """In format 1 recipe.yaml named its run as `output`, so an edited copy would replace that run's model."""
    if not {"output", "start_from", "variants", "sharding"} <= set(keys_in_file):
        return
    original = stored_recipe(Path(str(recipe.output)))
    has_other_length = any(getattr(recipe, key, None) != original.get(key) for key in ("steps", "epochs"))
    if "output" in original and has_other_length:
        raise UserError(
            f"This is a copy of the recipe.yaml in {recipe.output}, and its `output` still names that run. "
            f"Add --output=NEW for a new run, or --output={recipe.output} to extend that one."
        )


def _with_old_behaviour(stored: dict[str, Any]) -> dict[str, Any]:
    known = dotted(stored)
    for key, value in ADDED_KEYS.get(str(stored.get("task")), {}).items():
        stored = stored if key in known else set_key(stored, key, value)
    return stored


def with_stored_defaults(recipe: Recipe, stored: dict[str, Any], set_then: Collection[str]) -> Recipe:
    """`recipe`, in which each key that the user set neither then nor now has its value in `stored`."""
    if stored["task"] != recipe.task:
        return recipe
    is_set, old = {*set_then, *keys_set_by_user(recipe)}, with_added_keys(stored)
    if is_set & {"steps", "epochs"}:  # Each stands for the other.
        is_set |= {"steps", "epochs"}
    today = {key: value for key, value in plain(recipe).items() if key not in HOW_TO_RUN | {"stages"}}
    given = plain(recipe, only_set=True) | {"stages": {}}
    inherited = [
        key
        for key in differences({key: old.get(key) for key in today}, today)
        if not any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in is_set)
    ]
    for key in inherited:
        given = set_key(given, key, _value_at(old, key))
    try:
        return validate(given).model_copy(update={"stages": recipe.stages}) if inherited else recipe
    except UserError:  # It is another recipe, which the run then refuses by the keys that differ.
        return recipe


def differences(stored: Any, given: Any, key: str = "") -> list[str]:
    """The dotted keys at which two recipes differ."""
    if isinstance(stored, list) and isinstance(given, list | tuple) and len(stored) == len(given):
        stored, given = dict(enumerate(stored)), dict(enumerate(given))
    if not (isinstance(stored, dict) and isinstance(given, dict)):
        return [] if stored == given else [key[:-1]]
    names = {**stored, **given}
    return [
        found
        for name in names
        for found in differences(stored.get(name, _ABSENT), given.get(name, _ABSENT), f"{key}{name}.")
    ]


def _value_at(section: Any, key: str) -> Any:
    for name in key.split("."):
        section = section[int(name)] if isinstance(section, list) else section.get(name)
    return section


@cache
def _format_1_defaults() -> dict[str, dict[str, Any]]:
    return parse_yaml(Path(__file__).with_name("format_1_defaults.yaml").read_bytes())
