"""From final hidden states to a distribution over tokens."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

# A CPU's fp32 product runs half as fast again when each block of the vocabulary stays in its cache.
CPU_BLOCK = 512
TYPICAL_OF_ROWS = 1024


@dataclass(frozen=True)
class Head:
    """logits = cap(scale·(states·weightᵀ + bias)) / temperature"""

    weight: Tensor | None
    """[vocabulary, width] None on the plain path, where the states are the model's own logits."""
    bias: Tensor | None = None
    """[vocabulary]"""
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    @classmethod
    def of(cls, model: PreTrainedModel, temperature: float) -> "Head":
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        softcap = getattr(config, "final_logit_softcapping", None)
        return cls(layer.weight, layer.bias, scale, softcap, temperature)

    def logits(self, states: Tensor) -> Tensor:
        """[states, width] → [states, vocabulary] in fp32, without gradients."""
        if self.weight is None:
            return self.finish(states.clone())
        if not states.is_cpu or states.dtype != torch.float32:
            return self.finish(F.linear(states, self.weight, self.bias))
        products = states.new_empty(len(states), len(self.weight))
        for block, weight in zip(products.split(CPU_BLOCK, dim=1), self.weight.split(CPU_BLOCK), strict=True):
            block.copy_(states @ weight.T)
        return self.finish(products if self.bias is None else products.add_(self.bias))

    def finish(self, products: Tensor) -> Tensor:
        """[states, vocabulary] What follows the matrix product, in fp32. May write over `products`."""
        logits, factor = products.float(), self.scale / self.temperature
        if self.softcap is not None:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / self.temperature)
        return logits if factor == 1 else logits.mul_(factor)

    def centred(self) -> "Head":
        """The same distribution and gradients, with less rounding in bf16.

        GPT-2's and Pythia's logits share an offset of tens to hundreds, where bf16 steps by 0.25 or more.
        Softmax ignores the offset, so a typical row is taken out of the weights before the product.
        """
        if self.weight is None or self.weight.dtype == torch.float32 or self.softcap is not None:
            return self
        spaced = self.weight.detach()[:: max(len(self.weight) // TYPICAL_OF_ROWS, 1)]
        return replace(self, weight=self.weight - spaced.mean(dim=0))

    def snapshot(self) -> "Head":
        """A copy that later updates leave alone."""
        weight, bias = (None if part is None else part.detach().clone() for part in (self.weight, self.bias))
        return replace(self, weight=weight, bias=bias)
