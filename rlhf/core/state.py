"""Checkpoint state, as data that `torch.load` reads without running code.

Each part of a trainer is `Stateful`, with fixed keys. `capture` and `restore` work by reflection, for objects
that are not ours: a user's estimator or objective, Gymnasium's environments and the global random generators.
"""

import inspect
import random
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import PurePath
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

_PLAIN = (type(None), bool, int, float, str, bytes)
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
MAX_DEPTH = 24

State = dict[str, Any]
"""Numbers, text, tensors, and lists and dicts of those."""


class Stateful(Protocol):
    """Something that a checkpoint saves. Its keys are part of the checkpoint format."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class StateMismatch(Exception):
    """Saved state lacks a key, or has one that nothing reads."""


def check_keys(saved: Iterable[str], expected: Iterable[str]) -> None:
    if missing := set(expected) - set(saved):
        raise StateMismatch(f"{min(missing)} is missing")
    if unknown := set(saved) - set(expected):
        raise StateMismatch(f"{min(unknown)} is unknown")


def load_state(part: Stateful, state: Mapping[str, Any]) -> None:
    check_keys(state, part.state_dict())
    part.load_state_dict(state)


def capture(value: Any, where: str = "", depth: int = 0) -> Any:
    """A plain value as it is, and any other as a kind and its contents. `where` names it for errors."""

    def inner(part: Any, name: str = "") -> Any:
        return capture(part, f"{where}.{name}" if name else where, depth + 1)

    if type(value) in _PLAIN:
        return value
    if depth > MAX_DEPTH:
        raise TypeError(f"{where} refers to itself")
    if isinstance(value, Tensor):
        return "tensor" if value.is_cpu else "device", value.detach().cpu()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return "array" if isinstance(value, np.ndarray) else "number", torch.from_numpy(np.array(value))
    if isinstance(value, dict):
        return "dict", [(inner(key), inner(item)) for key, item in value.items()]
    if isinstance(value, deque):
        return "deque", (list(map(inner, value)), value.maxlen)
    if isinstance(value, list | tuple | set | frozenset):
        return next(name for name, kind in _SEQUENCES.items() if isinstance(value, kind)), list(
            map(inner, value)
        )
    if isinstance(value, np.random.Generator):
        return "numpy generator", inner(value.bit_generator.state)
    if isinstance(value, torch.Generator):
        return "torch generator", value.get_state()
    if isinstance(value, random.Random):
        return "python generator", value.getstate()
    if _is_fixed(value):
        return "fixed", None
    if hasattr(value, "state_dict"):
        return "state_dict", inner(value.state_dict())
    if not hasattr(value, "__dict__"):
        raise TypeError(f"{where} is a {type(value).__name__}")
    return "object", {name: inner(attribute, name) for name, attribute in vars(value).items()}


def restore(fresh: Any, saved: Any) -> Any:
    """The captured value. An object is changed in place, so `fresh` is what a new run has in its place."""
    if type(saved) in _PLAIN:
        return saved
    kind, contents = saved
    if kind in ("tensor", "device"):
        if isinstance(fresh, torch.nn.Parameter):  # An optimizer may hold it.
            fresh.data.copy_(contents)
            return fresh
        return contents.cuda() if kind == "device" and torch.cuda.is_available() else contents
    if kind in ("array", "number"):
        return contents.numpy() if kind == "array" else contents.numpy()[()]
    if kind == "dict":
        result = fresh if isinstance(fresh, dict) else {}
        before, make_missing = dict(result), getattr(result, "default_factory", None) or (lambda: None)
        result.clear()
        for key, item in ((restore(None, key), item) for key, item in contents):
            result[key] = restore(before[key] if key in before else make_missing(), item)
        return result
    if kind == "deque":
        return deque((restore(None, item) for item in contents[0]), contents[1])
    if kind in _SEQUENCES:
        is_alike = isinstance(fresh, list | tuple) and len(fresh) == len(contents)
        items = map(restore, fresh if is_alike else [None] * len(contents), contents)
        return fresh._make(items) if hasattr(fresh, "_make") else _SEQUENCES[kind](items)
    if fresh is None:
        raise TypeError("an object that was made after the start cannot be made again")
    if kind == "numpy generator":
        fresh.bit_generator.state = restore(None, contents)
    elif kind == "torch generator":
        fresh.set_state(contents)
    elif kind == "python generator":
        fresh.setstate(contents)
    elif kind == "state_dict":
        fresh.load_state_dict(restore(None, contents))
    elif kind == "object":
        # A module keeps its own register of attributes, and a dataclass may be frozen.
        assign = setattr if isinstance(fresh, torch.nn.Module) else object.__setattr__
        for name, item in contents.items():
            assign(fresh, name, restore(getattr(fresh, name, None), item))
    return fresh


def _is_fixed(value: Any) -> bool:
    """Code, and settings that a constructor makes again."""
    is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    return is_code or isinstance(value, partial | PurePath | torch.device | torch.dtype)
