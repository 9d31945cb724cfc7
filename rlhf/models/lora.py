"""LoRA, through peft. The adapters are added to the model in place, so every path runs them.

peft is imported on first use, since that takes a second.
"""

import math
import re
import warnings
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import AutoModelForMultimodalLM, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlhf.errors import UserError
from rlhf.models.loading import (
    MODEL_CONFIG,
    causal_lm_class,
    is_multimodal,
    load_config,
    load_model,
    load_with_new_head,
    quiet_transformers,
    shared_tokenizer,
    widen,
)
from rlhf.models.quantization import MERGED_FROM_4BIT, dequantize, import_bitsandbytes
from rlhf.recipe.paths import adapter_base
from rlhf.recipe.schema import LoraSettings
from rlhf.terminal import note

Adapted = Any
"""peft's wrapper around a model, which saves and merges its adapters."""
Shapes = dict[str, list[int]]
# With save_embedding_layers, peft writes these once more, under names that it does not read.
_SECOND_COPY = re.compile(r"\.modules_to_save\.|\.token_adapter\.trainable_tokens_delta")
_HEAD_WEIGHT = re.compile(r"\.(score|classifier|classifier\.out_proj)\.weight$")


def add_adapters(model: PreTrainedModel, settings: LoraSettings, is_classifier: bool = False) -> Adapted:
    """Frozen layers get none. A classifier's head is trained whole, and a language model's is frozen."""
    import_bitsandbytes()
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


def save_adapter(adapted: Adapted, folder: Path, with_embeddings: bool) -> None:
    adapted.save_pretrained(str(folder), save_embedding_layers=with_embeddings)
    adapted.config.to_json_file(folder / MODEL_CONFIG)
    (folder / "README.md").unlink(missing_ok=True)  # peft's card is an empty form.


def merge(adapted: Adapted) -> PreTrainedModel:
    """The plain model that computes what `adapted` does."""
    from peft.tuners.lora import LoraLayer

    dequantize(model := adapted.get_base_model())
    if getattr(model.config, "tie_word_embeddings", False) and model.get_output_embeddings() is not None:
        # Merged into a tied weight, an adapter on the embeddings would change the head too, and the reverse.
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if isinstance(layer, LoraLayer):
                tied = layer.get_base_layer().weight
                layer.get_base_layer().weight = nn.Parameter(tied.detach().clone(), tied.requires_grad)
    model = adapted.merge_and_unload()
    if (head := model.get_output_embeddings()) and head.weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def before_merging(name: str) -> str:
    """What to quantize for `name`. A model that QLoRA made would round back to its base."""
    if adapter_base(name) or not getattr(load_config(name), MERGED_FROM_4BIT, False):
        return name
    for folder in [Path(name, "adapter"), *[Path(name).parent / "adapter"] * (Path(name).name == "model")]:
        if adapter_base(str(folder)):
            note(f"In 4 bits {name} would lose what it learned, so its adapter is put on its base.")
            return str(folder)
    note(f"{name} loses in 4 bits much of what QLoRA taught it. Name its adapter, if you have it.")
    return name


def holds_embeddings(folder: str) -> bool:
    """As an adapter does whose training added tokens."""
    return any("lora_" not in name for name in _stored_shapes(folder))


def load_adapted_language_model(folder: str, in_fp32: bool) -> Adapted:
    """The adapter's base model, with the adapter in it and trainable."""
    base, shapes = str(adapter_base(folder)), _stored_shapes(folder)
    config = load_config(base)
    # A multimodal model's layers have other names in the class for its text alone.
    is_whole = is_multimodal(config) and any(".language_model." in key for key in shapes)
    model = load_model(AutoModelForMultimodalLM if is_whole else causal_lm_class(config), base, in_fp32)
    return _load_adapter(model, folder, shapes, set())


def load_adapted_classifier(folder: str, in_fp32: bool) -> Adapted:
    """The adapter's base model, with the adapter and its head in it."""
    shapes = _stored_shapes(folder)
    heads = [shape for key, shape in shapes.items() if _HEAD_WEIGHT.search(key)]
    if not heads:
        raise UserError(
            f"The adapter {folder!r} holds no score head. Train it with peft's task type SEQ_CLS."
        )
    model, new_weights = load_with_new_head(str(adapter_base(folder)), in_fp32, num_labels=heads[0][0])
    model.config.get_text_config().pad_token_id = shared_tokenizer(folder).pad_token_id
    return _load_adapter(model, folder, shapes, new_weights)


