"""LoRA, through peft. The adapters go into the model in place, so every path runs them."""

import copy
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlhf.errors import UserError
from rlhf.recipe.schema import LoraSettings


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
        if not layers:
            raise UserError(
                f"lora.modules: {type(model).__name__} has no linear layer called {settings.modules}."
            )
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
        (folder / "README.md").unlink(missing_ok=True)  # peft's card is an empty form.


def _learns(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
