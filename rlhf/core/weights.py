"""Master weights, their gradients and their optimiser."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlhf.core.adam import Adam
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
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Each group is some parameters and their peak learning rate. Each is clipped on its own."""
        self._max_grad_norm = settings.max_grad_norm
        self._skipped_in_a_row = 0
        self._pairs: list[tuple[nn.Parameter, Tensor]] = []
        self._learning: list[list[tuple[nn.Parameter, Tensor]]] = []
        self.optimizers = [Adam(self._adopt(parameters, dtype), lr, settings) for parameters, lr in groups]
        self.rate = 1.0
        """The share of each group's peak learning rate."""
        self.damping = 1.0
        """A further factor on the first group's rate."""

    def _adopt(self, parameters: Iterable[nn.Parameter], dtype: torch.dtype) -> list[Tensor]:
        """The masters of those that learn. A frozen one keeps its master too, to be saved as it came."""
        learning = []
        for parameter in parameters:
            master = parameter.detach().float()
            parameter.data = master.to(dtype)  # In fp32 the two share their memory.
            self._pairs.append((parameter, master))
            if parameter.requires_grad:
                parameter.grad_dtype = torch.float32
                learning.append((parameter, master))
        self._learning.append(learning)
        return [master for _, master in learning]

    @torch.no_grad()
    def step(self) -> float | None:
        """Apply and clear the gradients. Returns the first group's norm, or None if the update is skipped."""
        gradients = self._take_gradients()
        norms = [clip_norm(group, self._max_grad_norm) for group in gradients]
        if not all(map(math.isfinite, norms)):
            self._count_skipped()
            return None
        self._skipped_in_a_row = 0
        for place, optimizer in enumerate(self.optimizers):
            optimizer.step(gradients[place], self.rate * (self.damping if place == 0 else 1))
        self._follow_masters()
        return norms[0]

    def snapshot(self) -> list[Tensor]:
        """A copy, in main memory, of the masters that learn."""
        return [master.to("cpu", copy=True) for _, master in chain(*self._learning)]

    @torch.no_grad()
    def restore(self, snapshot: list[Tensor]) -> None:
        for (_, master), kept in zip(chain(*self._learning), snapshot, strict=True):
            master.copy_(kept)
        self._follow_masters()

    def _follow_masters(self) -> None:
        for parameter, master in chain(*self._learning):
            if parameter.dtype != master.dtype:
                parameter.copy_(master)

    def _take_gradients(self) -> list[list[Tensor]]:
        # A process whose share was empty has no gradient, and must still join the sum.
        gradients = [
            [torch.zeros_like(master) if own.grad is None else own.grad for own, master in group]
            for group in self._learning
        ]
        for parameter, _ in chain(*self._learning):
            parameter.grad = None
        if process_count() > 1:
            for request in [dist.all_reduce(gradient, async_op=True) for gradient in chain(*gradients)]:
                request.wait()
        return gradients

    def _count_skipped(self) -> None:
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise TrainingDiverged(
                f"The gradient was NaN or infinite in {MAX_SKIPPED_IN_A_ROW} updates in a row. "
                "Lower optimizer.lr or, if the run is in bf16, set precision to fp32."
            )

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


def clip_norm(gradients: list[Tensor], limit: float | None) -> float:
    """Scale `gradients` down to `limit`, in place. Returns their norm before that."""
    norm = float(nn.utils.get_total_norm(gradients, foreach=True))
    if limit is not None and norm > limit:
        torch._foreach_mul_(gradients, limit / norm)
    return norm
