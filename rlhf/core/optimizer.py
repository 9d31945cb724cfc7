"""The optimizer: fp32 master weights, clipping, AdamW and its schedule, and a copy of the best weights."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from rlhf.core.settings import OptimizerSettings
from rlhf.core.state import State
from rlhf.errors import TrainingDiverged
from rlhf.parallel.collectives import process_count

MAX_SKIPPED_IN_A_ROW = 5
Groups = Sequence[tuple[Mapping[str, nn.Parameter], float]]
"""Parameters by name, and their peak learning rate. Each group is clipped on its tensor."""


def lr_factor(settings: OptimizerSettings, step: int, steps: int) -> float:
    """The share of the peak rate for step `step`, counted from 0, in a run of `steps`."""
    warmup = settings.warmup_steps
    if step < warmup:
        return (step + 1) / (warmup + 1)
    done = min((step - warmup) / max(steps - warmup, 1), 1)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[
        settings.schedule
    ]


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


class Optimizer:
    """Trains fp32 parameters while the modules that hold them compute in `dtype`.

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
            {name: tensor for name, tensor in group.items() if tensor.requires_grad} for group, _ in groups
        ]
        self.trainable = {name: tensor for group in self._groups for name, tensor in group.items()}
        self.adams = [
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
        for index, (group, optimizer) in enumerate(zip(self._groups, self.adams, strict=True)):
            clip(gradients[index], norms[index], self._max_grad_norm)
            rate = self.rate * (self.damping if index == 0 else 1)
            optimizer.step(list(map(self._master, group.values())), gradients[index], rate)
        self.copy_from_masters()
        return norms[0]

    def take_gradient(self) -> Tensor:
        """[weights] This process's gradient for the first group, which is then cleared with the rest."""
        gradient = torch.cat([self._gradient(parameter).flatten() for parameter in self._groups[0].values()])
        self.clear_gradients()
        return gradient

    def clear_gradients(self) -> None:
        for parameter in self.trainable.values():
            parameter.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        """Views of the trainable masters and of the optimizer's state, named `KIND/PARAMETER`."""
        state = {"skipped_in_a_row": self._skipped_in_a_row}
        for group, adam in zip(self._groups, self.adams, strict=True):
            for index, (name, parameter) in enumerate(group.items()):
                kinds = {
                    "master": self._master(parameter),
                    "mean": adam.means[index],
                    "square": adam.squares[index],
                }
                state |= {f"{kind}/{name}": self.as_whole(shard, parameter) for kind, shard in kinds.items()}
                state[f"count/{name}"] = adam.counts[index]
        return state

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
        self.copy_from_masters()

    def snapshot(self) -> dict[str, Tensor]:
        """A copy, in main memory, of this process's shard of the trainable masters."""
        return {name: self._master(tensor).to("cpu", copy=True) for name, tensor in self.trainable.items()}

    @torch.no_grad()
    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        for name, parameter in self.trainable.items():
            self._master(parameter).copy_(snapshot[name])
        self.copy_from_masters()

    @torch.no_grad()
    def copy_from_masters(self) -> None:
        for parameter in self.trainable.values():
            if parameter.data_ptr() != self._masters[parameter].data_ptr():
                parameter.copy_(self._masters[parameter])

    def in_full_precision(self, parameter: Tensor) -> Tensor:
        """A whole fp32 copy in main memory, to be saved."""
        return self._masters.get(parameter, parameter).detach().to("cpu", copy=True).float()

    def as_whole(self, shard: Tensor, parameter: Tensor) -> Tensor:
        """This process's shard of something shaped like `parameter`, as a checkpoint takes it."""
        return shard

    def _adopt(self, parameter: nn.Parameter, dtype: torch.dtype, device: torch.device | None) -> None:
        if parameter.requires_grad:
            self._masters[parameter] = master = parameter.detach().to(device, torch.float32)
            parameter.data = master.to(dtype)  # In fp32 the two share their memory.
            parameter.grad_dtype = torch.float32

    def _master(self, parameter: Tensor) -> Tensor:
        return self._masters[parameter]

    def _gradient(self, parameter: Tensor) -> Tensor:
        # A process whose shard was empty has no gradient, and must still join the sum.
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


def norm(gradients: list[Tensor]) -> float:
    return float(nn.utils.get_total_norm(gradients, foreach=True))


def clip(gradients: list[Tensor], their_norm: float, limit: float | None) -> None:
    """Scale `gradients` down to a norm of `limit`, in place."""
    if limit is not None and their_norm > limit:
        torch._foreach_mul_(gradients, limit / their_norm)


class BestWeights:
    """Keeps the weights with the lowest loss in any evaluation, in main memory."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.loss, self.step = optimizer, math.inf, 0
        self.has_copy = False
        """Whether the best weights are in a copy. After `restore`, the model holds them."""
        self._copy: dict[str, Tensor] = {}

    @property
    def is_restored(self) -> bool:
        return self.loss < math.inf and not self.has_copy

    def kept_step(self, step: int) -> int:
        """The step whose weights the model holds, after `step` steps."""
        return self.step if self.is_restored else step

    def update(self, loss: float, step: int, is_last: bool = False) -> None:
        """After the last evaluation, the model gets the best weights."""
        if loss <= self.loss:
            self.loss, self.step, self.has_copy = loss, step, not is_last
            self._copy = self.optimizer.snapshot() if self.has_copy else {}
        elif is_last:
            self.restore()

    def restore(self) -> None:
        if self.has_copy:
            self.optimizer.restore(self._copy)
            self._copy, self.has_copy = {}, False

    def reopen(self) -> None:
        """Before more training, as when a finished run is extended."""
        if self.is_restored:
            self._copy, self.has_copy = self.optimizer.snapshot(), True

    def state_dict(self) -> State:
        return {"loss": self.loss, "step": self.step, "has_copy": self.has_copy}

    def load_state_dict(self, state: State) -> None:
        self.loss, self.step, self.has_copy = state["loss"], state["step"], state["has_copy"]

    def tensors(self) -> dict[str, Tensor]:
        """Views of the copy, to save or to load into."""
        if self.has_copy and not self._copy:
            self._copy = self.optimizer.snapshot()
        trainable = self.optimizer.trainable
        return {
            f"best/{name}": self.optimizer.as_whole(tensor, trainable[name])
            for name, tensor in self._copy.items()
        }
