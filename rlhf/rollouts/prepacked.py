"""Weights laid out for oneDNN, which makes a CPU's few-row matrix products much faster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.models.fused_layers import is_plain_lora


def _can_prepack(weight: Tensor) -> bool:
    if not weight.is_cpu or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def prepacked_linear(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    """x → x·weightᵀ + bias for about `rows` rows, at the present weights, without gradients."""
    if not _can_prepack(weight):
        return lambda states: F.linear(states, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda states: linear(states, packed, bias, "none", [], "")


@contextmanager
def prepacked_layers(module: nn.Module, rows: int) -> Iterator[None]:
    """Within this block, the linear layers of `module` use prepacked copies of their weights."""
    layers = [layer for layer in module.modules() if type(layer) in (nn.Linear, Conv1D)]
    adapted = [layer for layer in module.modules() if is_plain_lora(layer)]
    try:
        for layer in layers:
            weight, bias = layer.get_parameter("weight"), layer._parameters["bias"]
            vars(layer)["forward"] = prepacked_linear(
                weight.T if type(layer) is Conv1D else weight, bias, rows
            )
        for layer in adapted:
            vars(layer)["forward"] = _lean_lora(layer)
        yield
    finally:
        for layer in layers + adapted:
            vars(layer).pop("forward", None)


def _lean_lora(layer: Any) -> Callable[[Tensor], Tensor]:
    """peft's sum. With few rows, its bookkeeping would take longer than its products."""
    base, down, up = (part.forward for part in (layer.base_layer, layer.lora_A.default, layer.lora_B.default))
    scale = layer.scaling["default"]
    return lambda states: base(states).add_(up(down(states)), alpha=scale)
