"""From models in main memory, in fp32, to models where they run: whole on each process, or sharded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from rlhf.core.passes import Passes
from rlhf.core.settings import OptimizerSettings
from rlhf.core.weights import Groups, Weights
from rlhf.lm.copies import Module, copy_with
from rlhf.lm.hardware import release_freed_memory
from rlhf.lm.layers import layers_of


@dataclass(frozen=True)
class Placement:
    """In each method, `bases` are the models' stacks of layers without their heads."""

    device: torch.device
    dtype: torch.dtype
    sharded: bool = False

    def frozen(self, model: nn.Module, base: nn.Module) -> Passes:
        """For a model that never learns and is never saved."""
        # `module.to` would cast buffers too, and rotary frequencies must stay in fp32.
        for parameter in model.requires_grad_(False).parameters():
            parameter.data = parameter.data.to(self.dtype)
        return self._place([model], [base])

    def learning(
        self,
        models: Sequence[nn.Module],
        bases: Sequence[nn.Module],
        groups: Callable[[], Groups],
        settings: OptimizerSettings,
    ) -> tuple[Passes, Weights]:
        """`groups` is called late, since sharding replaces the parameters."""
        if self.sharded:
            from rlhf.core.sharding import ShardedWeights

            return self._place(models, bases), ShardedWeights(groups(), settings)
        weights = Weights(groups(), settings, self.dtype, self.device)
        for module in nn.ModuleList(bases).modules() if self.device.type == "cpu" else ():
            if isinstance(module, nn.Embedding):
                module.sparse = True  # Or else each micro-batch fills, casts and adds a whole table.
        return self._place(models, bases), weights

    def copy(self, model: Module, learns: bool) -> Module:
        """It shares the frozen weights of the original, except when sharded: FSDP2 gives each one owner."""

        def make(parameter: nn.Parameter) -> nn.Parameter:
            if not (parameter.requires_grad or self.sharded):
                return parameter
            data = parameter.detach().to(torch.float32 if learns else self.dtype, copy=True)
            return nn.Parameter(data, learns and parameter.requires_grad)

        return copy_with(model, make)

    def _place(self, models: Sequence[nn.Module], bases: Sequence[nn.Module]) -> Passes:
        passes = Passes()
        if self.sharded:
            from rlhf.core.sharding import ShardedPasses

            layers = [layer for base in bases for layer in layers_of(base)]
            passes = ShardedPasses(models, layers, self.dtype, self.device)
        else:
            nn.ModuleList(models).to(self.device)
        release_freed_memory()
        return passes
