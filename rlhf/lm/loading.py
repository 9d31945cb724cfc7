"""Models and tokenizers from a folder or the Hub. No remote code runs, and no pickle can run any."""

from collections.abc import Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rlhf.errors import UserError
from rlhf.recipe.paths import check_model_exists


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


def _load(auto_class: Any, name: str, **options: Any) -> Any:
    check_model_exists(name)
    try:
        with quiet_transformers():
            return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError, SafetensorError, UnpicklingError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"Cannot load the model {name!r}: {cause}") from error


def load_config(name: str) -> Any:
    return _load(AutoConfig, name)


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    tokenizer = _load(AutoTokenizer, name)
    # Given only a config, transformers builds a tokenizer with no vocabulary and does not complain.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"The model {name!r} has no tokenizer. Save its tokenizer in the same folder.")
    return tokenizer


def load_model(
    auto_class: Any, name: str, device: torch.device, new_head: bool = False, **options: Any
) -> PreTrainedModel:
    """In fp32, with dropout off. Missing weights are an error, unless they are a `new_head`."""
    options |= {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": new_head}
    model, report = _load(auto_class, name, **options)
    missing = sorted(report["missing_keys"])
    if new_head:
        missing = [key for key in missing if key.startswith(model.base_model_prefix) and "pooler" not in key]
    if missing:
        raise UserError(
            f"The model {name!r} is not a trained {type(model).__name__}: it has no {missing[0]}. "
            "A policy must be a causal language model, and a reward a trained sequence classifier."
        )
    return model.to(device).eval()


def freeze_lower_layers(model: PreTrainedModel, share: float) -> None:
    """Leave only the upper layers learning, and the head unless it is tied to the embeddings."""
    if share == 0:
        return
    base = model.base_model
    stacks = [module for module in base.modules() if isinstance(module, torch.nn.ModuleList)]
    if not stacks:
        raise UserError(f"freeze: found no list of layers in {type(model).__name__}. Set it to 0.")
    layers = max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters()))
    base.requires_grad_(False)
    layers[int(share * len(layers)) :].requires_grad_(True)
    if pooler := getattr(base, "pooler", None):  # BERT keeps the first half of its head here.
        pooler.requires_grad_(True)


def cast_parameters(module: torch.nn.Module, dtype: torch.dtype) -> None:
    """Unlike `module.to`, this leaves buffers alone: rotary frequencies must stay in fp32."""
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)


def context_length(config: Any, tokenizer: PreTrainedTokenizerBase) -> int:
    """The most tokens that the model takes."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if positions is None:
        return min(tokenizer.model_max_length, 2**20)
    # RoBERTa and its kin spend two positions on padding.
    spends_two = "roberta" in config.model_type or tokenizer.model_max_length == positions - 2
    return positions - 2 if spends_two else positions
