"""AdamW on one group of fp32 tensors."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rlhf.core.settings import OptimizerSettings


class Adam:
    """torch's fused step. Its `Optimizer` class imports the compiler, which outlasts a small control run."""

    def __init__(self, tensors: list[Tensor], peak_lr: float, settings: OptimizerSettings) -> None:
        self.peak_lr, self.settings = peak_lr, settings
        self.means = [torch.zeros_like(tensor) for tensor in tensors]
        self.squares = [torch.zeros_like(tensor) for tensor in tensors]
        self.counts = [tensor.new_zeros(()) for tensor in tensors]

    def step(self, tensors: list[Tensor], gradients: list[Tensor], rate: float) -> None:
        """`rate` is a share of the peak."""
        beta1, beta2 = self.settings.betas
        adamw(
            tensors,
            gradients,
            self.means,
            self.squares,
            [],
            self.counts,
            fused=True,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=self.peak_lr * rate,
            weight_decay=self.settings.weight_decay,
            eps=self.settings.eps,
            maximize=False,
        )
