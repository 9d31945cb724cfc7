"""The load-balancing loss of a mixture-of-experts model (Fedus et al. 2021), as `transformers` defines it.

It is E·Σₑ fₑ·Pₑ over E experts, where f is the share of tokens that are routed to one and P its mean routing
probability. Both are means over all layers and the whole batch, so f is counted in a pass of its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.models.backbone import Backbone
from rlhf.models.packing import Ids, pack


def router_loss_weight(config: Any) -> float:
    """0 for a model without routers."""
    config = config.get_text_config()
    return getattr(config, "router_aux_loss_coef", 0.0) if hasattr(config, "output_router_logits") else 0.0


@contextmanager
def recording_routers(backbone: Backbone, sequences: Sequence[Ids]) -> Iterator[list[Tensor]]:
    """For passes over `sequences`. Each adds [2, experts] to the list: its tokens, and their probabilities.

    Both are sums over tokens and means over layers.
    """
    sums: list[Tensor] = []
    top_k = backbone.config.get_text_config().num_experts_per_tok

    def ask(_: Any, arguments: Any, options: dict[str, Any]) -> Any:
        return arguments, options | {"output_router_logits": True}

    def record(_: Any, arguments: Any, options: dict[str, Any], output: Any) -> None:
        probabilities = torch.stack(output.router_logits).float().softmax(dim=-1)
        routed = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(top_k).indices, 1)
        if backbone.packed:  # A shared token counts for each sequence that has it.
            counts = torch.as_tensor(np.bincount(np.concatenate(pack(sequences).paths)))
        else:
            counts = options["attention_mask"].flatten()
        sums.append(counts.to(routed) @ torch.stack([routed, probabilities]).mean(dim=1))

    with (
        backbone.layers.register_forward_pre_hook(ask, with_kwargs=True),
        backbone.layers.register_forward_hook(record, with_kwargs=True),
    ):
        yield sums
