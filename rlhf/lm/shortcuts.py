"""The check on a shortcut that exists only on a GPU. It runs at the shortcut's first use."""

from collections.abc import Callable

from torch import Tensor

from rlhf.core.budget import is_out_of_memory
from rlhf.terminal import note

# Two orders of summing differ by up to about 1% in bf16.
TOLERANCE = 0.03


def passes_check(name: str, shortcut: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        if (shortcut().float() - expected.float()).norm() <= TOLERANCE * expected.float().norm():
            return True
        reason = "its numbers differ"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = f"it raised {type(error).__name__}"
    note(f"{name} is not used: {reason}.")
    return False
