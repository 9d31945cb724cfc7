"""The rule for stored recipes, which lets a default change without changing a run in progress.

A run records which keys the user set. A resume compares those, and takes all others from the stored recipe.
"""

import re
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

from rlhf.errors import UserError
from rlhf.recipe.loading import plain
from rlhf.recipe.overrides import dotted, set_key
from rlhf.recipe.schema import Recipe
from rlhf.recipe.validation import validate
from rlhf.recipe.yaml_text import parse_yaml

# By task, each key whose default is not what runs did before the key existed, and the value that is.
ADDED_KEYS: dict[str, dict[str, Any]] = {"sft": {"data.shuffle_by": "turn"}}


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
    """One stage's stored keys, with the value that gives its behaviour for each key that it did not have."""
    known = dotted(stored)
    for key, value in ADDED_KEYS.get(stored["task"], {}).items():
        stored = stored if key in known else set_key(stored, key, value)
    return validate(stored).model_dump(mode="json")


def with_stored_defaults(recipe: Recipe, stored: dict[str, Any], set_then: Collection[str]) -> Recipe:
    """`recipe`, in which each key that the user set neither then nor now has its value in `stored`."""
    if stored["task"] != recipe.task:
        return recipe
    is_set, old = {*set_then, *keys_set_by_user(recipe)}, with_added_keys(stored)
    today = {key: value for key, value in plain(recipe).items() if key in stored}
    given = plain(recipe, only_set=True) | {"stages": {}}
    inherited = [
        key
        for key in differences({key: old[key] for key in today}, today)
        if not any(f"{key}.".startswith(f"{own}.") or own.startswith(f"{key}.") for own in is_set)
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
        found for name in names for found in differences(stored.get(name), given.get(name), f"{key}{name}.")
    ]


def _value_at(section: Any, key: str) -> Any:
    for name in key.split("."):
        section = section[int(name)] if isinstance(section, list) else section.get(name)
    return section


@cache
def _format_1_defaults() -> dict[str, dict[str, Any]]:
    return parse_yaml(Path(__file__).with_name("format_1_defaults.yaml").read_bytes())
