"""What makes two runs the same run: the recipe's keys, the files that it names, and the user's code."""

import hashlib
import inspect
import re
import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError

from rlhf.errors import UserError
from rlhf.recipe.overrides import dotted, plain, set_key
from rlhf.recipe.paths import adapter_base, is_template_source, rewards_and_judge
from rlhf.recipe.schema import LanguageRecipe, Recipe
from rlhf.recipe.stored import HOW_TO_RUN, differences, with_added_keys
from rlhf.runs.disk import digest
from rlhf.runs.fingerprint import FILE, Fingerprint, changed_names, fingerprint, short_hash, with_variables
from rlhf.user_code import blamed_on, definition_of, import_named, split_reference

Identity = dict[str, Any]

BLOCKS, BLOCK_SIZE = 1024, 4096
_BESIDE_WEIGHTS = "a model's tokenizer, template or base"
_REWARD = r"(rewards\.\d+|evaluation\.judge)"
_STAGE = r"(stages\.[\w-]+\.)?"
_CODE_KEY = re.compile(rf"{_STAGE}({_REWARD}\.function|algorithm\.(advantage|objective)\.use|env)")
_ARGUMENT_KEY = re.compile(rf"{_STAGE}{_REWARD}\.(args|columns)\..+")
_FAILURE_KEY = re.compile(
    rf"{_STAGE}({_REWARD}\.(timeout|on_error|max_dropped)|chat\.max_refused|data\.strict)"
)
_JUDGE_CONNECTION_KEY = re.compile(
    rf"({_STAGE}{_REWARD})\.args\.(request_timeout|retries|concurrency|key_variable)"
)
# Format 1 knew one of our functions, if it was given as an object, by the SHA-256 of its file.
_OUR_FILES_IN_FORMAT_1 = (
    "sha256:70b6a6934dbb4e1da1a0862ab33a7ac59c4e56f673251c89e3737628244fc748",
    "sha256:19d0989332d3afa3c417d8dd3af760e5710591f19c2de7004e63862dac8acf95",
)
_FORMAT_1 = "format 1 "


def run_identity(recipe: Recipe) -> Identity:
    """The keys that decide the result. Files count by contents, so a moved project's runs stay the same.

    `code` has a fingerprint for each key that names the user's code.
    """
    code = {key: _fingerprint(key, given) for key, given in _named_code(recipe).items()}
    return _keys(recipe) | {"code": code}


def user_callables(recipe: Recipe) -> dict[str, Callable[..., Any]]:
    """The reward functions, estimators and objectives, by their dotted keys."""
    return {key: _imported(given) for key, given in _named_code(recipe).items() if key != "env"}


def without_volatile_values(identity: Identity, recipe: Recipe) -> Identity:
    """Runs the user's files once more, to leave out what differs every time, such as a start time."""
    code = dict(identity["code"])
    for key, given in _named_code(recipe).items():
        home, name, _ = split_reference(given) if isinstance(given, str) else ("", "", "")
        if key != "env" and home.endswith(".py") and _imported(given).__module__ != "__main__":
            with blamed_on(f"Importing {home}"):
                again = fingerprint(runpy.run_path(home)[name])
            code[key] = with_variables(code[key], changed_names(code[key], again))
    return identity | {"code": code}


def all_changes(stored: Identity, given: Identity) -> list[str]:
    """The dotted keys at which a new identity differs from a stored one."""
    old, new = (_blank_code(keys) for keys in (_in_todays_keys(stored), given))
    changed = differences(old, new)
    if "code" not in stored:  # Format 1 read no column that can now be turned off.
        turned_off = {key for key, value in dotted(new).items() if value is None and ".columns." in key}
        changed = [key for key in changed if key not in turned_off - dotted(old).keys()]
    return changed + [key for key in given["code"] if changes_in_code(stored, given, key)]


