"""When a recording is used, with a stand-in for CUDA's graphs."""

import warnings
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

from rlhf.rollouts.graphs import Graphs


@pytest.fixture(autouse=True)
def graph(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", graph := Mock())
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext())
    for name in ("get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    return graph


def test_a_size_is_recorded_once_until_what_it_reads_moves(graph):
    graphs = Graphs()
    for inputs, rows in [("a", 8), ("a", 16), ("a", 8), ("b", 8)]:
        graphs.reading(inputs)
        graphs.run(lambda: (torch.ones(2),), rows)
    assert graph.call_count == 3 and list(graphs.recorded) == [8]


def test_a_recording_that_differs_from_the_plain_step_is_not_used(capsys):
    graphs, values = Graphs(), iter([1.0, -1.0, 2.0, 3.0])
    assert [graphs.run(lambda: (torch.tensor(next(values)),), 8)[0] for _ in range(2)] == [2, 3]
    assert capsys.readouterr().err.count("Replaying the decode step is not used") == 1


def test_a_step_that_synchronises_is_never_captured(graph):
    def step():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return (torch.ones(()),)

    with pytest.warns(UserWarning):
        assert Graphs().run(step, 8) == (1,)
    graph.assert_not_called()
