"""A decode step as a CUDA graph, so that a token costs one launch in place of hundreds."""

import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from rlhf.models.checks import passes_check
from rlhf.terminal import note

Step = Callable[[], tuple[Tensor, ...]]
"""It reads only tensors that stay in place, and gives the same results twice. The last are its states."""


class Graphs:
    """Each batch size is recorded once. All recordings share their working memory."""

    def __init__(self) -> None:
        self.recorded: dict[int, tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]] = {}
        self._inputs: Hashable = None
        self._can_record = True

    def reading(self, inputs: Hashable) -> None:
        """Recordings hold addresses and constants, which `inputs` lists. A change discards them."""
        if inputs != self._inputs:
            self._inputs, self.recorded = inputs, {}

    def run(self, step: Step, rows: int) -> tuple[Tensor, ...]:
        """The results hold until the next call."""
        if rows not in self.recorded and self._can_record:
            self._record(step, rows)
        if rows not in self.recorded:
            return step()
        graph, results = self.recorded[rows]
        graph.replay()
        return results

    def _record(self, step: Step, rows: int) -> None:
        # A capture that fails leaves CUDA unsafe to go on with, so its usual cause is ruled out first.
        expected, synchronises = _run_plainly(step)
        if synchronises:
            self._can_record = False
            note("CUDA graphs are not used: this model waits for the GPU in the middle of a step.")
            return
        pool = next((graph.pool() for graph, _ in self.recorded.values()), None)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, capture_error_mode="thread_local"):
            results = step()
        graph.replay()
        self._can_record = passes_check("Replaying the decode step", lambda: results[-1], expected[-1])
        self.recorded = self.recorded | {rows: (graph, results)} if self._can_record else {}


def _run_plainly(step: Step) -> tuple[tuple[Tensor, ...], bool]:
    """Its results, and whether it synchronised. This also compiles its kernels, which a capture cannot."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            results = step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return results, any("called a synchronizing" in str(warning.message) for warning in caught)
