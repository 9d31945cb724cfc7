"""A model's layers without its head: running them packed or padded, freezing them, and checkpointing them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlhf.errors import UserError
from rlhf.models.attention import IMPLEMENTATION, Attention, TreeAttention
from rlhf.models.packing import Ids, PrefixTree, pack, run_padded
from rlhf.parallel.collectives import Passes


class Backbone(nn.Module):
    """Starts on the plain path. `models.checks` moves it to the packed one if their numbers agree."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.layers = model.base_model
        self.config = model.config
        self.passes = Passes()
        self.fused = False
        self._plain_attention = self.config._attn_implementation

    @property
    def device(self) -> torch.device:
        return self.layers.device

    @property
    def dtype(self) -> torch.dtype:
        return self.layers.get_input_embeddings().weight.dtype

    @property
    def packed(self) -> bool:
        return self.config._attn_implementation == IMPLEMENTATION

    def set_packed(self, packed: bool) -> None:
        self.config._attn_implementation = IMPLEMENTATION if packed else self._plain_attention

    def forward(self, sequences: Sequence[Ids], starts: Sequence[int]) -> Tensor:
        """[states, width] The final hidden states of each sequence from its start on, joined in order."""
        if not self.packed:
            rows = run_padded(self._plain_states, sequences, 0, self.device, self.passes.sharded)
            return join_tails(rows, sequences, starts)
        tree = pack(sequences)
        ids, positions = (torch.as_tensor(row, device=self.device) for row in (tree.ids, tree.positions))
        states = self.run(ids, positions, self.attention_over(tree))
        wanted = np.concatenate([path[start:] for path, start in zip(tree.paths, starts, strict=True)])
        return states.index_select(0, torch.as_tensor(wanted, device=self.device))

    def attention_over(self, tree: PrefixTree) -> Attention:
        if self.device.type == "cuda" and self.dtype != torch.float32:
            from rlhf.models.varlen_attention import VarlenAttention

            return VarlenAttention(tree, self.device)
        return TreeAttention(tree, self.device)

    def run(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Ids and positions [tokens] → [tokens, width]. Only `attention` knows which tokens see which."""
        output = self.layers(
            input_ids=ids[None], position_ids=positions[None], use_cache=False, rlhf_attention=attention
        )
        return output.last_hidden_state.squeeze(0)

    def _plain_states(self, batch: dict[str, Tensor]) -> Tensor:
        return self.layers(**batch, use_cache=False).last_hidden_state


def join_tails(rows: Sequence[Tensor], sequences: Sequence[Ids], starts: Sequence[int]) -> Tensor:
    """Padded rows [time, size] → [states, size]: each from its start to its sequence's end."""
    return torch.cat([row[start : len(ids)] for row, ids, start in zip(rows, sequences, starts, strict=True)])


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
    """Leave only the upper layers trainable, and the head unless it is tied to the embeddings."""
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
