"""What counts as a change in a user's code, and what does not."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.runs.fingerprint import changed_names, fingerprint

NOTEBOOK = """
import dataclasses, functools, re, threading
import numpy as np
import torch

PATTERN, LOCK, WORDS = re.compile("a+"), threading.Lock(), {"x", "y", 101}
TABLE, ARRAY, TENSOR = {n: [n, 102] for n in range(50)}, np.array([103.0]), torch.tensor([104])
UNUSED = 900

@dataclasses.dataclass
class Settings:
    weight: float = 105

class Base:
    def bonus(self):
        return 106

class Scorer(Base):
    FLOOR = 107

    def __init__(self, scale):
        self.scale = scale

    @property
    def offset(self):
        return 108

@functools.cache
def helper(text, default=109):
    return helper(text[1:]) + 110 if text else default

SCORER, SETTINGS, CHECKS = Scorer(111), Settings(), [lambda: 112]

def make(closed):
    def reward(completions, bound):
        used = PATTERN, LOCK, WORDS, TABLE, ARRAY, TENSOR, SCORER, SETTINGS, CHECKS
        return [helper(text) + closed + 113 for text in completions]
    return reward

reward = functools.partial(make(114), bound={"key": 115})
"""


def run_cell(source, name="<cell-1>"):
    exec(compile(source, name, "exec"), names := {"__name__": "__main__"})
    return fingerprint(names["reward"])


@pytest.mark.parametrize("old", [*map(str, range(101, 116)), "a+", "key"])
def test_all_that_a_function_reads_counts(old):
    assert changed_names(run_cell(NOTEBOOK), run_cell(NOTEBOOK.replace(old, "777")))


def test_the_same_code_in_another_cell_is_the_same():
    assert run_cell(NOTEBOOK) == run_cell("# Again.\n\n" + NOTEBOOK.replace("900", "901"), "<cell-9>")


def test_another_python_compares_only_the_data(monkeypatch):
    """The first source has what an older Python has: other bytecode, and other objects of its own."""
    source = (
        "import typing\nKIND, CHECKS = {}, [lambda: {}] * 40\nLIMIT = {}\ndef reward(): KIND, CHECKS, LIMIT"
    )
    with monkeypatch.context() as patch:
        patch.setattr("rlhf.runs.fingerprint._PYTHON", "#python3.0")
        stored = run_cell(source.format("typing.List[int]", 1, 5))
    assert changed_names(stored, run_cell(source.format("list[int]", 2, 5))) == []
    assert changed_names(stored, run_cell(source.format("list[int]", 2, 6))) == ["/LIMIT"]


@pytest.mark.parametrize(
    "source",
    [
        "import beside\ndef reward(): return beside.score()",
        "from beside import score\ndef reward(): return score()",
        "def reward():\n    import beside\n    return beside.score()",
    ],
)
def test_a_module_that_it_calls_counts(tmp_path, monkeypatch, source):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "beside.py").write_text("import deeper\ndef score(): return deeper.LIMIT")
    found = []
    for limit in (1, 1, 22):
        (tmp_path / "deeper.py").write_text(f"LIMIT = {limit}")
        found.append(run_cell(source))
        for name in ("beside", "deeper"):
            sys.modules.pop(name, None)
    assert found[0] == found[1] and changed_names(found[0], found[2])


DATA = st.recursive(
    st.none() | st.integers() | st.text("ab", max_size=2),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("ab", max_size=2), inner),
    max_leaves=8,
)


@given(DATA, DATA)
def test_plain_data_has_changed_if_and_only_if_it_differs(old, new):
    before, after = (run_cell(f"VALUE = {value!r}\ndef reward(): return VALUE") for value in (old, new))
    assert bool(changed_names(before, after)) == (old != new)
