"""LoRA, through peft. The adapters go into the model in place, so every path runs them.

peft is imported on first use, since that takes a second.
"""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlhf.errors import UserError
from rlhf.models.loading import MODEL_CONFIG, load_model, load_tokenizer, quiet_transformers
from rlhf.recipe.paths import adapter_base
from rlhf.recipe.schema import LoraSettings

Adapted = Any
"""peft's wrapper around a model, which saves and merges its adapters."""
_HEAD_WEIGHT = re.compile(r"\.(score|classifier|classifier\.out_proj)\.weight$")


def add_adapters(model: PreTrainedModel, settings: LoraSettings, is_classifier: bool = False) -> Adapted:
    """Frozen layers get none. A classifier's head is trained whole, and a language model's is frozen."""
    from peft import LoraConfig, get_peft_model

    layers = _adapted_layers(model, settings)
    config = LoraConfig(
        task_type="SEQ_CLS" if is_classifier else None if model is model.base_model else "CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=list(layers),
        modules_to_save=_heads(model) if is_classifier else None,
        fan_in_fan_out=all(isinstance(module, Conv1D) for module in layers.values()),
    )
    return get_peft_model(model, config).eval()


def adapter_size(model: PreTrainedModel, settings: LoraSettings) -> int:
    """The weights that `add_adapters` would add."""
    layers = _adapted_layers(model, settings).values()
    return settings.rank * sum(sum(layer.get_parameter("weight").shape) for layer in layers)


def switch_off_adapters(model: nn.Module) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer

    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            module.enable_adapters(False)


def save_adapter_and_merge(adapted: Adapted, folder: Path, with_embeddings: bool) -> PreTrainedModel:
    """For a copy of the model, since merging changes it."""
    adapted.save_pretrained(str(folder), save_embedding_layers=with_embeddings)
    adapted.config.to_json_file(folder / MODEL_CONFIG)
    (folder / "README.md").unlink(missing_ok=True)  # peft's card is an empty form.
    return adapted.merge_and_unload()


def holds_embeddings(folder: str) -> bool:
    """As an adapter does whose training added tokens."""
    return any("lora_" not in name for name in _read_adapter(folder))


def load_adapted_language_model(folder: str) -> Adapted:
    """The adapter's base model, with the adapter in it and trainable."""
    return _load_adapter(load_model(AutoModelForCausalLM, str(adapter_base(folder))), folder)


def load_merged_classifier(folder: str) -> PreTrainedModel:
    """The adapter's base model, with the adapter merged in."""
    heads = [cells for key, cells in _read_adapter(folder).items() if _HEAD_WEIGHT.search(key)]
    if not heads:
        raise UserError(
            f"The adapter {folder!r} holds no score head. Train it with peft's task type SEQ_CLS."
        )
    base, labels = str(adapter_base(folder)), len(heads[0])
    model = load_model(AutoModelForSequenceClassification, base, new_head=True, num_labels=labels)
    model.config.get_text_config().pad_token_id = load_tokenizer(folder).pad_token_id
    return _load_adapter(model, folder).merge_and_unload().eval()


def _load_adapter(model: PreTrainedModel, folder: str) -> Adapted:
    from peft import PeftConfig, PeftModel

    _read_adapter(folder)
    if (kind := PeftConfig.from_pretrained(folder).peft_type) != "LORA":
        raise UserError(f"The adapter {folder!r} is of type {kind.value}, and only LoRA is supported.")
    with quiet_transformers():
        if (tokens := len(load_tokenizer(folder))) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(tokens, mean_resizing=False)
        return PeftModel.from_pretrained(model, folder, is_trainable=True, torch_device="cpu").eval()


def _read_adapter(folder: str) -> dict[str, torch.Tensor]:
    try:
        return load_file(Path(folder, "adapter_model.safetensors"))
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot load the adapter {folder!r}: {error}") from None


def _adapted_layers(model: PreTrainedModel, settings: LoraSettings) -> dict[str, nn.Module]:
    heads = _heads(model)
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and _is_trainable(module)
        if set(name.split(".")).isdisjoint(heads)
        if settings.modules is None or name.rpartition(".")[2] in settings.modules
    }
    if absent := set(settings.modules or []) - {name.rpartition(".")[2] for name in layers}:
        raise UserError(f"lora.modules: {type(model).__name__} has no linear layer called {min(absent)}.")
    return layers


def _heads(model: PreTrainedModel) -> list[str]:
    base = model.base_model
    beside = [
        name
        for name, module in model.named_children()
        if base not in (module, model) and _is_trainable(module)
    ]
    return beside + (["pooler"] if getattr(base, "pooler", None) else [])


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
