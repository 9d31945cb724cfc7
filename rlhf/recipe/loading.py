"""Loading a recipe: from a file, a shipped name or a mapping, with what it extends and its overrides."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rlhf.errors import UserError, did_you_mean
from rlhf.recipe.overrides import merge, set_key
from rlhf.recipe.overrides import plain as plain
from rlhf.recipe.paths import anchor_paths, follow_move, run_marker
from rlhf.recipe.schema import Recipe
from rlhf.recipe.stored import from_run_folder, refuse_extending_by_copy
from rlhf.recipe.validation import validate
from rlhf.recipe.yaml_text import MAX_DEPTH, parse_yaml

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the two folders inside the package. A checkout has them beside it.
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent

Source = str | os.PathLike[str] | Mapping[str, Any] | Recipe
Locate = Callable[[str], Path]


@dataclass(frozen=True)
class ShippedRecipe:
    """A recipe that comes with the package."""

    path: Path

    def header(self) -> tuple[str, str]:
        """What it does and the hardware that it needs: the file's first two comment lines."""
        purpose, hardware = self.path.read_text("utf-8").splitlines()[:2]
        return purpose.removeprefix("# "), hardware.removeprefix("# Hardware: ")


def shipped_recipes() -> dict[str, ShippedRecipe]:
    paths = [path for folder in ("recipes", "reward_models") for path in (_ROOT / folder).glob("*.yaml")]
    return {path.stem: ShippedRecipe(path) for path in sorted(paths, key=lambda path: path.stem)}


def load_recipe(source: Source, overrides: Mapping[str, Any] | None = None, **keys: Any) -> Recipe:
    """`source` is a shipped recipe's name, a YAML file or a mapping. Overrides may use dotted keys."""
    name, keys_in_file = "run", set[str]()
    if isinstance(source, Recipe | Mapping):
        given = _expand(plain(source, only_set=True), _in_working_directory, ())
    else:
        given, name = _read(str(source), _in_working_directory, ()), Path(source).stem
        keys_in_file = set() if _is_stored(Path(source).expanduser().resolve()) else set(given)
    changes = {**(overrides or {}), **keys}
    # The preset changes first, so that it cannot undo another override.
    for key in sorted(changes, key=lambda key: not key.endswith("algorithm.name")):
        given = set_key(given, key, plain(changes[key]))
    given["output"] = given.get("output") or f"runs/{name}"
    recipe = validate(_expand(given, _in_working_directory, ()))
    if "output" not in changes:
        refuse_extending_by_copy(recipe, keys_in_file)
    return recipe


def _is_stored(path: Path) -> bool:
    return path.name == "recipe.yaml" and bool(run_marker(path.parent))


def _in_working_directory(path: str) -> Path:
    return Path(path).expanduser()


def _read(name: str, locate: Locate, readers: tuple[Path, ...], is_parent: bool = False) -> dict[str, Any]:
    """A recipe file, expanded. `readers` are the files that led to this one."""
    shipped = shipped_recipes()
    is_shipped = name in shipped and not locate(name).is_file()
    path = (shipped[name].path if is_shipped else locate(name)).resolve()
    if not path.is_file():
        hint = did_you_mean(name, shipped) or " `rlhf recipes` lists the shipped ones."
        raise UserError(f"There is no recipe file {path}, and no shipped recipe called {name}.{hint}")
    if len(readers) > MAX_DEPTH:
        raise UserError(f"The recipe {readers[0]} extends a chain of more than {MAX_DEPTH} others.")
    if path in readers:
        raise UserError(f"The recipe {path} extends itself.")
    try:
        given = parse_yaml(path.read_bytes())
    except (yaml.YAMLError, OSError) as error:
        cause = str(error).replace('in "<byte string>", ', "")
        hint = "\nIt has a no-break space, as text from a web page may. Type a plain one." * ("\xa0" in cause)
        raise UserError(f"Cannot read the recipe {path}: {cause}{hint}") from None
    if not isinstance(given, dict):
        raise UserError(f"The recipe {path} must hold keys and values, such as `task: policy`.")
    if _is_stored(path):
        # Only the file in its run's folder writes there, and not a recipe that extends it.
        stored = _expand(from_run_folder(given), follow_move(path.parent), (*readers, path))
        return stored if is_parent else stored | {"output": str(path.parent)}

    def beside_file(relative: str) -> Path:
        # A shipped recipe finds an earlier run where that run went by default.
        if is_shipped and relative.startswith("runs/"):
            return Path(relative)
        return path.parent / Path(relative).expanduser()

    return _expand(given, beside_file, (*readers, path))


def _expand(given: dict[str, Any], locate: Locate, readers: tuple[Path, ...]) -> dict[str, Any]:
    """With absolute paths, with its stages expanded, and laid over the recipe that it extends."""
    anchor_paths(given, locate)
    stages = given.get("stages") or {}
    if not isinstance(stages, dict) or not all(isinstance(stage, str | dict) for stage in stages.values()):
        raise UserError("stages must map each stage's name to its keys, or to a recipe's file or name.")
    for name, stage in stages.items():
        stages[name] = _expand({"extends": stage} if isinstance(stage, str) else stage, locate, readers)
    for changes in variants.values() if isinstance(variants := given.get("variants"), dict) else ():
        for key in changes if isinstance(changes, dict) else ():
            changes[key] = _anchored(str(key), changes[key], locate, readers)
    parent = given.pop("extends", None)
    return given if parent is None else merge(_read(str(parent), locate, readers, is_parent=True), given)


def _anchored(key: str, value: Any, locate: Locate, readers: tuple[Path, ...]) -> Any:
    """A variant's value for a dotted key, with absolute paths."""
    if key == "extends":
        raise UserError("variants: a variant lists the keys that it changes, and cannot extend a recipe.")
    parts = ["0" if part.isdecimal() else part for part in key.split(".")]
    found: Any = _expand(set_key({}, ".".join(parts), value), locate, readers)
    for part in parts:
        found = found[0 if part == "0" else part]
    return found
