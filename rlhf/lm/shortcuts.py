"""Comparing a shortcut with the plain computation."""

from collections.abc import Callable

from torch import Tensor

from rlhf.core.budget import is_out_of_memory
from rlhf.terminal import note

IN_FP32 = 1e-3
# Two orders of summing differ by up to about 1% in bf16.
IN_BF16 = 0.03


def mismatch(shortcut: Callable[[], Tensor], expected: Tensor) -> str | None:
    """Why `shortcut` does not give `expected` [rows, size] in fp32, if it does not."""
    # Rows can share a large constant part, which would hide an error in the part that varies.
    return _fault(shortcut, expected, IN_FP32 * (expected - expected.mean(dim=0)).norm())


def passes_check(name: str, shortcut: Callable[[], Tensor], expected: Tensor) -> bool:
    """For a shortcut that exists only on a GPU, at its first use."""
    if reason := _fault(shortcut, expected, IN_BF16 * expected.float().norm()):
        note(f"{name} is not used: {reason}.")
    return reason is None


def _fault(shortcut: Callable[[], Tensor], expected: Tensor, allowed: Tensor) -> str | None:
    try:
        return None if (shortcut().float() - expected.float()).norm() <= allowed else "its numbers differ"
    except Exception as error:  # Any model that the shortcut does not suit may fail in its own way.
        if is_out_of_memory(error):
            raise
        return f"it raised {type(error).__name__}"
