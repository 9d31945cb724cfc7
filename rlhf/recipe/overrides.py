"""Changes to a recipe: another recipe laid over it, or `--key.sub=value` flags."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from rlhf.core.presets import ONE_UPDATE
from rlhf.core.settings import Settings
from rlhf.errors import UserError
from rlhf.recipe.tasks import algorithm_section, algorithms
from rlhf.recipe.yaml_text import MAX_DEPTH, parse_yaml

_STANDS_FOR = {"steps": "epochs", "epochs": "steps"}
_FREE_TEXT = ("system", "template")
_UNTYPED_SECTIONS = {"args", "kwargs", "env_args", "trl"}


def plain(value: Any, only_set: bool = False, depth: int = 0) -> Any:
    """A copy made of dicts and lists. Functions stay themselves, which `model_dump` would turn into names."""
    if depth > 3 * MAX_DEPTH:
        raise UserError("The recipe contains itself, or is nested too deeply.")
    if isinstance(value, Settings):
        value = {key: item for key, item in value if not only_set or key in value.model_fields_set}
    if isinstance(value, Mapping):
        return {key: plain(item, only_set, depth + 1) for key, item in value.items()}
    return [plain(item, only_set, depth + 1) for item in value] if isinstance(value, list) else value


def merge(base: Any, changes: Any) -> Any:
    """Mappings merge key by key, and anything else is replaced. `steps` and `epochs` replace each other."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    merged = dict(base)
    for key, value in changes.items():
        if "task" in base and key in _STANDS_FOR and value is not None and _STANDS_FOR[key] not in changes:
            merged.pop(_STANDS_FOR[key], None)
        old = base.get(key)
        if "task" in base and key == "algorithm" and isinstance(old, dict) and isinstance(value, dict):
            old = _kept_for(str(value.get("name")), old, str(base["task"]))
        merged[key] = merge(old, value)
    return merged


def _kept_for(new_name: str, section: dict[str, Any], task: str) -> dict[str, Any]:
    """The keys of an `algorithm` section that carry over when its name changes."""
    suited, old_name = algorithms(task), str(section.get("name", "ppo-clip"))
    if new_name == old_name or not {old_name, new_name} <= suited.keys():
        return section
    old, new = (algorithm_section(suited[name]) for name in (old_name, new_name))
    if old is not new:
        return {key: value for key, value in section.items() if key == "gamma"}
    before, after = old.PRESETS[old_name], new.PRESETS[new_name]
    # A run's recipe.yaml spells its preset out, and those values must not outvote another preset's.
    dropped = {key for key, value in section.items() if "name" in section and (key, value) in before.items()}
    if min(before.get("group_size", 1), after.get("group_size", 1)) > 1:
        dropped.discard("group_size")
    # Without a clip or a penalty, nothing would hold back PPO's many updates.
    if after.get("objective") == "score":
        dropped.update(ONE_UPDATE)
    return {key: value for key, value in section.items() if key not in dropped}


def set_key(section: Any, key: str, value: Any, done: str = "") -> Any:
    """`section` with a dotted key changed. A number picks an item of a list, or adds the next one."""
    first, _, rest = key.partition(".")
    if key.count(".") > MAX_DEPTH:
        raise UserError(f"{key[:60]}…: a key can have at most {MAX_DEPTH} parts.")
    if re.fullmatch("[0-9]{1,9}", first) and (section is None or isinstance(section, list)):
        items, index = list(section or []), int(first)
        if index > len(items):
            raise UserError(f"{done}{first}: the list has {len(items)} items, counted from 0.")
        old = items[index] if index < len(items) else None
        items[index : index + 1] = [set_key(old, rest, value, f"{done}{first}.") if rest else value]
        return items
    if isinstance(section, list):
        raise UserError(f"{done}{key}: {done[:-1]} is a list, so name an item, as in {done}0.{key}.")
    section = section if isinstance(section, dict) else {}
    if key == "algorithm.name":
        return merge(section, {first: {rest: value}})
    if rest:
        return section | {first: set_key(section.get(first), rest, value, f"{done}{first}.")}
    return merge(section, {first: value})


def dotted(section: Any, prefix: str = "") -> dict[str, Any]:
    """Every value under `section`, by its dotted key."""
    if not isinstance(section, dict | list) or (prefix and not section):
        return {prefix[:-1]: section}
    items = section.items() if isinstance(section, dict) else enumerate(section)
    return {key: value for name, item in items for key, value in dotted(item, f"{prefix}{name}.").items()}


def varying_keys(recipes: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """For each recipe, its values for the dotted keys that not all of them have alike."""
    flat = {label: dotted(recipe) for label, recipe in recipes.items()}
    return {
        label: {
            key: value
            for key, value in values.items()
            if any(other.get(key) != value for other in flat.values())
        }
        for label, values in flat.items()
    }


def parse_flags(flags: list[str]) -> dict[str, Any]:
    """`--key=value` and `--key value` as dotted keys. The schema gives plain values their types."""
    overrides = {}
    words = iter(flags)
    for word in words:
        key, has_value, text = word.removeprefix("--").partition("=")
        if not has_value:
            text = next(words, "--")
        if not word.startswith("--") or (not has_value and text.startswith("--")):
            raise UserError(f"Cannot read {word!r}. Change a recipe's key with --key=value.")
        key = re.sub(r"\[(\d+)\]", r".\1", key)
        overrides[key] = parse_value(key, text)
    return overrides


def parse_value(key: str, text: str) -> Any:
    if text == "null":
        return None
    parts = key.split(".")
    is_structure = text.startswith(("[", "{")) and parts[-1] not in _FREE_TEXT
    if not is_structure and not _UNTYPED_SECTIONS & set(parts):
        return text
    try:
        return parse_yaml(text)
    except yaml.YAMLError as error:
        raise UserError(f"--{key}: the value is not valid YAML. Quote it if it is text.\n{error}") from None
