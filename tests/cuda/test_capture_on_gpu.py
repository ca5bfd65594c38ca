"""`Backend.capture` with real CUDA graphs."""

import gc

import pytest
import torch

import hal

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_an_older_graph_that_is_garbage_does_not_spoil_a_capture():
    backend, counter = hal.get_backend("cuda"), torch.zeros(1, device="cuda")
    batch = hal.Batch.from_lengths(torch.zeros(1, 1, dtype=torch.int32, device="cuda"), [1])
    older = [backend.capture(lambda: counter * 2, batch)]

    def step():
        if torch.cuda.is_current_stream_capturing():
            cycle = [older.pop()]
            cycle.append(cycle)
            del cycle
            assert [[] for _ in range(1_000_000)], "so many new lists would start a full collection"
        return counter + 1

    graph = backend.capture(step, batch)
    counter.fill_(5)
    graph.replay()
    assert graph.result.item() == 6
    assert gc.isenabled()
