"""Bad input to `pack_topk`, `merge_topk`, `write_mla` and `write_indexer`, and the first two working together."""

import pytest
import torch

import hal

BACKEND = hal.get_backend("reference")
FP8 = torch.float8_e4m3fn


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def wide(columns):
    return torch.zeros(1).expand(2, columns)


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        ({"scores": wide(2**24 + 1), "shard": hal.Shard(0, 1)}, r"below 2\^24.*reach 16777216"),
        ({"scores": wide(2**21 + 1)}, r"below 2\^24.*reach 16777223"),
        ({"shard": hal.Shard(1, 2, 2**24)}, r"below 2\^24"),
        ({"shard": (0, 2)}, "shard must be"),
        ({"scores": torch.zeros(2, 9, dtype=torch.float64)}, "scores must"),
        ({"indices": torch.zeros(2, 3)}, "indices must"),
        ({"indices": ints([0, 1, 2])}, "indices must have shape"),
        ({"indices": ints([0, 1], [0, 1])}, "out must have shape"),
        ({"starts": ints(0, 0, 0)}, "starts must hold one value per row"),
        ({"indices": ints([0, 1, 2], [0, 9, 1])}, "indices.*within the row"),
        ({"starts": ints(0, 7)}, "indices.*within the row"),
        ({"starts": ints(-1, 0)}, "starts.*between 0 and 9"),
    ],
)
def test_a_bad_pack_writes_nothing(wrong, error):
    out = torch.full((2, 3, 2), 7.0)
    arguments = {"scores": wide(9), "indices": ints([0, 1, 2], [2, -1, 0]), "shard": hal.Shard(7, 8), "out": out}
    with hal.checked(), pytest.raises(hal.InvalidInput, match=error):
        BACKEND.pack_topk(**arguments | wrong)
    assert out.eq(7).all()


def test_the_last_exact_position_is_packed():
    candidates = BACKEND.pack_topk(wide(2**21), ints([2**21 - 1], [-1]), hal.Shard(7, 8))
    assert BACKEND.merge_topk(candidates, 1).tolist() == [[2**24 - 1], [-1]]


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        ({"candidates": torch.zeros(2, 5, 3)}, "candidates must have shape"),
        ({"candidates": torch.zeros(5, 2)}, "candidates must have shape"),
        ({"candidates": torch.zeros(2, 5, 2).half()}, "candidates must"),
        ({"candidates": torch.zeros(1).expand(2**16, 2, 2**15, 2)}, "number of candidates"),
        ({"candidates": torch.full((2, 1, 2), 2.0**24)}, r"whole positions below 2\^24"),
        ({"candidates": torch.full((2, 1, 2), 0.5)}, r"whole positions below 2\^24"),
        ({"k": 0}, "k must be at least 1"),
        ({"k": 4}, "out must have shape"),
        ({"order": "score"}, "order must be"),
    ],
)
def test_a_bad_merge_writes_nothing(wrong, error):
    out = torch.full((2, 3), -7, dtype=torch.int32)
    with hal.checked(), pytest.raises(hal.InvalidInput, match=error):
        BACKEND.merge_topk(**{"candidates": torch.zeros(4, 2, 1, 2), "k": 3, "out": out} | wrong)
    assert out.eq(-7).all()


def test_draft_tokens_are_counted_back_before_the_row_is_shared_out():
    scores, ends, packed = torch.arange(14.0).repeat(3, 1), ints(12, 13, 14), []
    for shard in (hal.Shard(0, 2), hal.Shard(1, 2)):
        local = scores[:, shard.rank :: 2]
        packed.append(BACKEND.pack_topk(local, BACKEND.topk(local, 2, ends=shard.local_lengths(ends)), shard))
    assert BACKEND.merge_topk(torch.stack(packed), 2, order="index").tolist() == [[10, 11], [11, 12], [12, 13]]


@pytest.mark.parametrize(
    ("op", "wrong", "error"),
    [
        ("write_mla", {"latent": torch.ones(2, 576)}, "latent must have shape"),
        ("write_mla", {"rope": torch.ones(2, 64).half()}, "rope must"),
        ("write_mla", {"rope": torch.ones(1, 64)}, "rope must have a row for each of 2 slots"),
        ("write_mla", {"scale_format": "e8m0"}, "scale_format must be"),
        ("write_mla", {"cache": hal.IndexerCache(torch.zeros(2, 4, 128))}, "cache must be"),
        ("write_mla", {"slots": ints(1, 8)}, "below 8"),
        ("write_indexer", {"keys": torch.ones(2, 132)}, "keys must have shape"),
        ("write_indexer", {"keys": torch.ones(2, 128).to(FP8)}, "keys must"),
        ("write_indexer", {"slots": ints(3, 3)}, "different from the slots before it"),
        ("write_indexer", {"slots": torch.zeros(2)}, "slots must"),
        ("write_indexer", {"cache": hal.IndexerCache(torch.zeros(2, 4, 128).to(FP8), wide(4))}, "cache.scales"),
    ],
)
def test_a_bad_write_writes_nothing(op, wrong, error):
    kind, width, rows = {
        "write_mla": (hal.MLACache, 656, {"latent": torch.ones(2, 512), "rope": torch.ones(2, 64)}),
        "write_indexer": (hal.IndexerCache, 132, {"keys": torch.ones(2, 128)}),
    }[op]
    packed = torch.zeros(2, 4, width, dtype=torch.uint8)
    with hal.checked(), pytest.raises(hal.InvalidInput, match=error):
        getattr(BACKEND, op)(**{"cache": kind.from_packed(packed), "slots": ints(1, 6), **rows} | wrong)
    assert not packed.any()
