"""Saving a model for plain `transformers`. Its layers are fetched, merged and written a few at a time."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from rlhf.core.optimizer import Optimizer
from rlhf.errors import UserError
from rlhf.models.backbone import layers_of
from rlhf.models.hardware import release_freed_memory
from rlhf.models.lora import Adapted, merge, save_adapter
from rlhf.models.multimodal import text_backbone
from rlhf.models.placement import Skeleton
from rlhf.models.quantization import MERGED_FROM_4BIT, Linear4bit, dequantize

SHARD_BYTES = 2**30
Weights = dict[str, Tensor]


class ModelWriter:
    """Saves a model in fp32: trainable weights from their masters, and frozen ones as they came.

    One in 4 bits is dequantized, merged with its adapter, and saved in bf16.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        adapted: Adapted | None,
        stored: Mapping[Tensor, Tensor],
        with_embeddings: bool,
    ) -> None:
        """It is made before sharding. `stored` has the exact value of each frozen weight that was rounded."""
        self._skeleton, self._stored = Skeleton(adapted or model), stored
        self._has_adapter, self._with_embeddings = adapted is not None, with_embeddings
        self._is_quantized = any(isinstance(module, Linear4bit) for module in model.modules())
        self._dtype = torch.bfloat16 if self._is_quantized else torch.float32
        stack = _separable_layers(model)
        self._stack_name = next(
            (name for name, own in (adapted or model).named_modules() if own is stack), None
        )

    def save(
        self,
        optimizer: Optimizer,
        folder: Path,
        set_config: Callable[[PreTrainedModel], None],
        wrap: Callable[[PreTrainedModel], PreTrainedModel],
    ) -> None:
        """An adapter goes to `adapter/`. `wrap` may add to the merged model."""
        whole, originals, stack, groups = self._empty_copy()
        model = (whole.get_base_model() if self._has_adapter else whole).cpu()

        def fill(parameters: list[nn.Parameter]) -> None:
            for parameter in parameters:
                original = originals[parameter]
                dtype = torch.float32 if original.requires_grad else self._dtype
                parameter.data = optimizer.in_full_precision(self._stored.get(original, original), dtype)

        fill(groups[0])
        set_config(model)
        if self._has_adapter:
            save_adapter(whole, folder / "adapter", self._with_embeddings)
        # peft merges all that it finds, so a layer is in the model only while it has its weights.
        layers = list(stack)
        for index in range(len(stack)):
            stack[index] = nn.Identity()
        model = wrap(merge(whole) if self._has_adapter else model)
        vars(model.config).pop(MERGED_FROM_4BIT, None)
        if self._is_quantized:
            setattr(model.config, MERGED_FROM_4BIT, True)
        for config in filter(None, [getattr(model.config, key) for key in model.config.sub_configs]):
            config.dtype = self._dtype

        def parts() -> Iterator[Weights]:
            yield self._take(model, "")
            names = {module: name for name, module in model.named_modules()}
            for index, layer in enumerate(layers):
                fill(groups[index + 1])
                stack[index] = layer
                if self._has_adapter:
                    dequantize(layer)
                    whole.merge_and_unload()
                yield self._take(layer, f"{names[stack]}.{index}.")
                stack[index] = nn.Identity()

        _write_shards(model, parts(), folder)

    def send_shards(self, optimizer: Optimizer) -> None:
        """What each other process does while the first saves a sharded model."""
        _, originals, _, groups = self._empty_copy()
        for group in groups:
            for parameter in group:
                optimizer.in_full_precision(originals[parameter])

    def _empty_copy(
        self,
    ) -> tuple[Adapted, dict[nn.Parameter, nn.Parameter], nn.ModuleList, list[list[nn.Parameter]]]:
        """The copy, its parameters' originals, its layers, and what to fetch first and for each layer."""
        whole, originals = self._skeleton.empty_copy()
        stack = whole.get_submodule(self._stack_name) if self._stack_name else nn.ModuleList()
        # An adapter is written first, and whole.
        by_layer = [
            [own for own in layer.parameters() if not (self._has_adapter and originals[own].requires_grad)]
            for layer in stack
        ]
        later = {own for group in by_layer for own in group}
        return whole, originals, stack, [[own for own in originals if own not in later], *by_layer]

    def _take(self, module: nn.Module, prefix: str) -> Weights:
        """The module's state, which it then no longer holds."""
        for parameter in module.parameters():
            parameter.data = parameter.data.to(self._dtype)
        weights = module.state_dict(prefix=prefix)
        for parameter in module.parameters():
            parameter.data = parameter.new_empty(0)
        return weights


def _separable_layers(model: PreTrainedModel) -> nn.Module | None:
    """The list of layers, unless they share weights, which `transformers` must then see together."""
    with suppress(UserError):
        layers = layers_of(text_backbone(model))
        stack = next(own for own in model.modules() if isinstance(own, nn.ModuleList) and list(own) == layers)
        if len(list(stack.named_parameters(remove_duplicate=False))) == len(list(stack.parameters())):
            return stack
    return None


def _write_shards(model: PreTrainedModel, parts: Iterable[Weights], folder: Path) -> None:
    """`save_pretrained` writes each shard, since it knows the names that each weight has on disk."""
    files: list[Path] = []
    waiting: Weights = {}

    def write() -> None:
        model.save_pretrained(folder, state_dict=waiting, max_shard_size=2**62)
        files.append((folder / SAFE_WEIGHTS_NAME).rename(folder / f"shard-{len(files)}"))
        waiting.clear()
        release_freed_memory()

    for part in parts:
        if waiting and sum(tensor.nbytes for tensor in (waiting | part).values()) > SHARD_BYTES:
            write()
        waiting |= part
        part.clear()
    write()
    if len(files) == 1:
        files[0].rename(folder / SAFE_WEIGHTS_NAME)
        return
    weight_map: dict[str, str] = {}
    size = sum(file.stat().st_size for file in files)
    for number, file in enumerate(files, start=1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        with safe_open(file.rename(folder / name), "pt") as shard:
            weight_map |= dict.fromkeys(shard.keys(), name)
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n", "utf-8")
