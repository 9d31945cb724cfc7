"""A model's stack of layers: which of them learn, and what they keep for the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rlhf.errors import UserError


def layers_of(base: nn.Module) -> list[nn.Module]:
    """The largest list of modules in a model without its head."""
    stacks = [module for module in base.modules() if isinstance(module, nn.ModuleList)]
    if not stacks:
        raise UserError(
            f"Found no list of layers in {type(base).__name__}, which freeze, sharding: fsdp and "
            "activation_checkpointing need."
        )
    return list(max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters())))


def freeze_lower_layers(base: nn.Module, share: float) -> None:
    """Leave only the upper layers learning, and the head unless it is tied to the embeddings."""
    if share == 0:
        return
    layers = layers_of(base)
    upper = layers[int(share * len(layers)) :]
    if pooler := getattr(base, "pooler", None):  # BERT keeps the first half of its head here.
        upper.append(pooler)
    for parameter in set(base.parameters()).difference(*(layer.parameters() for layer in upper)):
        parameter.requires_grad = False


def recompute_activations(base: nn.Module) -> None:
    """Each layer keeps only its inputs. The switch in transformers needs training mode, and so dropout."""
    for layer in layers_of(base):
        vars(layer)["forward"] = partial(_recomputed, layer.forward)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **options)
