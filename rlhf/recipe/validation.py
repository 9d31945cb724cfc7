"""From a mapping to a recipe, or to a message that names each key at fault."""

import re
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from rlhf.core.settings import Settings
from rlhf.errors import UserError, did_you_mean
from rlhf.recipe.overrides import set_key
from rlhf.recipe.schema import Recipe
from rlhf.recipe.tasks import recipe_class
from rlhf.user_code import definition_of

# Names from other toolkits, which no likeness of spelling would find.
OTHER_NAMES = {
    "learning_rate": "optimizer.lr",
    "kl_coef": "reference_kl.coefficient",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "output_dir": "output",
    "lam": "algorithm.gae_lambda",
    "lambda": "algorithm.gae_lambda",
    "num_generations": "algorithm.group_size",
    "total_timesteps": "steps",
    "n_envs": "envs",
    "n_steps": "algorithm.rollout_steps",
    "learning_starts": "algorithm.random_steps",
    "normalize": "normalise",
    "from": "start_from",
    "gradient_checkpointing": "activation_checkpointing",
    "save_steps": "checkpoint.every_steps",
    "num_processes": "processes",
    "stop_strings": "generation.stop",
    "response_length": "generation.max_new_tokens",
    "max_completion_length": "generation.max_new_tokens",
    "num_ppo_epochs": "algorithm.epochs",
    "num_mini_batches": "algorithm.minibatches",
    "cliprange": "algorithm.clip",
    "cliprange_value": "algorithm.value_clip",
    "vf_coef": "algorithm.value_weight",
    "reward_model_path": "rewards",
    "sft_model_path": "model",
    "model_name_or_path": "model",
    "report_to": "trackers",
    "eval_steps": "evaluation.every",
}
# Keys for which another name alone would mislead.
ADVICE = dict.fromkeys(
    ["top_k", "top_p", "repetition_penalty"], "Samples must come from the distribution that is trained."
) | {
    "total_episodes": "Set steps to that number divided by batch_size.",
    "per_device_train_batch_size": "batch_size is the whole batch, over all processes.",
    "missing_eos_penalty": "Write generation: {truncated: penalise, truncation_penalty: …}.",
}


def validate(given: dict[str, Any], prefix: str = "") -> Recipe:
    recipe = recipe_class(given, prefix)
    stages = given.get("stages") or {}
    if prefix and stages:
        raise UserError(f"{prefix}stages: a stage cannot have stages of its own. List them all at the top.")
    if prefix and given.get("processes") is not None:
        raise UserError(f"{prefix}processes: all stages run on the same processes. Set it at the top.")
    for name in stages:
        if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
            raise UserError(f"stages: the name {name!r} must be made of letters, digits, - and _.")
    stages = {name: validate(stage, f"stages.{name}.") for name, stage in stages.items()}
    return checked(recipe, given | {"stages": stages}, prefix, "The recipe is not valid.")


def validate_section[Section: Settings](section: type[Section], flags: dict[str, Any], name: str) -> Section:
    """From flags such as `--data.encoding`, for a command that takes only that section of a recipe."""
    given: dict[str, Any] = {}
    for key, value in flags.items():
        given = set_key(given, key.removeprefix(f"{name}."), value)
    return checked(section, given, f"{name}.", "The options are not valid.")


def checked[Section: Settings](
    section: type[Section], given: dict[str, Any], prefix: str, heading: str
) -> Section:
    try:
        return section.model_validate(given)
    except ValidationError as error:
        known = [key for key, _ in recipe_keys(section)]
        faults = [_describe(fault, known, prefix) for fault in error.errors()]
        raise UserError("\n  ".join([heading, *dict.fromkeys(faults)])) from None


def recipe_keys(section: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key under `section`, sections included. A list's items appear as `N`."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        is_list = get_origin(field.annotation) is list
        is_optional = get_args(field.annotation)[1:] == (type(None),)
        inner = get_args(field.annotation)[0] if is_list or is_optional else field.annotation
        if get_origin(inner) is None and isinstance(inner, type) and issubclass(inner, Settings):
            yield from recipe_keys(inner, f"{prefix}{name}.N." if is_list else f"{prefix}{name}.")


def _describe(fault: Any, known: list[str], prefix: str) -> str:
    key = ".".join(str(part) for part in fault["loc"] if not str(part).startswith("<"))
    where = (prefix + key).rstrip(".")
    if fault["loc"][-1:] == ("<name>",):
        forms = f"{fault['ctx']['expected']}, or {{use: file.py:Name}} for your own"
        return f"{where}: should be {forms}, not {_shown(fault['input'])}."
    if fault["type"] == "extra_forbidden" and "<own>" in fault["loc"]:
        return f"{where}: unknown key. The keys here are use, args."
    if fault["type"] == "extra_forbidden":
        return f"{where}: unknown key.{_suggest_key(key, known)}"
    if fault["type"] == "missing":
        return f"{where}: this key is required."
    if fault["type"] == "value_error":
        return f"{where or 'recipe'}: {fault['ctx']['error']}."
    if fault["type"] == "model_type":
        inner = [name for name in known if name.startswith(re.sub(r"\.\d+", ".N", key) + ".")]
        names = ", ".join(name.rpartition(".")[2] for name in inner[:4])
        return f"{where}: must be a mapping with keys such as {names}, not {_shown(fault['input'])}."
    return f"{where}: {fault['msg'].removeprefix('Input ')}, not {_shown(fault['input'])}."


def _shown(value: Any) -> str:
    """Without the values that a callable holds, which may be a key."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return f"the function {definition_of(value).__name__}" if callable(value) else repr(value)


def _suggest_key(key: str, known: list[str]) -> str:
    section, _, last = re.sub(r"\.\d+\.", ".N.", key).rpartition(".")
    beside = [name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == section]
    listed = f" The keys here are {', '.join(beside)}."
    if last in ADVICE:
        return f" {ADVICE[last]}" + listed * bool(section)
    longer = [name for name in beside if name.startswith(f"{last}_")]
    elsewhere = [name for name in known if name.rpartition(".")[2] == last]
    if meant := [*filter(known.__contains__, [OTHER_NAMES.get(last)]), *longer, *elsewhere]:
        return f" Did you mean {meant[0]}?"
    return did_you_mean(last, beside) or listed
