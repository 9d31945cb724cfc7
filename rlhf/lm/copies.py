"""Copies of a model's modules that do not copy its weights."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


def copy_with(module: Module, make: Callable[[nn.Parameter], nn.Parameter]) -> Module:
    """`make` gives what stands for each parameter, which may be the parameter itself. Ties are kept."""
    return copy.deepcopy(module, {id(parameter): make(parameter) for parameter in module.parameters()})


class Skeleton(Generic[Module]):
    """A model without its weights. It is taken before sharding, after which a model cannot be copied."""

    def __init__(self, module: Module) -> None:
        self._source, self._empty = module, copy_with(module, _nothing)

    @contextmanager
    def filled(self, fetch: Callable[[nn.Parameter], Tensor], device: torch.device) -> Iterator[Module]:
        """A plain model, which holds what `fetch` gives for each of the original's present parameters."""
        whole = copy_with(self._empty, _nothing).to(device)
        parameters = list(whole.parameters())
        for own, original in zip(parameters, self._source.parameters(), strict=True):
            own.data = fetch(original)
        try:
            yield whole
        finally:
            for own in parameters:
                own.data = own.new_empty(0)


def _nothing(_: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(torch.empty(0), requires_grad=False)
