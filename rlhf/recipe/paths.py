"""Which of a recipe's values are paths, and what they are relative to."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlhf.errors import UserError

STAGE = "stage:"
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
        home, _, name = value.rpartition(":")
        return f"{path(home)}:{name}" if home.endswith(".py") else value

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


def shareable(value: Any, key: str = "") -> Any:
    """To pass on: a path loses its folders, and text for the user's code, which may be a secret, goes."""
    if isinstance(value, dict):
        return {name: shareable(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [shareable(item, key) for item in value]
    if not isinstance(value, str):
        return value
    sections = set(key.split("."))
    if sections & {"args", "env_args"}:
        return "…"
    if (path := Path(value)).is_absolute() and not sections & {"system", "stop"}:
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
        return str(json.loads(config.read_bytes())["base_model_name_or_path"])
    except (ValueError, KeyError):
        raise UserError(f"{config} does not name its base model.") from None


def model_in(path: str | os.PathLike[str]) -> str:
    """A run's folder stands for its model."""
    return str(Path(path, "model")) if Path(path, "model", "config.json").exists() else str(path)
