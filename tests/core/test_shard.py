"""Which tokens a rank holds, and the batch that says so."""

import numpy as np
import pytest
import torch

import hal


@pytest.mark.parametrize(("world_size", "interleave"), [(1, 1), (2, 1), (3, 2), (4, 64)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_tokens_are_dealt_to_the_ranks_in_runs(world_size, interleave, dtype):
    owners = [rank for _ in range(3) for rank in range(world_size) for _ in range(interleave)]
    positions = torch.arange(len(owners), dtype=dtype)
    for rank in range(world_size):
        shard, mine = hal.Shard(rank, world_size, interleave), [j for j, owner in enumerate(owners) if owner == rank]
        for method, values, expected in [
            (shard.to_global, positions[: len(mine)], mine),
            (shard.to_local, positions, [mine.index(j) if j in mine else -1 for j in range(len(owners))]),
            (shard.local_lengths, positions, [owners[:length].count(rank) for length in range(len(owners))]),
        ]:
            assert method(values).dtype == dtype
            assert method(values).tolist() == [method(value) for value in values.tolist()] == expected


def test_negative_values_are_padding():
    shard, values = hal.Shard(1, 2), torch.tensor([[-1, -3]])
    assert shard.to_local(values).tolist() == shard.to_global(values).tolist() == [[-1, -1]]
    assert shard.local_lengths(values).tolist() == [[0, 0]]


def test_numpy_ints_make_the_same_shard():
    assert repr(hal.Shard(*np.array([1, 2, 64]))) == repr(hal.Shard(1, 2, 64))


def test_unpaged_sequences_take_up_their_local_lengths():
    batch = hal.Batch.from_lengths(None, [5, 1, 8], shard=hal.Shard(1, 2, 2))
    assert (batch.kv_lens.tolist(), batch.kv_starts.tolist()) == ([5, 1, 8], [0, 2, 2, 6])


BAD = {
    "rank must be below the world_size of 2, got 2": lambda: hal.Shard(2, 2),
    "rank must be at least 0": lambda: hal.Shard(-1, 2),
    "rank must be an int": lambda: hal.Shard(0.0, 2),
    "world_size must be at least 1": lambda: hal.Shard(0, 0),
    "interleave must be at least 1": lambda: hal.Shard(0, 2, 0),
    "interleave must be at most": lambda: hal.Shard(0, 4, 2**30),
    "positions must have dtype": lambda: hal.Shard(0, 2).to_local(torch.ones(2)),
    "lengths must be an int or a tensor of ints, got list": lambda: hal.Shard(0, 2).local_lengths([3]),
    "shard must be a hal.Shard, got tuple": lambda: hal.Batch.from_lengths(None, [1], shard=(0, 2)),
    "shard must be a hal.Shard, got int": lambda: hal.Batch(torch.tensor([[0]]), torch.tensor([1]), shard=1),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_shards(message):
    with pytest.raises(hal.InvalidInput, match=message):
        BAD[message]()
