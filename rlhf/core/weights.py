"""Master weights, their gradients and their optimiser."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlhf.core.adam import Adam
from rlhf.core.distributed import process_count
from rlhf.core.settings import OptimizerSettings
from rlhf.errors import TrainingDiverged

MAX_SKIPPED_IN_A_ROW = 5
Groups = Sequence[tuple[Mapping[str, nn.Parameter], float]]
"""Parameters by name, and their peak learning rate. Each group is clipped on its own."""


class Weights:
    """Trains fp32 parameters while the modules that own them compute in `dtype`.

    In bf16 a small update would round away, so each parameter becomes a working copy of an fp32 master.
    Gradients add up in fp32, and are summed over processes once for each update.
    """

    def __init__(
        self,
        groups: Groups,
        settings: OptimizerSettings,
        dtype: torch.dtype = torch.float32,
        device: torch.device | None = None,
    ) -> None:
        self._max_grad_norm = settings.max_grad_norm
        self._skipped_in_a_row = torch.zeros((), dtype=torch.long)
        self._masters: dict[Tensor, Tensor] = {}
        for parameter in dict.fromkeys(chain.from_iterable(group.values() for group, _ in groups)):
            self._adopt(parameter, dtype, device)
        self._groups = [
            {name: own for name, own in group.items() if own.requires_grad} for group, _ in groups
        ]
        self.learning = {name: own for group in self._groups for name, own in group.items()}
        self.optimizers = [
            Adam(list(map(self._master, group.values())), lr, settings)
            for group, (_, lr) in zip(self._groups, groups, strict=True)
        ]
        self.rate = 1.0
        """The share of each group's peak learning rate."""
        self.damping = 1.0
        """A further factor on the first group's rate."""

    @torch.no_grad()
    def step(self) -> float | None:
        """Apply and clear the gradients. Returns the first group's norm, or None if the update is skipped."""
        gradients = [list(map(self._gradient, group.values())) for group in self._groups]
        self.clear_gradients()
        norms = self._reduce(gradients)
        if not all(map(math.isfinite, norms)):
            self._count_skipped()
            return None
        self._skipped_in_a_row.zero_()
        for place, (group, optimizer) in enumerate(zip(self._groups, self.optimizers, strict=True)):
            clip(gradients[place], norms[place], self._max_grad_norm)
            rate = self.rate * (self.damping if place == 0 else 1)
            optimizer.step(list(map(self._master, group.values())), gradients[place], rate)
        self.follow_masters()
        return norms[0]

    def take_gradient(self) -> Tensor:
        """[weights] This process's gradient for the first group, which is then cleared with the rest."""
        gradient = torch.cat([self._gradient(parameter).flatten() for parameter in self._groups[0].values()])
        self.clear_gradients()
        return gradient

    def clear_gradients(self) -> None:
        for parameter in self.learning.values():
            parameter.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        """Views of the masters that learn and of the optimiser's state, named `KIND/PARAMETER`."""
        state = {"skipped_in_a_row": self._skipped_in_a_row}
        for group, adam in zip(self._groups, self.optimizers, strict=True):
            for place, (name, parameter) in enumerate(group.items()):
                kinds = {
                    "master": self._master(parameter),
                    "mean": adam.means[place],
                    "square": adam.squares[place],
                }
                state |= {f"{kind}/{name}": self.as_whole(share, parameter) for kind, share in kinds.items()}
                state[f"count/{name}"] = adam.counts[place]
        return state

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
        self.follow_masters()

    def snapshot(self) -> dict[str, Tensor]:
        """A copy, in main memory, of this process's share of the masters that learn."""
        return {name: self._master(own).to("cpu", copy=True) for name, own in self.learning.items()}

    @torch.no_grad()
    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        for name, parameter in self.learning.items():
            self._master(parameter).copy_(snapshot[name])
        self.follow_masters()

    @torch.no_grad()
    def follow_masters(self) -> None:
        for parameter in self.learning.values():
            if parameter.data_ptr() != self._masters[parameter].data_ptr():
                parameter.copy_(self._masters[parameter])

    def in_full_precision(self, parameter: Tensor) -> Tensor:
        """A whole fp32 copy in main memory, to be saved."""
        return self._masters.get(parameter, parameter).detach().to("cpu", torch.float32, copy=True)

    def as_whole(self, share: Tensor, parameter: Tensor) -> Tensor:
        """This process's share of something shaped like `parameter`, as a checkpoint takes it."""
        return share

    def _adopt(self, parameter: nn.Parameter, dtype: torch.dtype, device: torch.device | None) -> None:
        given = parameter.detach()
        if parameter.requires_grad:
            self._masters[parameter] = given = given.to(device, torch.float32)
        elif not is_exact_in(dtype, given):
            self._masters[parameter] = given  # To be saved as it came.
        parameter.data = given.to(device, dtype)  # In fp32 the two share their memory.
        if parameter.requires_grad:
            parameter.grad_dtype = torch.float32

    def _master(self, parameter: Tensor) -> Tensor:
        return self._masters[parameter]

    def _gradient(self, parameter: Tensor) -> Tensor:
        # A process whose share was empty has no gradient, and must still join the sum.
        return (
            torch.zeros_like(self._master(parameter)) if parameter.grad is None else parameter.grad.to_dense()
        )

    def _reduce(self, gradients: list[list[Tensor]]) -> list[float]:
        """Sum over processes, in place. Returns each group's norm."""
        if process_count() > 1:
            for request in [dist.all_reduce(gradient, async_op=True) for gradient in chain(*gradients)]:
                request.wait()
        return list(map(norm, gradients))

    def _count_skipped(self) -> None:
        if self._skipped_in_a_row.add_(1) >= MAX_SKIPPED_IN_A_ROW:
            raise TrainingDiverged(
                f"The gradient was NaN or infinite in {MAX_SKIPPED_IN_A_ROW} updates in a row. "
                "Lower optimizer.lr or, if the run is in bf16, set precision to fp32."
            )


def is_exact_in(dtype: torch.dtype, tensor: Tensor) -> bool:
    """Most checkpoints are in bf16, and then a frozen weight needs no fp32 copy."""
    return tensor.dtype == dtype or torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)


def norm(gradients: list[Tensor]) -> float:
    return float(nn.utils.get_total_norm(gradients, foreach=True))


def clip(gradients: list[Tensor], their_norm: float, limit: float | None) -> None:
    """Scale `gradients` down to a norm of `limit`, in place."""
    if limit is not None and their_norm > limit:
        torch._foreach_mul_(gradients, limit / their_norm)
