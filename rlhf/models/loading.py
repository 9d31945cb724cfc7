"""Models and tokenizers from a folder or the Hub. No remote code runs, and no pickle can run any."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from weakref import WeakValueDictionary

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from rlhf.errors import UserError
from rlhf.hub import model_revision
from rlhf.models.quantization import adopt_4bit_layers, is_stored_in_4bit, require_bitsandbytes
from rlhf.recipe.paths import adapter_base, check_model_exists

# Beside our adapters, the config of the whole model. As config.json, it would pass for a model's folder.
MODEL_CONFIG = "model_config.json"
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_shared_tokenizers: WeakValueDictionary[object, PreTrainedTokenizerBase] = WeakValueDictionary()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without load reports and progress bars: what matters in them is checked here."""
    log = transformers.utils.logging
    verbosity, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if had_bars:
            log.enable_progress_bar()


@contextmanager
def _reading(name: str) -> Iterator[None]:
    check_model_exists(name)
    try:
        with quiet_transformers():
            yield
    except (OSError, ValueError, ImportError, SafetensorError, UnpicklingError) as error:
        raise _cannot_load(name, error) from error


def _load(auto_class: Any, name: str, **options: Any) -> Any:
    with _reading(name):
        return auto_class.from_pretrained(
            name, revision=model_revision(name), trust_remote_code=False, **options
        )


def load_config(name: str) -> Any:
    """For an adapter, its base's, with what this package saved beside the adapter."""
    config = _load(AutoConfig, adapter_base(name) or name)
    if (saved := Path(name, MODEL_CONFIG)).exists():
        config.rlhf = json.loads(saved.read_bytes()).get("rlhf", {})
    return config


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """A new one, which the caller may change."""
    tokenizer = _load(AutoTokenizer, name := _tokenizer_source(name))
    # Given only a config, transformers builds a tokenizer with no vocabulary and does not complain.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"The model {name!r} has no tokenizer. Save its tokenizer in the same folder.")
    return tokenizer


def shared_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """For callers that never change it: all get the same one, for as long as any holds it."""
    name = _tokenizer_source(name)
    files = frozenset(
        (path.resolve(), path.stat().st_ctime_ns) for path in Path(name).glob("*") if path.exists()
    )
    key = name, model_revision(name), files
    if (tokenizer := _shared_tokenizers.get(key)) is None:
        tokenizer = _shared_tokenizers[key] = load_tokenizer(name)
    return tokenizer


def _tokenizer_source(name: str) -> str:
    return name if Path(name, "tokenizer_config.json").exists() else adapter_base(name) or name


def causal_lm_class(config: Any) -> Any:
    """The auto class that opens a language model. Most multimodal ones have no class for their text alone."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        return AutoModelForCausalLM
    return AutoModelForMultimodalLM if is_multimodal(config) else AutoModelForCausalLM


def is_multimodal(config: Any) -> bool:
    """Whether the model also has a vision or audio tower."""
    return bool(config.sub_configs.keys() & {"text_config", "vision_config", "audio_config"})


def load_model(auto_class: Any, name: str, in_fp32: bool = False, **options: Any) -> PreTrainedModel:
    """With dropout off. Unless `in_fp32`, its weights are as stored, and mapped from their files."""
    model, report = _load_weights(auto_class, name, in_fp32, **options)
    _check_loaded(name, model, report["missing_keys"])
    return model.eval()


def load_with_new_head(name: str, in_fp32: bool = False, **options: Any) -> tuple[PreTrainedModel, set[str]]:
    """The same as a sequence classifier, with the names of the head's weights that start at random."""
    model, report = _load_weights(
        AutoModelForSequenceClassification, name, in_fp32, ignore_mismatched_sizes=True, **options
    )
    new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    _check_loaded(
        name, model, {key for key in new if key.startswith(model.base_model_prefix) and "pooler" not in key}
    )
    widen(parameter for key, parameter in model.named_parameters() if key in new)
    return model.eval(), new


def widen(tensors: Iterable[torch.Tensor]) -> None:
    """To fp32, in place."""
    for tensor in tensors:
        if tensor.is_floating_point():
            tensor.data = tensor.data.float()