def changes_in_code(stored: Identity, given: Identity, key: str) -> list[str]:
    """The names in the fingerprint at `key` that differ."""
    if "code" in stored:
        return changed_names(stored["code"].get(key, {}), given["code"].get(key, {}))
    reference = dotted(stored).get(key)
    return changed_names(_format_1_entries(reference), given["code"].get(key, {})) if reference else []


def handles_failures(key: str, identity: Identity) -> bool:
    """Whether the key only says what happens when something fails, so that it may change on a resume."""
    if found := _JUDGE_CONNECTION_KEY.fullmatch(key):
        return dotted(identity).get(f"{found[1]}.function") == "rlhf.rewards:judge"
    return bool(_FAILURE_KEY.fullmatch(key))


def is_code(key: str) -> bool:
    """Whether it names the user's code, or what a reward function is given."""
    return bool(_CODE_KEY.fullmatch(key) or _ARGUMENT_KEY.fullmatch(key))


def to_store(identity: Identity, before: Identity) -> Identity:
    """A variable of unchanged code, which the run has found `before`, stays one."""
    code = {}
    for key, entries in identity["code"].items():
        old = before.get("code", {}).get(key, {})
        variables = [] if changed_names(old, entries) else [name for name in old if old[name] is None]
        kept = {name: value for name, value in entries.items() if not name.startswith(_FORMAT_1)}
        code[key] = with_variables(kept, variables)
    return identity | {"code": code}


def with_changed_variables(identity: Identity, callables: dict[str, Callable[..., Any]]) -> Identity:
    """What has changed since `identity` was taken, the callables have changed, unless it is a file."""
    code = dict(identity["code"])
    for key, function in callables.items():
        changed = changed_names(code[key], fingerprint(function))
        code[key] = with_variables(code[key], [name for name in changed if not name.endswith(FILE)])
    return identity | {"code": code}


def stored_keys(identity: Identity) -> dict[str, Any]:
    """The recipe's keys in a stored identity."""
    return {key: value for key, value in identity.items() if key not in (_BESIDE_WEIGHTS, "stages", "code")}


def upgraded(identity: Identity) -> dict[str, Any]:
    """A stored identity of any release, for reports: in today's keys, and with a hash for Python objects."""
    keys = _in_todays_keys(identity)
    keys.get("chat", {}).pop("max_refused", None)
    keys.get("data", {}).pop("strict", None)
    for key, reference in dotted(keys).items():
        if reference and _CODE_KEY.fullmatch(key) and key != "env":
            home, name, bound = split_reference(reference)
            if bound or not home:
                keys = set_key(keys, key, f"{short_hash(identity.get('code', {}).get(key, bound))}:{name}")
    return keys


def file_identity(name: str | None) -> str | None:
    """The SHA-256 of a file or of a folder's files. Any other name stands for itself."""
    if name and Path(name).is_dir():
        files = sorted(path for path in Path(name).rglob("*") if path.is_file() and "cache-" not in path.name)
        digests = [file_identity(str(path)) for path in files]
        return f"sha256:{hashlib.sha256(str(digests).encode()).hexdigest()}"
    if name is None or not Path(name).is_file():
        return name
    return f"sha256:{digest(Path(name))}"


def _keys(recipe: Recipe) -> Identity:
    try:
        identity = recipe.model_dump(mode="json", exclude=HOW_TO_RUN)
    except PydanticSerializationError as error:
        raise UserError(f"A run records its recipe, so arguments must be plain data. {error}") from None
    identity["stages"] = {name: _keys(stage) for name, stage in recipe.stages.items()}
    identity["start_from"] = recipe.start_from and Path(recipe.start_from).name
    if isinstance(recipe, LanguageRecipe):
        identity["model"] = _model(recipe.model)
        models = [recipe.model, *getattr(recipe, "scorer_models", [])]
        identity[_BESIDE_WEIGHTS] = " ".join(sorted(set().union(*map(_beside_weights, models))))
        for key in identity["data"].keys() & {"train", "eval", "validation"}:
            identity["data"][key] = file_identity(identity["data"][key])
        if recipe.chat.template and not is_template_source(recipe.chat.template):
            identity["chat"]["template"] = file_identity(recipe.chat.template)
    for reward in rewards_and_judge(identity):
        reward["model"] = reward["model"] and _model(reward["model"])
        reward["ensemble"] = reward["ensemble"] and list(map(_model, reward["ensemble"]))
    references = dotted(identity)
    for key, given in _named_code(recipe).items():
        is_named = isinstance(given, str) or re.fullmatch(r"rlhf\.rewards:\w+", references[key])
        identity = set_key(
            identity, key, _by_contents(references[key]) if is_named else definition_of(given).__name__
        )
    return identity


