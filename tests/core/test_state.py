import io
from collections import deque

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.core.state import capture, restore

KEYS = st.integers() | st.text(max_size=3) | st.tuples(st.integers(), st.booleans())
VALUES = st.recursive(
    KEYS | st.none() | st.floats(allow_nan=False) | st.sets(KEYS, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.builds(deque, st.lists(inner, max_size=3))
    ),
    max_leaves=8,
)


def through_a_file(value, fresh=None):
    torch.save(capture(value), file := io.BytesIO())
    return restore(fresh, torch.load(io.BytesIO(file.getvalue()), weights_only=True))


@given(VALUES, VALUES)
def test_data_comes_back_equal_whatever_was_in_its_place(value, fresh):
    assert through_a_file(value, fresh) == value


def test_arrays_and_numbers_keep_their_types():
    array, number = through_a_file([np.arange(3, dtype=np.int16), np.float32(0.1)])
    assert (array.dtype, array.tolist(), type(number), number) == (
        np.int16,
        [0, 1, 2],
        np.float32,
        np.float32(0.1),
    )


class Learned:
    def __init__(self):
        self.value = torch.nn.Parameter(torch.ones(1))
        self.optimizer = torch.optim.Adam([self.value], lr=0.1)

    def step(self):
        self.optimizer.zero_grad()
        self.value.square().backward()
        self.optimizer.step()
        return self.value.item()


def test_an_optimizer_goes_on_with_its_own_parameter():
    original = Learned()
    original.step()
    assert through_a_file(original, Learned()).step() == original.step()
