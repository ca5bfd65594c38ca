"""An `out=` that shares memory with another tensor of its call is refused, and one that only interleaves is not."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal.ops.overlap import Layout, share_bytes

BATCH = hal.Batch(torch.tensor([[0], [1]]), torch.tensor([4, 4]))


@pytest.fixture
def backend():
    return hal.Registry().get_backend("reference")


def test_out_in_the_queries_or_the_cache_is_refused_on_first_and_repeated_calls(backend):
    pool = torch.randn(20, 2, 32)  # its rows are 256 bytes, so all these calls have one signature
    q, cache = pool[1:3], hal.KVCache(pool[4:8].view(2, 4, 1, 32), pool[8:12].view(2, 4, 1, 32))
    expected, before = backend.decode(q, cache, BATCH), pool[:12].clone()
    for first, name in [(1, "q"), (0, "q"), (2, "q"), (3, "cache.k"), (11, "cache.v")]:
        with pytest.raises(hal.InvalidInput, match=f"out must not share memory with {name}"):
            backend.decode(q, cache, BATCH, out=pool[first : first + 2])
        assert backend.decode(q, cache, BATCH, out=pool[12:14]).equal(expected)
    assert pool[:12].equal(before)
    assert backend._dispatcher.by_dispatch_key.cache_info().currsize == 2  # with and without `out`


def test_views_that_interleave_are_valid_until_they_meet(backend):
    fused, cache = torch.randn(2, 6, 32), hal.KVCache(*torch.randn(2, 2, 4, 1, 32))
    q, lse = fused[:, :2], fused[:, 5, :2]
    expected = backend.decode(q, cache, BATCH, return_lse=True)
    for head in (2, 3, 2):
        got = backend.decode(q, cache, BATCH, return_lse=True, out=(fused[:, head : head + 2], lse))
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    for head, message in [(1, "out must not share memory with q"), (4, "lse must not share memory with out")]:
        with pytest.raises(hal.InvalidInput, match=message):
            backend.decode(q, cache, BATCH, return_lse=True, out=(fused[:, head : head + 2], lse))


@pytest.mark.parametrize("form", [lambda parts: parts, list], ids=["stacked", "listed"])
def test_a_merge_may_write_into_exactly_one_of_its_parts(backend, form):
    outs, lses = torch.randn(3, 4, 4, 8), torch.randn(3, 4, 4)
    expected = backend.merge_attention(outs, lses)
    shifted = outs.view(12, 4, 8)[1:5]
    for out in [(shifted, lses[0]), (outs[1].transpose(0, 1), lses[0]), (outs[0], outs[1, :, :, 0])]:
        with pytest.raises(hal.InvalidInput, match="memory with"):
            backend.merge_attention(form(outs), form(lses), out=out)
    torch.testing.assert_close(backend.merge_attention(form(outs), form(lses), out=(outs[2], lses[1])), expected)


def test_topk_refuses_out_in_its_bounds_and_in_its_scores(backend, scores):
    buffer = torch.full((64,), 5, dtype=torch.int32)
    assert backend.topk(scores, 1, ends=buffer[:2], out=buffer[32:34, None]).tolist() == [[1], [0]]
    with pytest.raises(hal.InvalidInput, match="out must not share memory with ends"):
        backend.topk(scores, 1, ends=buffer[:2], out=buffer[:2, None])
    with pytest.raises(hal.InvalidInput, match="out must not share memory with scores"):
        backend.topk(scores, 1, out=scores.view(torch.int32)[:, :1])


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 4), min_size=1, max_size=3))
    strides = [draw(st.integers(0, 12)) for _ in shape]
    dtype = draw(st.sampled_from([torch.int8, torch.int16, torch.int32]))
    return dtype, (shape, strides, draw(st.integers(0, 12)))


@settings(deadline=None, database=None)
@given(views(), views())
def test_views_share_bytes_if_a_write_to_one_shows_in_the_other(first, second):
    memory = torch.zeros(512, dtype=torch.int8)
    one, other = (memory.view(dtype).as_strided(*place) for dtype, place in (first, second))
    one.fill_(-1)
    distance = other.storage_offset() * other.itemsize - one.storage_offset() * one.itemsize
    assert share_bytes(Layout.of(one), Layout.of(other), distance) == other.any()


def test_prefixes_can_be_found_into_the_batch_itself():
    batch = hal.Batch.from_lengths(torch.tensor([[1, 2], [1, 3]]), [8, 8], prefix_lens=[0, 0])
    for _ in range(2):
        hal.get_backend("reference").find_prefixes(batch, 4, out=batch.prefix_lens)
    assert batch.prefix_lens.tolist() == [4, 4]
