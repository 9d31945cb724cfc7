"""Frozen linear layers in 4 bits, through bitsandbytes, as in QLoRA (Dettmers et al. 2023).

The layer is ours and the kernels are theirs. In `eval` mode their layer repacks its weights on some CPUs, and
then cannot train. peft would also merge an adapter into it by quantizing again, which rounds it away.
"""

import copy
import logging
import sys
from collections.abc import Container
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlhf.errors import UserError

BLOCK_SIZE = 64
# Four bits, and a share of its block's fp32 scale.
BYTES_PER_WEIGHT = 0.5 + 4 / BLOCK_SIZE
# In the config of a saved model whose weights are 4-bit ones plus an adapter.
MERGED_FROM_4BIT = "merged_from_4bit"


@cache
def import_bitsandbytes() -> Any:
    """None if it is not installed. Call this before anything else imports it, as peft does."""
    # On some CPUs it would fetch a kernel from the Hub through `kernels`, and warn if it could not.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    try:
        import bitsandbytes
    except ImportError:
        return None
    finally:
        del modules["kernels"]
        if kernels is not None:
            modules["kernels"] = kernels
    return bitsandbytes


def require_bitsandbytes() -> Any:
    if (library := import_bitsandbytes()) is None:
        raise UserError("Weights in 4 bits need bitsandbytes: pip install 'bitsandbytes>=0.50'")
    return library


def is_stored_in_4bit(config: Any) -> bool:
    return bool(dict(getattr(config, "quantization_config", None) or {}).get("load_in_4bit"))


@dataclass(eq=False)
class Packed:
    """A matrix [out, in] in 4 bits. All copies of a model share it."""

    codes: Tensor
    state: Any
    """bitsandbytes' `QuantState`, with the scales."""
    was_conv1d: bool

    def __deepcopy__(self, _: Any) -> "Packed":
        return self

    def unpacked(self) -> Tensor:
        """[out, in] in fp32."""
        state = copy.copy(self.state)
        state.dtype = torch.float32
        return require_bitsandbytes().functional.dequantize_4bit(self.codes, state)


class Linear4bit(nn.Linear):
    """It computes in its input's precision. `weight` is empty, and only says whether it is frozen."""

    def __init__(self, packed: Packed, bias: nn.Parameter | None) -> None:
        super().__init__(packed.state.shape[1], packed.state.shape[0], bias=False, device="meta")
        self.packed, self.weight = packed, nn.Parameter(torch.empty(0))
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        """[..., in] → [..., out]"""
        packed, bias = self.packed, None if self.bias is None else self.bias.to(input.dtype)
        if input.dtype == torch.float32 and not torch.is_grad_enabled():
            # The start-up check needs the same arithmetic for any number of rows.
            return F.linear(input, packed.unpacked(), bias)
        return require_bitsandbytes().matmul_4bit(input.contiguous(), packed.codes, packed.state, bias=bias)


def quantizable(layers: nn.Module) -> dict[str, nn.Module]:
    """The linear layers by name, without those of adapters."""
    return {
        name: module
        for name, module in layers.named_modules()
        if type(module) in (nn.Linear, Conv1D, Linear4bit)
        if not any(part.startswith("lora_") or part == "modules_to_save" for part in name.split("."))
    }


@torch.no_grad()
def quantize(layers: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Moves each frozen linear layer to `device` in NF4, to compute in `dtype`. One in 4 bits only moves."""
    if any(getattr(module, "lora_variant", None) for module in layers.modules()):
        raise UserError("An adapter such as DoRA reads its base's weights, so they cannot be in 4 bits.")
    library = require_bitsandbytes()
    for name in list(quantizable(layers)):
        layer: Any = layers.get_submodule(name)
        if not isinstance(layer, Linear4bit):
            if layer.weight.requires_grad:
                continue
            is_conv1d, weight = isinstance(layer, Conv1D), layer.weight.to(device).float()
            codes, state = library.functional.quantize_4bit(
                (weight.T if is_conv1d else weight).contiguous(), blocksize=BLOCK_SIZE, quant_type="nf4"
            )
            layers.set_submodule(name, layer := Linear4bit(Packed(codes, state, is_conv1d), layer.bias))
        layer.weight.requires_grad = False
        layer.packed.codes, layer.packed.state.dtype = layer.packed.codes.to(device), dtype
        layer.packed.state.to(device)


def dequantize(model: nn.Module, but: Container[nn.Module] = ()) -> None:
    """Each 4-bit layer becomes the plain one that it was, in fp32 and in main memory."""
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if not isinstance(layer, Linear4bit) or layer in but:
                continue
            weight, is_conv1d = layer.packed.unpacked().cpu(), layer.packed.was_conv1d
            with torch.device("meta"):
                plain = Conv1D(*weight.shape) if is_conv1d else nn.Linear(weight.shape[1], len(weight))
            plain.weight = nn.Parameter(
                weight.T.contiguous() if is_conv1d else weight, layer.weight.requires_grad
            )
            plain.register_parameter("bias", layer.bias)
            parent.register_module(name, plain)
            if hasattr(parent, "fan_in_fan_out"):  # An adapter, which must know how to merge.
                vars(parent)["fan_in_fan_out"] = is_conv1d


def adopt_4bit_layers(model: PreTrainedModel) -> None:
    """For a model that transformers has loaded in 4 bits. Other libraries then take it for a plain one."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, require_bitsandbytes().nn.Linear4bit):
            codes = layer.weight.data.view(torch.uint8).view(-1, 1)
            packed = Packed(codes, layer.weight.quant_state, layer.source_cls is Conv1D)
            model.set_submodule(name, Linear4bit(packed, layer.bias))
    for key in ("hf_quantizer", "is_quantized", "is_loaded_in_4bit", "quantization_method"):
        vars(model).pop(key, None)
    vars(model.config).pop("quantization_config", None)
    model._weight_conversions = None  # They would name the weights as 4-bit ones when it is saved.
    model.requires_grad_(True)