def _in_todays_keys(stored: Identity) -> dict[str, Any]:
    keys = {
        key: value for key, value in with_added_keys(stored_keys(stored)).items() if key not in HOW_TO_RUN
    }
    beside = {key: stored[key] for key in stored.keys() & {_BESIDE_WEIGHTS}}
    return (
        keys | beside | {"stages": {name: _in_todays_keys(stage) for name, stage in stored["stages"].items()}}
    )


def _blank_code(identity: Identity) -> dict[str, Any]:
    """Code is compared by its fingerprint, and a stage's by that stage's run."""
    keys = {key: value for key, value in identity.items() if key != "code"}
    for key, value in dotted(keys).items():
        if value and _CODE_KEY.fullmatch(key) and (":" in value or not key.endswith("env")):
            keys = set_key(keys, key, "code")
    return keys


def _named_code(recipe: Recipe) -> dict[str, Any]:
    given = {key: value for key, value in dotted(plain(recipe)).items() if not key.startswith("stages.")}
    found = {key: value for key, value in given.items() if value is not None and _CODE_KEY.fullmatch(key)}
    return {key: value for key, value in found.items() if key != "env" or ":" in value}


def _imported(given: str | Callable[..., Any]) -> Callable[..., Any]:
    return import_named(given, "function") if isinstance(given, str) else given


def _fingerprint(key: str, given: str | Callable[..., Any]) -> Fingerprint:
    """A file that the recipe names counts whole. A script does not, since it holds the keys too."""
    entries = {} if key == "env" else fingerprint(_imported(given))
    if not isinstance(given, str):
        return entries | _format_1_entries(_format_1_reference(given))
    return entries | {FILE: short_hash(_by_contents(given))} | _format_1_entries(_by_contents(given))


def _by_contents(reference: str) -> str:
    home, name, bound = split_reference(reference)
    if home.startswith("rlhf.rewards"):  # An upgrade does not make a finished run another run.
        return reference
    source = getattr(sys.modules.get(home), "__file__", home)  # A module counts once it is imported.
    return f"{file_identity(source)}:{name}{bound}"


def _format_1_reference(code: Callable[..., Any]) -> str:
    """What that format stored for an object."""
    if isinstance(code, partial):
        return f"{_format_1_reference(code.func)}{code.args, code.keywords}"
    named = code if inspect.isroutine(code) or inspect.isclass(code) else type(code)
    if str(named.__module__).startswith("rlhf.rewards"):
        return f"rlhf.rewards:{named.__name__}"
    home = named.__code__.co_filename if inspect.isfunction(named) else named.__module__
    return _by_contents(f"{home}:{named.__name__}")


def _format_1_entries(reference: str) -> Fingerprint:
    """As much of a fingerprint as a reference of that format gives. A notebook's cell has no file."""
    home, name, bound = split_reference(reference)
    entries = {"name": name, "bound values": re.sub(" at 0x[0-9a-fA-F]+", "", bound)}
    if home in _OUR_FILES_IN_FORMAT_1 or home.startswith("rlhf.rewards"):
        entries["file"] = "rlhf"
    elif home.startswith("sha256:"):
        entries["file"] = home
    return {_FORMAT_1 + key: short_hash(value) for key, value in entries.items()}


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