@torch.no_grad()
def _load_adapter(model: PreTrainedModel, folder: str, shapes: Shapes, new_weights: set[str]) -> Adapted:
    """The whole adapter, or an error. It must supply `new_weights`, which the base's files do not hold."""
    import_bitsandbytes()
    from peft import PeftConfig, get_peft_model

    def refusal(cause: str) -> UserError:
        return UserError(f"The adapter {folder!r} does not fit its base {adapter_base(folder)!r}: {cause}")

    try:
        config = PeftConfig.from_pretrained(folder)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"Cannot read the adapter_config.json of {folder!r}: {error}") from None
    if (kind := getattr(config.peft_type, "value", None)) != "LORA":
        raise UserError(f"The adapter {folder!r} is of type {kind}, and only LoRA is supported.")
    config.inference_mode = False
    # What the adapter must supply starts as NaN, so that it shows if it is left out.
    for name in new_weights:
        model.get_parameter(name).fill_(math.nan)
    new_weights = new_weights | _resize_embeddings(model, folder, shapes)
    try:
        with warnings.catch_warnings(action="ignore"):  # peft only warns of what is refused below.
            adapted = get_peft_model(model, config)
            # Whole weights that the adapter holds must not be rounded to the base's type.
            held = {_short(key) for key in shapes}
            widen(own for name, own in model.named_parameters() if own.requires_grad or name in held)
            renamed = getattr(model, "_checkpoint_conversion_mapping", None)
            report = adapted.load_adapter(
                folder, "default", is_trainable=True, torch_device="cpu", key_mapping=renamed
            )
    except KeyError as error:
        raise refusal(f"it lacks {_short(error.args[0])}.") from error
    except (RuntimeError, ValueError) as error:
        lines = [line.strip() for line in str(error).splitlines()]
        raise refusal(_short(next((line for line in lines if "mismatch" in line), lines[0]))) from error
    if unexpected := [key for key in report.unexpected_keys if not _SECOND_COPY.search(key)]:
        raise refusal(f"the base has nothing for its {_short(min(unexpected))}.")
    if report.missing_keys:
        raise refusal(f"it lacks {_short(min(report.missing_keys))}.")
    for name in sorted(new_weights):
        if attrgetter(name)(model).isnan().any():
            raise refusal(
                f"neither holds all of {name}. Save the adapter with its head in modules_to_save and, "
                "if it adds tokens, with save_embedding_layers=True."
            )
    for parameter in model.parameters() if new_weights else ():
        parameter.nan_to_num_(0.0)  # In the originals that peft keeps beside the modules that it saves.
    return adapted.eval()


def _resize_embeddings(model: PreTrainedModel, folder: str, shapes: Shapes) -> set[str]:
    """To the vocabulary that the adapter was trained with. Returns the weights that got new rows, of NaN."""
    table, base = model.get_input_embeddings(), str(adapter_base(folder))
    layer = _name_in(model, table).rpartition(".")[2]
    stored = re.compile(rf"\.{layer}\.((base_layer|token_adapter|original_module)\.)*weight$")
    size = next((shape[0] for key, shape in shapes.items() if stored.search(key)), None)
    before = len(table.weight)
    has_tokenizer = Path(folder, "tokenizer_config.json").exists()
    if size is not None and size > before and not has_tokenizer and size > len(shared_tokenizer(base)):
        raise UserError(
            f"The adapter {folder!r} adds tokens to {base!r}. Save its tokenizer in the same folder."
        )
    tokens = len(shared_tokenizer(folder)) if has_tokenizer else 0
    # Some bases have a token past their own table, which no adapter is to blame for.
    if tokens > (size or before) and tokens > len(shared_tokenizer(base)):
        raise UserError(
            f"The adapter {folder!r} has a tokenizer of {tokens:,} tokens, and embeddings for "
            f"{size or before:,}. Save it with save_embedding_layers=True."
        )
    if size is None or size == before:
        return set()
    with quiet_transformers():
        model.resize_token_embeddings(size, mean_resizing=False)
    tables = list(filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]))
    for module in tables:
        module.weight[before:] = math.nan
    return {f"{_name_in(model, module)}.weight" for module in tables}


def _name_in(model: nn.Module, part: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def _short(text: str) -> str:
    """With keys as the base model names them."""
    return re.sub(r"base_model\.model\.|\.default\b", "", text)


def _stored_shapes(folder: str) -> Shapes:
    """From the file's header, with no weight read."""
    try:
        with safe_open(Path(folder, "adapter_model.safetensors"), "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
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
