"""Hashes of a user's callable: its code, and all that it calls, closes over, binds or reads as a global.

Each thing has its own entry, under a name such as `/helper/THRESHOLD`. So a resume can say what changed,
and can leave out a counter or a cache. A library's code counts by its name alone.
"""

import dataclasses
import dis
import hashlib
import inspect
import os
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from functools import cached_property, partial
from importlib.util import find_spec
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from pydantic import BaseModel

from rlhf.user_code import is_library_file

Fingerprint = dict[str, str | None]
"""A hash by name. None marks a variable, which changed while the run went on and so does not count."""

FILE = "#file"
# Bytecode and the standard library's own names differ by release, so only the same Python compares them.
_PYTHON = "#python{}.{}".format(*sys.version_info)
_ANNOTATIONS = ("__annotate__", "__annotate_func__")  # They close over their class's line numbers.
_LITERALS = (type(None), type(...), Number, bytes, range, date, time, timedelta, Enum)
MAX_DEPTH, MAX_ITEMS_BY_NAME, MAX_TENSOR_SAMPLES = 40, 32, 4096


def fingerprint(code: object) -> Fingerprint:
    walk = _Walk(code)
    walk.record("", code, 0)
    return dict(walk.entries)


def changed_names(stored: Fingerprint, current: Fingerprint) -> list[str]:
    """A name that only one of them has is left out: what reads it has changed too, or it was made later."""
    return [name for name, value in stored.items() if value and current.get(name) not in (None, value)]


def with_variables(entries: Fingerprint, variables: list[str]) -> Fingerprint:
    """`entries`, in which these names and all under them no longer count."""
    inside = tuple(name + mark for name in variables for mark in "/#")
    marked = entries | dict.fromkeys(variables)
    return {name: value for name, value in marked.items() if not name.startswith(inside)}


def short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


class _Walk:
    def __init__(self, root: object) -> None:
        self.entries: dict[str, str] = {}
        self._root = root
        self._seen: dict[int, tuple[object, str]] = {}
        """Holding each object keeps its id from being used again."""
        self._folder: Path | None = None
        """Of the function in hand."""

    def record(self, name: str, value: Any, depth: int) -> None:
        try:
            self.entries[name] = short_hash(self._describe(name, value, depth + 1))
        except Exception:  # It may be any object, such as a proxy that fails on every attribute.
            self.entries[name] = short_hash(type(value).__name__)

    def _describe(self, name: str, value: Any, depth: int) -> object:
        """What stands for `value` itself. Its parts get entries under `name`."""
        if isinstance(value, str | PurePath):
            return self._portable(str(value))
        if isinstance(value, _LITERALS):
            return repr(value)
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if depth > MAX_DEPTH:
            return None
        is_shared = not isinstance(value, tuple | frozenset)  # Python may or may not merge equal ones.
        if is_shared and id(value) in self._seen:
            first = self._seen[id(value)][1]
            return self._in_this_python(name, first) if callable(value) else first
        self._seen[id(value)] = value, name
        if isinstance(value, dict | list | tuple | deque | set | frozenset):
            return self._container(name, value, depth)
        if isinstance(value, FunctionType):
            return self._function(name, value, depth)
        label, parts = self._parts(value)
        self._record_parts(name, parts.items(), depth)
        return self._in_this_python(name, label) if isinstance(label, str) else label

    def _record_parts(self, name: str, parts: Iterable[tuple[str, object]], depth: int) -> None:
        """By name, since a shared object is named where it is first met, and compilers differ in order."""
        for key, part in sorted(parts, key=lambda part: str(part[0])):
            if key not in _ANNOTATIONS:
                self.record(f"{name}/{key}", part, depth)

    def _in_this_python(self, name: str, description: object) -> str:
        self.entries[name + _PYTHON] = short_hash(description)
        return "object"

    def _portable(self, text: str) -> str:
        """A path in the project moves with it."""
        is_near = self._folder and text.startswith(f"{self._folder.parent}{os.sep}")
        return os.path.relpath(text, self._folder) if is_near else text

    def _container(self, name: str, value: Any, depth: int) -> object:
        """The items of a small one get entries of their own, since one of them may be a counter."""
        holds_objects = False

        def whole(item: object) -> str:
            nonlocal holds_objects
            if type(item) in (str, int, float):
                return repr(item)
            outer, self.entries = self.entries, {}
            self.record("", item, depth)
            inner, self.entries = self.entries, outer
            holds_objects |= any(key.endswith(_PYTHON) for key in inner)
            return short_hash(sorted(entry for entry in inner.items() if FILE not in entry[0]))

        def described(*description: object) -> object:
            return self._in_this_python(name, description) if holds_objects else description

        if isinstance(value, set | frozenset):
            return described("set", sorted(map(whole, list(value))))
        is_dict = isinstance(value, dict)
        items = [(whole(key), item) for key, item in list(value.items() if is_dict else enumerate(value))]
        if len(items) > MAX_ITEMS_BY_NAME or name.count("/[") > 1:
            return described(is_dict, sorted((key, whole(item)) for key, item in items))
        for key, item in items:
            self.record(f"{name}/[{short_hash(key)}]", item, depth)  # A key may be a secret.
        return described(is_dict, sorted(key for key, _ in items))

    def _function(self, name: str, function: FunctionType, depth: int) -> object:
        code, parts = function.__code__, dict(vars(function))
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                parts[variable] = cell.cell_contents
        if is_library_file(code.co_filename):
            if not _library_name(function).startswith("rlhf:"):
                self._record_parts(name, parts.items(), depth)
            return self._in_this_python(name, _library_name(function))

        outer, file = self._folder, function.__globals__.get("__file__")
        self._folder = file and Path(file).absolute().parent
        instructions = list(_instructions(code))
        for step in instructions:
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
                parts[step.argval] = function.__globals__[step.argval]
        parts |= {"defaults": function.__defaults__, "keyword defaults": function.__kwdefaults__}
        attributes = {step.argval for step in instructions if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        self._record_parts(name, _through_modules(parts, sorted(attributes)), depth)
        for module, source in _imported_sources(code, set()):
            self.entries[f"{name}/{module}{FILE}"] = short_hash(source)
        self._folder = outer
        return self._in_this_python(name, _bytecode(code))

    def _parts(self, value: Any) -> tuple[object, Mapping[str, object]]:
        """For any other object, a label (text) or its contents, and its parts by name."""
        kind = type(value)
        if isinstance(value, ModuleType):
            return _user_source(value) or value.__name__, {}
        if isinstance(value, partial):
            return sorted(value.keywords), {"func": value.func, "args": value.args, **value.keywords}
        if inspect.isclass(value):
            if _is_library_class(value):
                return _library_name(value), {}
            members = {key: item for key, item in vars(value).items() if callable(item) or key[:2] != "__"}
            return "class", members | {"bases": value.__bases__}
        if isinstance(value, property | cached_property | staticmethod | classmethod):
            return "method", {key: getattr(value, key, None) for key in ("fget", "func", "__func__")}
        if inspect.ismethod(value) or inspect.isbuiltin(value):
            return value.__name__, {"self": value.__self__, "method": getattr(value, "__func__", None)}
        slots = {key: getattr(value, key, None) for key in getattr(kind, "__slots__", ()) if key[:2] != "__"}
        attributes = slots | dict(getattr(value, "__dict__", {}))
        is_record = dataclasses.is_dataclass(value) or isinstance(
            value, SimpleNamespace | Namespace | BaseModel
        )
        if "__wrapped__" in attributes and _is_library_class(kind):
            return "wrapper", {"__wrapped__": attributes["__wrapped__"]}
        if is_record or value is self._root or not _is_library_class(kind):
            return "object", attributes | {"class": kind}
        return _library_object(value, attributes)


def _library_object(value: Any, attributes: Mapping[str, object]) -> tuple[object, Mapping[str, object]]:
    """Arrays and models count by their contents. Clients, locks and files differ in every process."""
    kind = type(value)
    if hasattr(kind, "detach") and hasattr(kind, "numel"):
        stride = value.numel() // MAX_TENSOR_SAMPLES + 1
        return (tuple(value.shape), value.detach().flatten()[::stride].tolist()), {}
    if hasattr(kind, "__array__"):
        array = value.__array__()
        contents = array.tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).hexdigest()
        return (array.shape, contents), {}
    for key in ("name_or_path", "model"):
        if key in attributes:
            return kind.__name__, {key: attributes[key]}
    return kind.__name__, {"weights": value.state_dict()} if "_parameters" in attributes else {}


