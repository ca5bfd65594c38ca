"""Ways round validation, or to a stale result, that are closed."""

import dataclasses

import pytest
import torch

import hal

Q = torch.ones(2, 1, 8)


@pytest.fixture
def backend():
    return hal.get_backend("reference")


@pytest.fixture
def cache():
    return hal.KVCache(torch.zeros(2, 4, 1, 8), torch.arange(8.0).view(2, 4, 1, 1).expand(2, 4, 1, 8))


@pytest.fixture
def batch():
    return hal.Batch.from_lengths(torch.tensor([[0], [1]]), [1, 1])


def test_a_replaced_table_is_validated(backend, cache, batch):
    backend.decode(Q, cache, batch)
    batch.page_table = batch.page_table.float()
    with pytest.raises(hal.InvalidInput, match="page_table must have dtype"):
        backend.decode(Q, cache, batch)


def test_host_lengths_must_agree_with_an_even_batch(backend, cache, batch):
    uneven = hal.Batch(batch.page_table, batch.kv_lens, host_q_lens=[0, 2])
    with pytest.raises(hal.InvalidInput, match="host_q_lens must all be T / B"):
        backend.chunked_prefill(Q, cache, uneven)


def test_checked_reports_a_scale_of_zero(backend, cache, batch):
    fp8 = cache.k.to(torch.float8_e4m3fn)
    with hal.checked(), pytest.raises(hal.InvalidInput, match="k_scale must be finite and above 0"):
        backend.decode(Q, hal.KVCache(fp8, fp8, torch.tensor(0.0), 1.0), batch)


def test_an_eager_replay_refreshes_a_dataclass(backend, cache, batch):
    result = dataclasses.make_dataclass("Result", ["out"])
    graph = backend.capture(lambda: result(backend.decode(Q, cache, batch)), batch)
    batch.update_(kv_lens=[3, 2])
    assert graph.replay().out[:, 0, 0].tolist() == pytest.approx([1, 4.5])
