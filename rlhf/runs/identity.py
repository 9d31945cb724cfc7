"""What makes two runs the same run: the recipe's keys, and the contents of the files that it names."""

import hashlib
import sys
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError

from rlhf.errors import UserError
from rlhf.recipe.paths import adapter_base, is_template_source, rewards_and_judge
from rlhf.recipe.schema import LanguageRecipe, Recipe
from rlhf.recipe.stored import with_added_keys
from rlhf.runs.disk import digest

BLOCKS, BLOCK_SIZE = 1024, 4096
_BESIDE_WEIGHTS = "a model's tokenizer, template or base"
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


def run_identity(recipe: Recipe) -> dict[str, Any]:
    """The keys that decide the result. Files count by contents, so a moved project's runs stay its own."""
    try:
        identity = recipe.model_dump(mode="json", exclude=HOW_TO_RUN)
    except PydanticSerializationError as error:
        raise UserError(f"A run records its recipe, so arguments must be plain data. {error}") from None
    identity["stages"] = {name: run_identity(stage) for name, stage in recipe.stages.items()}
    identity["start_from"] = recipe.start_from and Path(recipe.start_from).name
    if isinstance(recipe, LanguageRecipe):
        identity["model"] = _model(recipe.model)
        models = [recipe.model, *getattr(recipe, "scorer_models", [])]
        identity[_BESIDE_WEIGHTS] = " ".join(sorted(set().union(*map(_beside_weights, models))))
        for key in identity["data"].keys() & {"train", "eval", "validation"}:
            identity["data"][key] = _file(identity["data"][key])
        if recipe.chat.template and not is_template_source(recipe.chat.template):
            identity["chat"]["template"] = _file(recipe.chat.template)
    for reward in rewards_and_judge(identity):
        if reward["model"]:
            reward["model"] = _model(reward["model"])
        elif reward["ensemble"]:
            reward["ensemble"] = list(map(_model, reward["ensemble"]))
        else:
            reward["function"] = _code(reward["function"])
    for part in identity.get("algorithm", {}).values():
        if isinstance(part, dict) and "use" in part:
            part["use"] = _code(part["use"])
    if ":" in identity.get("env", ""):
        identity["env"] = _code(identity["env"])
    return identity


def stored_keys(identity: dict[str, Any]) -> dict[str, Any]:
    """The recipe's own keys in a stored identity."""
    return {key: value for key, value in identity.items() if key not in (_BESIDE_WEIGHTS, "stages")}


def upgraded(identity: dict[str, Any]) -> dict[str, Any]:
    """An identity that an earlier release stored, with the keys that were added since."""
    keys = {
        key: value for key, value in with_added_keys(stored_keys(identity)).items() if key not in HOW_TO_RUN
    }
    stages = {name: upgraded(stage) for name, stage in identity["stages"].items()}
    return identity | keys | {"stages": stages}


def _code(reference: str) -> str:
    home, _, name = reference.rpartition(":")
    if home.startswith("rlhf."):  # An upgrade does not make a finished run another run.
        return reference
    source = getattr(sys.modules.get(home), "__file__", home)  # A module counts once it is imported.
    return f"{_file(source)}:{name}"


def _model(name: str) -> str:
    """Weights are too large to read whole at every start, so blocks from all over each file stand for it."""
    if not Path(name).is_dir():
        return name
    sampled = hashlib.sha256()
    for pattern in ("config.json", "*.safetensors", "pytorch_model*.bin"):
        for path in sorted(Path(name).glob(pattern)):
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(size // BLOCKS, BLOCK_SIZE)):
                    file.seek(start)
                    sampled.update(file.read(BLOCK_SIZE))
    return f"sha256:{sampled.hexdigest()}"


def _beside_weights(name: str) -> list[str]:
    patterns = ("tokenizer*", "vocab*", "chat_template*", "adapter_config.json")
    found = [digest(path) for pattern in patterns for path in Path(name).glob(pattern) if path.is_file()]
    return found + ([_model(base)] if (base := adapter_base(name)) else [])


def _file(name: str | None) -> str | None:
    if name and Path(name).is_dir():
        files = sorted(path for path in Path(name).rglob("*") if path.is_file() and "cache-" not in path.name)
        return f"sha256:{hashlib.sha256(str([_file(str(path)) for path in files]).encode()).hexdigest()}"
    if name is None or not Path(name).is_file():
        return name
    return f"sha256:{digest(Path(name))}"
