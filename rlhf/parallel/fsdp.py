"""FSDP2: each process holds a shard of the weights, their gradients and the optimizer's state.

`fully_shard` is called directly, since accelerate's plugin does nothing on a CPU.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rlhf.core.optimizer import Optimizer, norms_of
from rlhf.parallel.collectives import Passes, gather, process_count, process_index

# It warns of later writes to a pass's result, and there are none.
warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")


class ShardedPasses(Passes):
    """Runs the passes of sharded models. Each gathers a layer at a time, so all processes make as many."""

    sharded = True

    def __init__(
        self,
        models: Sequence[nn.Module],
        layers: Sequence[nn.Module],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """Shards `models` in place, and moves them to `device` a layer at a time."""
        self._root = _Root(models)
        mesh = init_device_mesh(device.type, (process_count(),))
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in [*layers, self._root]:
            for parameter in module.parameters():
                if not isinstance(parameter, DTensor):
                    is_rounded = not parameter.requires_grad and _is_exact_in(dtype, parameter)
                    parameter.data = parameter.data.to(dtype if is_rounded else torch.float32)
            unit = fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
            # Losses are already divided by global counts.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)

    def run[T](self, work: Callable[[], T]) -> T:
        return self._root(work)

    def evenly[T](self, parts: Sequence[T], idle: Callable[[], object]) -> Iterator[T]:
        most = max(gather([len(parts)]))
        yield from parts
        for _ in range(most - len(parts)):
            idle()


class _Root(nn.Module):
    """FSDP2 gathers what is outside the layers, such as the head, around this module's forward pass."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class ShardedOptimizer(Optimizer):
    """Each parameter's fp32 shard is its master. FSDP2 makes the working copy, and sums the gradients."""

    def in_full_precision(self, parameter: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """All processes must ask, and only the first gets it."""
        whole = gathered(parameter, dtype)
        return whole.cpu() if process_index() == 0 else torch.empty(0)

    def as_whole(self, shard: Tensor, parameter: Tensor) -> Tensor:
        assert isinstance(parameter, DTensor)
        # Unlike `from_local`, this leaves a shard that is in main memory where it is.
        return DTensor(shard, parameter._spec, requires_grad=False)

    def _adopt(self, parameter: nn.Parameter, dtype: torch.dtype, device: torch.device | None) -> None:
        pass

    def _master(self, parameter: Tensor) -> Tensor:
        return _local_shard(parameter)

    def _gradient(self, parameter: Tensor) -> Tensor:
        return _local_shard(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)

    def _reduce(self, gradients: list[list[Tensor]]) -> list[float]:
        by_process = gather([norms_of([[shard for shard in group if shard.numel()] for group in gradients])])
        return [math.hypot(*norms) for norms in zip(*by_process, strict=True)]

    def copy_from_masters(self) -> None:
        pass


def _is_exact_in(dtype: torch.dtype, tensor: Tensor) -> bool:
    """Most checkpoints are in bf16, and then a frozen weight needs no fp32 shard to be saved from."""
    return tensor.dtype == dtype or torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)


def gathered(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """The whole of a sharded parameter, on every process."""
    whole = parameter.detach().to(dtype)
    assert isinstance(whole, DTensor)
    return whole.full_tensor()


@torch.no_grad()
def _local_shard(tensor: Tensor) -> Tensor:
    assert isinstance(tensor, DTensor)
    return tensor.to_local()