def _load_weights(auto_class: Any, name: str, in_fp32: bool, **options: Any) -> tuple[PreTrainedModel, Any]:
    """With transformers' report. No value is rounded, whatever type the config names."""
    with _reading(name):
        stored = {} if in_fp32 else _stored_floats(name)
    sizes: Counter[torch.dtype] = Counter()
    for part in stored.values():
        sizes[_FLOATS[part.get_dtype()]] += math.prod(part.get_shape())
    dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)
    if in_4bit := is_stored_in_4bit(load_config(name)):
        require_bitsandbytes()
        options["device_map"] = {"": "cpu"}
    model, report = _load(auto_class, name, dtype=dtype, output_loading_info=True, **options)
    if in_4bit:
        adopt_4bit_layers(model)
    if dtype != torch.float32:
        others = {key: part[...] for key, part in stored.items() if _FLOATS[part.get_dtype()] != dtype}
        _undo_rounding(model, others)
        widen(model.buffers())
    return model, report


def _stored_floats(name: str) -> dict[str, Any]:
    """Each tensor's slice, which has read no value yet. There are none for a model in another format."""
    revision = model_revision(name)
    find = partial(cached_file, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    files = []
    if single := find(SAFE_WEIGHTS_NAME):
        files = [single]
    elif index := find(SAFE_WEIGHTS_INDEX_NAME):
        files, _ = get_checkpoint_shard_files(name, index, revision=revision)
    opened = [safe_open(file, "pt") for file in files]
    parts = {key: file.get_slice(key) for file in opened for key in file.keys()}  # noqa: SIM118
    # What follows `weight.` in a key is the state of its quantization.
    return {key: part for key, part in parts.items() if part.get_dtype() in _FLOATS and ".weight." not in key}


def _undo_rounding(model: PreTrainedModel, stored: dict[str, torch.Tensor]) -> None:
    """transformers loads in one type, and some checkpoints keep a few weights in another."""
    state = model.state_dict(keep_vars=True)
    for key, exact in stored.items():
        # It may have renamed the start of the key.
        alike = [name for name in state if state[name].shape == exact.shape]
        name = max(alike, key=partial(_common_end, key), default=None)
        if name and torch.equal(state[name], exact.to(state[name].dtype)):
            state[name].data = exact


def _common_end(key: str, name: str) -> int:
    pairs = zip(reversed(key.split(".")), reversed(name.split(".")), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _check_loaded(name: str, model: PreTrainedModel, missing: Collection[str]) -> None:
    # transformers adds an adapter that it finds, unchecked, and leaves every weight frozen.
    if hasattr(model, "peft_config"):
        raise UserError(
            f"{name!r} holds both a whole model and an adapter, which may already be merged into it. "
            "Move adapter_config.json and the adapter's weights to another folder, and name one of the two."
        )
    if missing:
        raise UserError(
            f"The model {name!r} is not a trained {type(model).__name__}: it has no {min(missing)}. "
            "A policy must be a causal language model, and a reward a trained sequence classifier."
        )


def load_shapes(name: str, with_lm_head: bool) -> PreTrainedModel:
    """The model with weights that take no memory."""
    config = load_config(name)
    auto_class = causal_lm_class(config) if with_lm_head else AutoModel
    try:
        with torch.device("meta"), quiet_transformers():
            return auto_class.from_config(config, trust_remote_code=False)
    except ValueError as error:
        raise _cannot_load(name, error) from error


def _cannot_load(name: str, error: Exception) -> UserError:
    return UserError(f"Cannot load the model {name!r}: {str(error).strip().splitlines()[0]}")


def context_length(config: Any, tokenizer: PreTrainedTokenizerBase) -> int:
    """The most tokens that the model takes."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if positions is None:
        return min(tokenizer.model_max_length, 2**20)
    # RoBERTa and its kin spend two positions on padding.
    spends_two = "roberta" in config.model_type or tokenizer.model_max_length == positions - 2
    return positions - 2 if spends_two else positions
