"""Master weights, their gradients and their optimiser."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlhf.core.distributed import process_count
from rlhf.core.settings import OptimizerSettings
from rlhf.errors import TrainingDiverged

MAX_SKIPPED_IN_A_ROW = 5


class Weights:
    """Trains fp32 parameters while the modules that own them compute in `dtype`.

    In bf16 a small update would round away, so each parameter becomes a working copy of an fp32 master.
    Gradients add up in fp32, and are summed over processes once for each update.
    """

    def __init__(
        self,
        groups: Sequence[tuple[Iterable[nn.Parameter], float]],
        settings: OptimizerSettings,
        dtype: torch.dtype,
    ) -> None:
        """Each group is some parameters and their peak learning rate. Each is clipped on its own."""
        self._max_grad_norm = settings.max_grad_norm or math.inf
        self._skipped_in_a_row = 0
        self._pairs: list[tuple[nn.Parameter, Tensor]] = []
        self._learning: list[tuple[nn.Parameter, Tensor]] = []
        self.optimizer = torch.optim.AdamW(
            [{"params": self._adopt(parameters, dtype), "peak_lr": lr} for parameters, lr in groups],
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def _adopt(self, parameters: Iterable[nn.Parameter], dtype: torch.dtype) -> list[Tensor]:
        """The masters of those that learn. A frozen one keeps its master too, to be saved as it came."""
        masters = []
        for parameter in parameters:
            master = parameter.detach().float()
            parameter.data = master.to(dtype)  # In fp32 the two share their memory.
            self._pairs.append((parameter, master))
            if parameter.requires_grad:
                parameter.grad_dtype = torch.float32
                self._learning.append((parameter, master))
                masters.append(master)
        return masters

    def set_rate(self, factor: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor

    @torch.no_grad()
    def step(self) -> float | None:
        """Apply and clear the gradients. Returns the first group's norm, or None if the update is skipped."""
        self._collect_gradients()
        norms = [self._clip(group["params"]) for group in self.optimizer.param_groups]
        finite = all(map(math.isfinite, norms))
        if finite:
            self.optimizer.step()
            for parameter, master in self._learning:
                if parameter.dtype != master.dtype:
                    parameter.copy_(master)
        self.optimizer.zero_grad()

        self._skipped_in_a_row = 0 if finite else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise TrainingDiverged(
                f"The gradient was NaN or infinite in {MAX_SKIPPED_IN_A_ROW} updates in a row. "
                "Lower optimizer.lr, or set precision to fp32."
            )
        return norms[0] if finite else None

    def _collect_gradients(self) -> None:
        for parameter, master in self._learning:
            # A process whose share was empty has no gradient, and must still join the sum.
            master.grad = torch.zeros_like(master) if parameter.grad is None else parameter.grad
            parameter.grad = None
        if process_count() > 1:
            for request in [dist.all_reduce(master.grad, async_op=True) for _, master in self._learning]:
                request.wait()

    def _clip(self, masters: list[Tensor]) -> float:
        norm = nn.utils.get_total_norm([master.grad for master in masters if master.grad is not None])
        if norm > self._max_grad_norm:
            nn.utils.clip_grads_with_norm_(masters, self._max_grad_norm, norm)
        return float(norm)

    @contextmanager
    def in_full_precision(self) -> Iterator[None]:
        """Within this block the modules hold the master weights, to be saved."""
        working = [parameter.data for parameter, _ in self._pairs]
        for parameter, master in self._pairs:
            parameter.data = master
        try:
            yield
        finally:
            for (parameter, _), data in zip(self._pairs, working, strict=True):
                parameter.data = data
