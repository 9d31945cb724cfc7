"""Importing and calling what users write: reward functions, estimators, objectives and environments."""

import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.errors import UserError, did_you_mean

_PACKAGE = str(Path(__file__).parent)


def import_named(reference: str, kind: str) -> Callable[..., Any]:
    """What `file.py:name` or `module:name` names. `kind` is for messages, as in "reward function"."""
    home, _, name = reference.rpartition(":")
    if not home:
        raise UserError(f"The {kind} {reference!r} must be given as file.py:name or module:name.")
    module = import_home(home, f"the {kind} {name}")
    found = getattr(module, name, None)
    if not callable(found):
        raise UserError(f"{home} has no {kind.split()[-1]} called {name}.{did_you_mean(name, vars(module))}")
    return found


def import_home(home: str, wanted: str) -> ModuleType:
    """A .py file or a module."""
    is_file = home.endswith(".py")
    if is_file and not Path(home).is_file():
        raise UserError(f"There is no file {home} for {wanted}.")
    if is_file and (running := _running_module(home)):
        return running
    # As when Python runs a script, the user's code can import what lies beside it.
    if (folder := str(Path(home).parent if is_file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    with blamed_on(f"Importing {home} for {wanted}"):
        if not is_file:
            return importlib.import_module(home)
        spec = importlib.util.spec_from_file_location(f"rlhf_user_{Path(home).stem}", home)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def _running_module(file: str) -> ModuleType | None:
    """A script that trains and then evaluates with its own function would otherwise run itself for ever."""
    path = Path(file).resolve()
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "<module>" and Path(frame.f_code.co_filename).resolve() == path:
            return sys.modules.get(frame.f_globals["__name__"])
    return None


def reference_to(code: str | Callable[..., Any]) -> str:
    """How a recipe file would name something that was given from Python."""
    if isinstance(code, str):
        return code
    if isinstance(code, partial):
        return f"{reference_to(code.func)}{code.args, code.keywords}"
    named = code if inspect.isroutine(code) or inspect.isclass(code) else type(code)
    home = named.__code__.co_filename if inspect.isfunction(named) else named.__module__
    return f"{home}:{named.__name__}"


@contextmanager
def blamed_on(subject: str, rule: str = "") -> Iterator[None]:
    """An error in this block becomes a message, with the last line of the user's code that it passed.

    If it passed none, their code probably returned the wrong thing, so `rule` is shown.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        own = [
            at
            for at in traceback.extract_tb(error.__traceback__)
            if not at.filename.startswith(_PACKAGE)
            and not re.search("site-packages|importlib|contextlib", at.filename)
        ]
        index = f" ({own[-1].filename}, line {own[-1].lineno})" if own else rule and f". {rule}"
        raise UserError(f"{subject} raised {type(error).__name__}: {error}{index}") from error
