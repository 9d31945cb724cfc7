"""Replaying a decode step as a CUDA graph, which saves launching its hundreds of kernels one by one."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from rlhf.lm.shortcuts import passes_check

Step = Callable[[], Tensor]
"""It reads and writes only tensors that stay in place, and gives the same result when it is run twice."""


def record_graph(step: Step) -> Step:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


class Replayer:
    """Each new shape runs plainly once, and its recording is used only if it gives that result too."""

    def __init__(self, record: Callable[[Step], Step] | None) -> None:
        self._record = record
        self._shape: Hashable = None
        self._replay: Step | None = None

    def __call__(self, step: Step, shape: Hashable) -> Tensor:
        if self._replay is not None and shape == self._shape:
            return self._replay()
        self.forget()
        expected, record = step(), self._record

        def first_replay() -> Tensor:
            assert record is not None
            self._replay, self._shape = record(step), shape
            return self._replay()

        if record is not None and not passes_check("Replaying the decode step", first_replay, expected):
            self._record = self._replay = None
        return expected

    def forget(self) -> None:
        """Free the recording, and the tensors that it holds."""
        self._replay = None
