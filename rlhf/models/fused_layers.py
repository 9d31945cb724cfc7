"""The decoder layer of Llama and its kin in few GPU kernels. It uses the layer's own weights and adapters."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.models.attention import Attention, Layer

# Each has a test past its sliding window, which the start-up check is too short to see.
FUSABLE = {f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe")}


def fusable_layers(base: nn.Module) -> list[Any]:
    return [module for module in base.modules() if type(module).__name__ in FUSABLE]


def set_fused(base: nn.Module, fused: bool) -> None:
    for layer in fusable_layers(base):
        vars(layer).pop("forward", None)
        if fused:
            vars(layer)["forward"] = partial(_forward, layer)


def _forward(
    layer: Any, hidden_states: Tensor, *given: Any, rlhf_attention: Attention | None = None, **options: Any
) -> Tensor:
    """[1, tokens, width] → the same. Without gradients, it writes over its input."""
    if rlhf_attention is None:
        return type(layer).forward(layer, hidden_states, *given, **options)
    from rlhf.kernels.elementwise import rotary, swiglu

    block, mlp, states = layer.self_attn, layer.mlp, hidden_states.squeeze(0)
    projected = _project(_qkv(layer), _normalised(layer.input_layernorm, states))
    query, key, value = (part.unflatten(1, (-1, block.head_dim)) for part in projected)
    if hasattr(block, "q_norm"):
        query, key = _normalised(block.q_norm, query), _normalised(block.k_norm, key)
    query, key = rotary(query, key, *(part[0] for part in options["position_embeddings"]))
    attended = rlhf_attention(query, key, value, Layer(block.layer_idx, block.scaling, _window(block), None))
    states = _add_linear(states, block.o_proj, attended.flatten(1))

    normalised = _normalised(layer.post_attention_layernorm, states)
    if not _gate_and_up(layer):
        return states + mlp(normalised[None])
    return _add_linear(states, mlp.down_proj, swiglu(*_project(_gate_and_up(layer), normalised)))[None]


def _qkv(layer: Any) -> list[Any]:
    return [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj]


def _gate_and_up(layer: Any) -> list[Any]:
    """Nothing for a mixture of experts, or for another activation."""
    is_swiglu = hasattr(layer.mlp, "gate_proj") and layer.self_attn.config.hidden_act == "silu"
    return [layer.mlp.gate_proj, layer.mlp.up_proj] if is_swiglu else []


def _window(block: Any) -> int | None:
    is_mistral = type(block).__name__ == "MistralAttention"
    return getattr(block.config if is_mistral else block, "sliding_window", None)


def _normalised(norm: Any, states: Tensor) -> Tensor:
    return F.rms_norm(states, states.shape[-1:], norm.weight, norm.variance_epsilon)


def is_plain_lora(layer: Any) -> bool:
    """Whether it is peft's linear layer, and adds one adapter with nothing more to it."""
    is_lora = type(layer).__module__ == "peft.tuners.lora.layer" and type(layer).__name__ == "Linear"
    return (
        is_lora
        and list(layer.lora_A) == ["default"]
        and not (layer.lora_variant or layer.disable_adapters or layer.lora_B.default.bias is not None)
    )


def _base(layer: Any) -> Any:
    """The linear layer without its plain adapter, or without one that is switched off."""
    return layer.base_layer if is_plain_lora(layer) or getattr(layer, "disable_adapters", False) else layer


def _project(layers: Sequence[Any], states: Tensor) -> Sequence[Tensor]:
    """[tokens, width] → each layer's [tokens, its width]."""
    outputs, adapted = _products(list(map(_base, layers)), states), list(filter(is_plain_lora, layers))
    lowered = iter(_products([layer.lora_A.default for layer in adapted], states))
    return [
        _add_adapter(output, layer, next(lowered)) if layer in adapted else output
        for layer, output in zip(layers, outputs, strict=True)
    ]


def _add_linear(residual: Tensor, layer: Any, states: Tensor) -> Tensor:
    """residual + layer(states), with the sum inside the product."""
    base = _base(layer)
    if type(base) is nn.Linear and base.bias is None:
        total = _add_product(residual, states, base.weight)
    else:
        total = residual + base(states)
    return _add_adapter(total, layer, layer.lora_A.default(states)) if is_plain_lora(layer) else total


def _add_adapter(output: Tensor, layer: Any, lowered: Tensor) -> Tensor:
    return _add_product(output, lowered, layer.lora_B.default.weight, layer.scaling["default"])


def _add_product(total: Tensor, states: Tensor, weight: Tensor, scale: float = 1.0) -> Tensor:
    return (total.addmm if torch.is_grad_enabled() else total.addmm_)(states, weight.T, alpha=scale)


def _products(layers: Sequence[Any], states: Tensor) -> Sequence[Tensor]:
    """One product for all, if `join_weights` has laid them side by side and no gradient is needed."""
    if not torch.is_grad_enabled() and _can_join(layers):
        weight, bias = (_as_one([getattr(layer, name) for layer in layers]) for name in ("weight", "bias"))
        if weight is not None and (bias is not None or layers[0].bias is None):
            return F.linear(states, weight, bias).split([layer.out_features for layer in layers], dim=1)
    return [layer(states) for layer in layers]


def _can_join(layers: Sequence[Any]) -> bool:
    are_plain = len(layers) > 1 and all(type(layer) is nn.Linear for layer in layers)
    return are_plain and len({layer.bias is None for layer in layers}) == 1


def _as_one(tensors: list[Tensor]) -> Tensor | None:
    """Their concatenation as a view, if they lie one after another in one storage."""
    first = tensors[0]
    if first is None or first.untyped_storage().data_ptr() != tensors[-1].untyped_storage().data_ptr():
        return None
    if any(after.data_ptr() != before.data_ptr() + before.nbytes for before, after in pairwise(tensors)):
        return None
    return first.detach().as_strided((sum(map(len, tensors)), *first.shape[1:]), first.stride())


@torch.no_grad()
def join_weights(base: nn.Module) -> None:
    """Layers that read the same input get their weights side by side. They move, so no memory is added."""
    for layers in (group(layer) for layer in fusable_layers(base) for group in (_qkv, _gate_and_up)):
        lowering = [layer.lora_A.default for layer in layers if is_plain_lora(layer)]
        for group in filter(_can_join, [list(map(_base, layers)), lowering]):
            for name in ("weight", "bias"):
                parameters = [getattr(layer, name) for layer in group]
                if parameters[0] is not None and _as_one(parameters) is None:
                    parts = torch.cat(parameters).split(list(map(len, parameters)))
                    for parameter, part in zip(parameters, parts, strict=True):
                        parameter.data = part
