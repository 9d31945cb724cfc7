"""LoRA, through peft. The adapters go into the model in place, so every path runs them."""

import copy
import json
import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlhf.errors import UserError
from rlhf.lm.loading import load_model, load_tokenizer, quiet_transformers
from rlhf.recipe.schema import LoraSettings

# Beside our adapters, the config of the whole model. As config.json, it would pass for a model's folder.
MODEL_CONFIG = "model_config.json"
_HEAD_WEIGHT = re.compile(r"\.(score|classifier|classifier\.out_proj)\.weight$")


class Adapter:
    def __init__(self, model: PreTrainedModel, settings: LoraSettings) -> None:
        """For a sequence classifier, whose head is trained whole. Frozen layers get no adapter."""
        from peft import LoraConfig, get_peft_model

        base = model.base_model
        heads = [name for name, module in model.named_children() if module is not base and _learns(module)]
        heads += ["pooler"] if getattr(base, "pooler", None) else []
        layers = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D) and _learns(module)
            if set(name.split(".")).isdisjoint(heads)
            if settings.modules is None or name.rpartition(".")[2] in settings.modules
        }
        if absent := set(settings.modules or []) - {name.rpartition(".")[2] for name in layers}:
            raise UserError(f"lora.modules: {type(model).__name__} has no linear layer called {min(absent)}.")
        config = LoraConfig(
            task_type="SEQ_CLS",
            r=settings.rank,
            lora_alpha=settings.alpha or 2 * settings.rank,
            target_modules=list(layers),
            modules_to_save=heads,
            fan_in_fan_out=all(isinstance(module, Conv1D) for module in layers.values()),
        )
        self._wrapped = get_peft_model(model, config).eval()

    def merged(self) -> PreTrainedModel:
        """A copy, since merging and unmerging in place would let the weights drift."""
        return copy.deepcopy(self._wrapped).merge_and_unload()

    def save(self, folder: Path, with_embeddings: bool) -> None:
        self._wrapped.save_pretrained(str(folder), save_embedding_layers=with_embeddings)
        self._wrapped.config.to_json_file(folder / MODEL_CONFIG)
        (folder / "README.md").unlink(missing_ok=True)  # peft's card is an empty form.


def is_adapter_folder(name: str) -> bool:
    return Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists()


def load_merged_classifier(folder: str, device: torch.device) -> PreTrainedModel:
    """The adapter's base model, with the adapter merged in."""
    from peft import PeftConfig, PeftModel

    try:
        saved = load_file(Path(folder, "adapter_model.safetensors"))
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot load the adapter {folder!r}: {error}") from None
    heads = [cells for key, cells in saved.items() if _HEAD_WEIGHT.search(key)]
    if not heads:
        raise UserError(
            f"The adapter {folder!r} holds no score head. Train it with peft's task type SEQ_CLS."
        )
    base = str(PeftConfig.from_pretrained(folder).base_model_name_or_path)
    tokenizer, labels = load_tokenizer(folder), len(heads[0])
    model = load_model(AutoModelForSequenceClassification, base, device, new_head=True, num_labels=labels)
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    with quiet_transformers():
        if (tokens := len(tokenizer)) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(tokens, mean_resizing=False)
        if Path(folder, MODEL_CONFIG).exists():
            model.config.rlhf = json.loads(Path(folder, MODEL_CONFIG).read_bytes())["rlhf"]
        return PeftModel.from_pretrained(model, folder).merge_and_unload().eval()


def _learns(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
