"""Importing and calling what users write: reward functions, estimators, objectives and environments."""

import importlib
import multiprocessing
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from rlhf.errors import UserError, did_you_mean

NOT_STORED = "(…)"
"""Ends the reference to a callable that holds values, so that its name alone cannot bring it back."""
_PACKAGE = str(Path(__file__).parent) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep

# A user's file is imported as a submodule of this one, under a name that spells out its path. So a child
# process that unpickles one of its functions imports this module first, and then finds the file.
__path__: list[str] = []
_sources: dict[str, bytes] = {}
"""What each file held when it was imported, by its module's name."""


class _UserFiles(SourceFileLoader):
    """The finder and the loader of those submodules."""

    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        parent, _dot, spelled = name.rpartition(".")
        if parent != __name__ or not re.fullmatch(r"([0-9a-f]{2})+", spelled):
            return None
        file = os.fsdecode(bytes.fromhex(spelled))
        loader: Any = cls(name, file)  # The stubs ask for `load_module`, which Python 3.15 has removed.
        return spec_from_file_location(name, file, loader=loader, submodule_search_locations=None)

    def get_code(self, fullname: str) -> CodeType:
        """Without a .pyc, which misses an edit that is made within a second and keeps the file's size."""
        _sources[fullname] = self.get_data(self.path)
        return self.source_to_code(_sources[fullname], self.path)


sys.meta_path.insert(0, _UserFiles)


def import_named(reference: str, kind: str) -> Callable[..., Any]:
    """What `file.py:name` or `module:name` names. `kind` is for messages, as in "reward function"."""
    home, name, bound = split_reference(reference)
    if bound:
        raise UserError(
            f"The {kind} {name} was given from Python, and a run does not store it or the values that it "
            "holds. Give it again, as in rlhf.evaluate(run, rewards=[{'function': …}])."
        )
    if not home:
        raise UserError(f"The {kind} {reference!r} must be given as file.py:name or module:name.")
    module = import_home(home, f"the {kind} {name}")
    found = getattr(module, name, None)
    if not callable(found):
        raise UserError(f"{home} has no {kind.split()[-1]} called {name}.{did_you_mean(name, vars(module))}")
    return found


def import_home(home: str, wanted: str) -> ModuleType:
    """A .py file or a module. A file runs once, until it is edited or `forget_user_files` is called."""
    is_file = home.endswith(".py")
    if is_file and not Path(home).is_file():
        raise UserError(f"There is no file {home} for {wanted}.")
    if is_file and (running := _running_module(home)):
        return running
    # As when Python runs a script, the user's code can import what lies beside it.
    if (folder := str(Path(home).parent if is_file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    with blamed_on(f"Importing {home} for {wanted}"):
        name = f"{__name__}.{os.fsencode(Path(home).resolve()).hex()}" if is_file else home
        if is_file and _sources.get(name) != Path(home).read_bytes():
            sys.modules.pop(name, None)
        return importlib.import_module(name)


def forget_user_files() -> None:
    """Each file runs anew when it is next imported, so that no run inherits another's variables."""
    _sources.clear()


def shield_pool_workers() -> None:
    """From the terminal's Ctrl-C, which would end a reward's process pool before the step is saved."""
    if "forkserver" in multiprocessing.get_all_start_methods():
        multiprocessing.set_forkserver_preload(["__main__", "rlhf.forkserver"])


def _running_module(file: str) -> ModuleType | None:
    """A script that trains and then evaluates with its own function would otherwise run itself for ever."""
    path = Path(file).resolve()
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "<module>" and Path(frame.f_code.co_filename).resolve() == path:
            return sys.modules.get(frame.f_globals["__name__"])
    return None


def is_library_file(file: str) -> bool:
    """Whether it belongs to Python, to this package or to an installed one, and so is not the user's."""
    is_installed = re.search(r"[/\\](site|dist)-packages[/\\]", file)
    return bool(is_installed) or file.startswith((_PACKAGE, _STANDARD_LIBRARY, "<frozen "))


def reference_to(code: str | Callable[..., Any]) -> str:
    """How a recipe file names something that was given from Python. It shows no value, which may be a key."""
    if isinstance(code, str):
        home, name, bound = split_reference(code)
        return f"{home}:{name}{NOT_STORED}" if bound else code
    named = definition_of(code)
    name, home = named.__name__, str(getattr(named, "__module__", None))
    module = sys.modules.get(home)
    is_importable = getattr(module, name, None) is code
    if home.startswith("rlhf.rewards.") and getattr(sys.modules["rlhf.rewards"], name, None) is named:
        home = "rlhf.rewards"
    elif (file := getattr(module, "__file__", None)) and not is_library_file(file):
        home = file
    return f"{home}:{name}" + NOT_STORED * (not is_importable or (home == "__main__"))


def definition_of(code: Callable[..., Any]) -> Any:
    """The function or the class behind a callable."""
    while isinstance(code, partial):
        code = code.func
    return code if hasattr(code, "__name__") else type(code)


def split_reference(reference: str) -> tuple[str, str, str]:
    """The file or module, the name, and what is bound to it. Format 1 spelled the bound values out."""
    if found := re.fullmatch(r"(.*?):([\w<>]+)(\((?:…|\(.*)\))", reference, re.DOTALL):
        return found[1], found[2], found[3]
    home, _, name = reference.rpartition(":")
    return home, name, ""


@contextmanager
def blamed_on(subject: str, rule: str = "") -> Iterator[None]:
    """An error or a `sys.exit` in this block becomes a message, with the last line of the user's code.

    If it passed no such line, their code probably returned the wrong thing, so `rule` is shown.
    """
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        frames = [at for at in traceback.extract_tb(error.__traceback__) if not is_library_file(at.filename)]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else rule and f". {rule}"
        if isinstance(error, SystemExit):
            raise UserError(f"{subject} called sys.exit({error.code!r}){where}") from error
        raise UserError(f"{subject} raised {type(error).__name__}: {error}{where}") from error
