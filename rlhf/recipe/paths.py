"""A recipe's paths: which values are paths, where they point, and how they are shown to others."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from rlhf.errors import UserError
from rlhf.recipe.yaml_text import parse_yaml
from rlhf.user_code import reference_to, split_reference

STAGE = "stage:"
RUN_MARKER = "run.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def anchor_paths(recipe: dict[str, Any], locate: Callable[[str], Path]) -> None:
    """Make each path in `recipe` absolute. `locate` says where a relative one points."""

    def path(value: str) -> str:
        return str(locate(value).resolve())

    def model(value: str) -> str:
        # A Hub id that names a folder in the working directory is a path too: transformers would open it.
        is_on_disk = locate(value).exists() or Path(value).exists()
        return (
            value if value.startswith(STAGE) or (_HUB_ID.fullmatch(value) and not is_on_disk) else path(value)
        )

    def code(value: str) -> str:
        home = split_reference(value)[0]
        return path(home) + value.removeprefix(home) if home.endswith(".py") else value

    def change(section: Any, key: str, how: Callable[[str], str]) -> None:
        if isinstance(section, dict) and isinstance(section.get(key), str | Path) and section[key]:
            section[key] = how(str(section[key]))

    change(recipe, "model", model)
    change(recipe, "against", model)
    change(recipe, "output", path)
    change(recipe, "start_from", path)
    for key in ("train", "eval", "validation"):
        change(recipe.get("data"), key, lambda value: model(value) if is_hub_data(value) else path(value))
    change(recipe.get("chat"), "template", lambda value: value if is_template_source(value) else path(value))
    for reward in rewards_and_judge(recipe):
        change(reward, "model", model)
        change(reward, "function", code)
        if isinstance(reward, dict) and isinstance(reward.get("ensemble"), list):
            reward["ensemble"] = [model(str(name)) for name in reward["ensemble"]]
    change(recipe, "env", code)
    for part in ("advantage", "objective") if isinstance(recipe.get("algorithm"), dict) else ():
        change(recipe["algorithm"].get(part), "use", code)


def rewards_and_judge(recipe: dict[str, Any]) -> list[Any]:
    """The sections that name a reward, in a recipe that may not have been checked yet."""
    rewards, evaluation = recipe.get("rewards"), recipe.get("evaluation")
    judge = evaluation.get("judge") if isinstance(evaluation, dict) else None
    return [*(rewards if isinstance(rewards, list) else []), *([judge] if judge else [])]


def run_marker(folder: Path) -> dict[str, Any]:
    """The folder's run.json. Empty if it is no run's."""
    try:
        marker = json.loads((folder / RUN_MARKER).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return marker if isinstance(marker, dict) and marker.get("rlhf_run") else {}


def stored_recipe(folder: Path) -> dict[str, Any]:
    """The keys in a run's recipe.yaml, unchecked. Empty if there are none to read."""
    try:
        keys = parse_yaml((folder / "recipe.yaml").read_bytes()) if run_marker(folder) else None
    except (OSError, yaml.YAMLError):
        return {}
    return keys if isinstance(keys, dict) else {}


def follow_move(folder: Path) -> Callable[[str], Path]:
    """Where each path that a run has stored is now. Its project may have moved, or only its `folder`."""
    folder = folder.resolve()
    top = folder.parents[1] if folder.parent.name == "stages" and run_marker(folder.parents[1]) else folder
    former = run_marker(top).get("path") or stored_recipe(top).get("output") or top

    def is_the_runs(file: Path) -> bool:
        with file.open("rb") as contents:
            return hashlib.file_digest(contents, "sha256").hexdigest() in str(run_marker(folder))

    def locate(stored: str) -> Path:
        old = folder / Path(stored).expanduser()
        if not (Path(stored).is_absolute() and old.anchor == Path(former).anchor):
            return old
        moved = Path(os.path.normpath(top / os.path.relpath(old, former)))
        if moved == old or not moved.exists():
            return old
        is_better = not old.exists() or old.is_relative_to(former) or (moved.is_file() and is_the_runs(moved))
        return moved if is_better else old

    return locate


def shareable(value: Any, key: str = "", keep_numbers: bool = True) -> Any:
    """To pass on: a path loses its folders, and text for the user's code, which may be a secret, goes.

    What leaves the machine does not `keep_numbers`: then only the names of that code's arguments stay.
    """
    sections = key.split(".")
    if not keep_numbers and {"args", "env_args"} & set(sections[:-1]):
        return "…"
    if isinstance(value, dict):
        return {name: shareable(item, f"{key}.{name}", keep_numbers) for name, item in value.items()}
    if isinstance(value, list):
        return [shareable(item, key, keep_numbers) for item in value]
    if not isinstance(value, str):
        return value
    if {"args", "env_args"} & set(sections):
        return "…"
    value = reference_to(value) if sections[-1] in ("function", "use") else value
    if (path := Path(value)).is_absolute() and not {"system", "stop"} & set(sections):
        return f"{path.parent.name}/model" if path.name == "model" else path.name
    return value


def is_hub_data(name: str) -> bool:
    """It has the form org/name, is not named like a data file, and is not on disk."""
    is_file_name = re.search(r"\.(jsonl?|csv|tsv|txt|gz|parquet|xlsx?)$", name, re.IGNORECASE)
    return "/" in name and bool(_HUB_ID.fullmatch(name)) and not is_file_name and not Path(name).exists()


def is_template_source(template: str) -> bool:
    return "{{" in template or "{%" in template


def check_model_exists(name: str) -> None:
    """As far as the disk can tell: a Hub id passes."""
    path = Path(name)
    if not path.exists() and _HUB_ID.fullmatch(name):
        return
    if not path.is_dir():
        raise UserError(f"There is no model folder at {name}.")
    if not any((path / file).exists() for file in ("config.json", "adapter_config.json")):
        inner = f" Its model is {path / 'model'}." if (path / "model" / "config.json").exists() else ""
        raise UserError(f"{name} is not a model folder: it has no config.json.{inner}")


def adapter_base(name: str) -> str | None:
    """If `name` is the folder of a peft adapter, the model that it adapts."""
    config = Path(name, "adapter_config.json")
    if not config.exists() or Path(name, "config.json").exists():
        return None
    try:
        base = str(json.loads(config.read_bytes())["base_model_name_or_path"])
    except (ValueError, KeyError):
        raise UserError(f"{config} does not name its base model.") from None
    run = config.resolve().parent.parent
    return str(follow_move(run)(base)) if Path(base).is_absolute() and run_marker(run) else base


def model_in(path: str | os.PathLike[str]) -> str:
    """A run's folder stands for its model."""
    return str(Path(path, "model")) if Path(path, "model", "config.json").exists() else str(path)