def _library_name(definition: Any) -> str:
    """Without its module, which an upgrade may rename."""
    return f"{str(definition.__module__).partition('.')[0]}:{definition.__qualname__}"


def _is_library_class(kind: type) -> bool:
    if kind.__module__ == "__main__":
        return False
    if file := getattr(sys.modules.get(kind.__module__), "__file__", None):
        return is_library_file(file)
    methods = [member for member in vars(kind).values() if isinstance(member, FunctionType)]
    return all(is_library_file(method.__code__.co_filename) for method in methods)


def _user_source(module: ModuleType) -> bytes | None:
    file = vars(module).get("__file__")
    return Path(file).read_bytes() if file and not is_library_file(file) else None


def _through_modules(
    parts: Mapping[str, object], attributes: list[str], depth: int = 0
) -> Iterator[tuple[str, object]]:
    """`parts`, with a module of the user's replaced by those of its `attributes` that it has."""
    for key, part in parts.items():
        file = vars(part).get("__file__") if isinstance(part, ModuleType) else None
        if isinstance(part, ModuleType) and not (file and is_library_file(file)) and depth < 4:
            is_builtin = part.__name__ in sys.builtin_module_names
            used = {f"{key}.{name}": vars(part)[name] for name in attributes if name in vars(part)}
            if used and not is_builtin:
                yield from _through_modules(used, attributes, depth + 1)
                continue
        if key not in ("__file__", "__name__"):
            yield key, part


def _imported_sources(code: CodeType, seen: set[str]) -> Iterator[tuple[str, list[bytes]]]:
    """The user's modules that `code` imports when it runs, and those that they import."""
    for step in _instructions(code):
        if step.opname != "IMPORT_NAME" or (module := step.argval.partition(".")[0]) in seen:
            continue
        seen.add(module)
        with suppress(ValueError, ImportError, OSError, SyntaxError):
            spec = find_spec(module)
            if spec is None or (spec.origin and (not spec.has_location or is_library_file(spec.origin))):
                continue
            folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
            files = [file for at in folders if not is_library_file(f"{at}/") for file in at.rglob("*.py")]
            sources = [file.read_bytes() for file in (sorted(files) if folders else [Path(str(spec.origin))])]
            yield module, sources
            for source in sources:
                yield from _imported_sources(compile(source, module, "exec"), seen)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _bytecode(code: object) -> object:
    """Without the file's name and line numbers, which differ each time that a notebook's cell runs."""
    if isinstance(code, frozenset):
        return sorted(map(repr, code))
    if not isinstance(code, CodeType):
        return repr(code)
    return code.co_code, code.co_names, code.co_varnames, list(map(_bytecode, code.co_consts))
