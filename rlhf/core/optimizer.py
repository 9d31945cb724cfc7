"""The optimizer: fp32 masters, loss scaling, clipping, AdamW and its schedule, and the best weights."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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

    def step(self, tensors: list[Tensor], gradients: list[Tensor], rate: float, divisor: float = 1.0) -> None:
        """`rate` is a share of the peak. The kernel divides the gradients by `divisor` as it reads them."""
        beta1, beta2 = self.settings.betas
        adamw(
            tensors,
            gradients,
            self.means,
            self.squares,
            [],
            self.counts,
            fused=True,
            grad_scale=None if divisor == 1 or not tensors else tensors[0].new_full((), divisor),
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=self.peak_lr * rate,
            weight_decay=self.settings.weight_decay,
            eps=self.settings.eps,
            maximize=False,
        )


class LossScale:
    """Dynamic loss scaling: the loss is multiplied by `factor`, so that fp16 gradients do not underflow."""

    FIRST, LOWEST, HIGHEST = 2.0**16, 2.0**-8, 2.0**24
    GROWTH_INTERVAL = 200

    def __init__(self) -> None:
        self.factor, self.good_updates = self.FIRST, 0

    def back_off(self) -> bool:
        """After an overflow. Returns whether there was a lower factor to try."""
        if self.factor <= self.LOWEST:
            return False
        self.factor, self.good_updates = self.factor / 4, 0
        return True

    def grow(self) -> None:
        """After an update with no overflow."""
        self.good_updates += 1
        if self.good_updates >= self.GROWTH_INTERVAL:
            self.factor, self.good_updates = min(2 * self.factor, self.HIGHEST), 0

    def state_dict(self) -> State:
        return {"factor": self.factor, "good_updates": self.good_updates}

    def load_state_dict(self, state: State) -> None:
        self.factor, self.good_updates = state["factor"], state["good_updates"]


class Optimizer:
    """Trains fp32 parameters while the modules that hold them compute in `dtype`.

    In 16 bits a small update would round away, so each parameter becomes a working copy of an fp32 master.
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
        self.loss_scale = LossScale() if dtype == torch.float16 else None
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

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of a scalar. In fp16 it is scaled until it is used."""
        (loss * self.loss_scale.factor if self.loss_scale else loss).backward()

    def update[T](self, accumulate: Callable[[], T]) -> tuple[T, float | None]:
        """The results of `accumulate`, which calls `backward`, and then of `step`.

        After an overflow in fp16 both are repeated with a lower loss scale, so that no batch is lost.
        """
        first_factor = self._factor
        while True:
            factor, result = self._factor, accumulate()
            if (grad_norm := self.step()) is not None or self._factor == factor:
                break
        if grad_norm is None and self.loss_scale:
            self.loss_scale.factor = first_factor  # It was not the cause.
        return result, grad_norm

    @torch.no_grad()
    def step(self) -> float | None:
        """Apply and clear the gradients. Returns the first group's norm, or None if the update is skipped."""
        gradients = [list(map(self._gradient, group.values())) for group in self._groups]
        self.clear_gradients()
        norms = [scaled / self._factor for scaled in self._reduce(gradients)]
        if not all(map(math.isfinite, norms)):
            if not (self.loss_scale and self.loss_scale.back_off()):
                self._count_skipped()
            return None
        limit = self._max_grad_norm
        for index, (group, adam) in enumerate(zip(self._groups, self.adams, strict=True)):
            masters, divisor = list(map(self._master, group.values())), self._factor
            if self.loss_scale is None and all(master.is_cpu for master in masters):
                clip(gradients[index], norms[index], limit)
            elif limit is not None:  # The kernel clips, which saves a pass over the gradients.
                divisor *= max(norms[index] / limit, 1)
            adam.step(masters, gradients[index], self.rate * (self.damping if index == 0 else 1), divisor)
        self.copy_from_masters()
        self._skipped_in_a_row.zero_()
        if self.loss_scale:
            self.loss_scale.grow()
        return norms[0]

    def take_gradient(self) -> Tensor:
        """[weights] This process's gradient for the first group, which is then cleared with the rest."""
        gradient = torch.cat([self._gradient(parameter).flatten() for parameter in self._groups[0].values()])
        self.clear_gradients()
        return gradient.div_(self._factor)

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
        copies = [own for own, master in self._masters.items() if own.data_ptr() != master.data_ptr()]
        if copies:
            torch._foreach_copy_(copies, [self._masters[own] for own in copies])

    def in_full_precision(self, parameter: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """A whole copy in main memory, from the master if there is one, to be saved."""
        return self._masters.get(parameter, parameter).detach().to("cpu", dtype, copy=True)

    def as_whole(self, shard: Tensor, parameter: Tensor) -> Tensor:
        """This process's shard of something shaped like `parameter`, as a checkpoint takes it."""
        return shard

    @property
    def _factor(self) -> float:
        return self.loss_scale.factor if self.loss_scale else 1.0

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
        return norms_of(gradients)

    def _count_skipped(self) -> None:
        if self._skipped_in_a_row.add_(1) >= MAX_SKIPPED_IN_A_ROW:
            raise TrainingDiverged(
                f"The gradient was NaN or infinite in {MAX_SKIPPED_IN_A_ROW} updates in a row. "
                "Lower optimizer.lr or, if the run is in 16 bits, set precision to fp32."
            )


def norm(gradients: list[Tensor]) -> float:
    return norms_of([gradients])[0]


def norms_of(groups: list[list[Tensor]]) -> list[float]:
    """Each group's norm, in one read from the device."""
    norms = [nn.utils.get_total_norm(group, foreach=True) for group in groups if group]
    found = iter(torch.stack(norms).tolist() if norms else ())
    return [next(found) if group else 0.0 for group in groups]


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

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Meanwhile the model holds the copy's weights."""
        present = self.optimizer.snapshot()
        self.optimizer.restore(self._copy)
        try:
            yield
        finally:
            self.optimizer.restore(present)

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
