"""From modules as they were stored to where they run: whole on each process, or sharded."""

import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlhf.core.optimizer import Groups, Optimizer
from rlhf.core.settings import OptimizerSettings
from rlhf.models.backbone import layers_of
from rlhf.models.hardware import release_freed_memory
from rlhf.parallel.collectives import Passes

# Reading mapped files, one thread cannot keep a GPU's link busy.
COPY_THREADS = 4


@dataclass(frozen=True)
class Placement:
    """A device, a working precision, and whether to shard. `backbones` are models without their heads."""

    device: torch.device
    dtype: torch.dtype
    sharded: bool = False
    quantized: bool = False
    """Whether the frozen linear layers are in 4 bits."""
    recomputes: bool = False
    """Whether a trained model uses activation checkpointing."""

    @property
    def loads_in_fp32(self) -> bool:
        """Some models round their constants to the type that they are loaded in."""
        return self.dtype == torch.float32 and not self.quantized

    def load(self, model: nn.Module) -> dict[Tensor, Tensor]:
        """Moves weights to the device one by one: frozen ones in the working precision, and others in fp32.

        Returns the stored value of each frozen one whose type changed. A model to be sharded stays as it is.
        """
        if self.sharded:
            return {}
        frozen = [own for own in model.parameters() if not own.requires_grad]
        stored: dict[Tensor, Tensor] = {
            own: own.data for own in frozen if self.dtype not in (own.dtype, torch.float32)
        }

        def move(parameter: nn.Parameter) -> None:
            dtype = torch.float32 if parameter.requires_grad else self.dtype
            parameter.data = parameter.data.to(self.device).to(dtype)

        with ThreadPoolExecutor(COPY_THREADS) as pool:
            list((map if self.device.type == "cpu" else pool.map)(move, model.parameters()))
        model.to(self.device)
        return stored

    def frozen(self, model: nn.Module, backbone: nn.Module) -> Passes:
        """For a model that is never trained and is never saved."""
        # `module.to` would cast buffers too, and rotary frequencies must stay in fp32.
        for parameter in model.requires_grad_(False).parameters():
            parameter.data = parameter.data.to(self.dtype)
        return self._move([model], [backbone])

    def trainable(
        self,
        models: Sequence[nn.Module],
        backbones: Sequence[nn.Module],
        groups: Callable[[], Groups],
        settings: OptimizerSettings,
    ) -> tuple[Passes, Optimizer]:
        """`groups` is called late, since sharding replaces the parameters."""
        if self.sharded:
            from rlhf.parallel.fsdp import ShardedOptimizer

            return self._move(models, backbones), ShardedOptimizer(groups(), settings, self.dtype)
        optimizer = Optimizer(groups(), settings, self.dtype, self.device)
        for module in nn.ModuleList(backbones).modules() if self.device.type == "cpu" else ():
            if isinstance(module, nn.Embedding):
                module.sparse = True  # Or else each micro-batch fills, casts and adds a whole table.
        return self._move(models, backbones), optimizer

    def copy[Module: nn.Module](self, model: Module, trainable: bool) -> Module:
        """It shares the frozen weights of the original, except when sharded: FSDP2 gives each one owner."""

        def make(parameter: nn.Parameter) -> nn.Parameter:
            if not (parameter.requires_grad or self.sharded):
                return parameter
            data = parameter.detach()  # Sharding copies it, a layer at a time.
            if not self.sharded:
                data = data.to(torch.float32 if trainable else self.dtype, copy=True)
            return nn.Parameter(data, trainable and parameter.requires_grad)

        return copy_with(model, make)

    def _move(self, models: Sequence[nn.Module], backbones: Sequence[nn.Module]) -> Passes:
        passes = Passes()
        if self.sharded:
            from rlhf.parallel.fsdp import ShardedPasses

            layers = [layer for backbone in backbones for layer in layers_of(backbone)]
            passes = ShardedPasses(models, layers, self.dtype, self.device)
        else:
            nn.ModuleList(models).to(self.device)
        release_freed_memory()
        return passes


def copy_with[Module: nn.Module](module: Module, make: Callable[[nn.Parameter], nn.Parameter]) -> Module:
    """`make` gives what stands for each parameter, which may be the parameter itself. Ties are kept."""
    return copy.deepcopy(module, {id(parameter): make(parameter) for parameter in module.parameters()})


class Skeleton[Module: nn.Module]:
    """A model without its weights. It is taken before sharding, after which a model cannot be copied."""

    def __init__(self, module: Module) -> None:
        self._source, self._empty = module, copy_with(module, _nothing)

    def empty_copy(self) -> tuple[Module, dict[nn.Parameter, nn.Parameter]]:
        """A plain model, and for each of its empty parameters the original's present one."""
        whole = copy_with(self._empty, _nothing)
        return whole, dict(zip(whole.parameters(), self._source.parameters(), strict=True))

    @contextmanager
    def filled(self, fetch: Callable[[nn.Parameter], Tensor], device: torch.device) -> Iterator[Module]:
        """A plain model, which holds what `fetch` gives for each of the original's present parameters."""
        whole, originals = self.empty_copy()
        whole.to(device)
        for parameter, original in originals.items():
            parameter.data = fetch(original)
        try:
            yield whole
        finally:
            for parameter in originals:
                parameter.data = parameter.new_empty(0)


def _nothing(_: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(torch.empty(0), requires_grad=False)
