"""A decoder's layers, without its head: for the policy, the critic, the reference and reward models."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.core.passes import Passes
from rlhf.lm.attention import IMPLEMENTATION, Attention
from rlhf.lm.packing import Ids, PrefixTree, pack
from rlhf.lm.padding import run_padded
from rlhf.lm.tree_attention import TreeAttention


class Trunk(nn.Module):
    """Starts on the plain path. `lm.check` moves it to the packed one if their numbers agree."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.layers = model.base_model
        self.config = model.config
        self.passes = Passes()
        self._plain_attention = self.config._attn_implementation

    @property
    def device(self) -> torch.device:
        return self.layers.device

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
        if self.device.type == "cuda" and self.layers.dtype == torch.bfloat16:
            from rlhf.lm.varlen_attention import VarlenAttention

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
