"""The reference's attention on paths that the conformance suite does not take: tiny workspaces, and static bounds."""

import math
import random
from unittest import mock

import pytest
import torch

import hal

HEADS, KV_HEADS, SIZE, PAGE = 6, 2, 8, 3


def dense(q, k, v, *, causal, window, softcap, alibi_slopes, sinks):
    k, v = (x.double().repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * SIZE**-0.5
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    scores = softcap * (scores / softcap).tanh() - alibi_slopes[:, None, None] * ahead.abs()
    scores = scores.masked_fill((ahead.abs() >= (window or math.inf)) | ((ahead > 0) & causal), -math.inf)
    lse = scores.logsumexp(-1).logaddexp(sinks[:, None].double())
    return torch.einsum("hij,jhd->ihd", (scores - lse[..., None]).exp(), v), lse.T


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("workspace_bytes", [1, 30_000, 1 << 29])
def test_any_workspace_gives_dense_attention(seed, workspace_bytes):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    kv_lens, q_lens = ([draw.choice([0, 1, 2, 7, 19]) for _ in range(4)] for _ in range(2))
    options = {"causal": seed % 2 == 0, "window": [None, 4][seed // 2 % 2], "softcap": 3.0}
    options |= {"alibi_slopes": torch.rand(HEADS), "sinks": torch.randn(HEADS)}
    backend = hal.get_backend("reference", workspace_bytes=workspace_bytes)
    table = torch.randperm(28).view(4, 7)
    cache = hal.KVCache(*torch.full((28, 2, PAGE, KV_HEADS, SIZE), math.nan).unbind(1))
    q = torch.randn(sum(q_lens) + 2, HEADS, SIZE)
    expected = []
    for pages, length, queries in zip(table, kv_lens, q[:-2].split(q_lens), strict=True):
        k, v = torch.randn(2, length, KV_HEADS, SIZE)
        backend.write_kv(cache, k, v, (pages[:, None] * PAGE + torch.arange(PAGE)).flatten()[:length])
        pages[-(-length // PAGE) :] = 2**40
        expected.append(dense(queries, k, v, **options))
    expected.append((torch.zeros(2, HEADS, SIZE), torch.full((2, HEADS), -math.inf)))

    batch = hal.Batch.from_lengths(table, kv_lens, q_lens)
    result = backend.chunked_prefill(q, cache, batch, return_lse=True, batch_invariant=seed >= 4, **options)
    torch.testing.assert_close(result, [torch.cat(parts).float() for parts in zip(*expected, strict=True)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_no_value_is_read_on_the_host(dtype, batch_invariant):
    """A meta tensor has no values, so a read raises."""
    backend = hal.get_backend("reference")
    with torch.device("meta"):
        scales = (0.5, torch.ones(KV_HEADS)) if dtype.itemsize == 1 else ()
        cache = hal.KVCache(*torch.empty(2, 9, PAGE, KV_HEADS, SIZE, dtype=dtype), *scales)
        q, k = (torch.empty(5, heads, SIZE, dtype=torch.bfloat16) for heads in (HEADS, KV_HEADS))
        batch = hal.Batch(*(torch.empty(shape, dtype=torch.int32) for shape in [(2, 4), (2,), (3,)]))
        backend.write_kv(cache, k, k, torch.arange(5))
    out, lse = backend.chunked_prefill(q, cache, batch, window=3, batch_invariant=batch_invariant, return_lse=True)
    assert backend.merge_attention([out, out], [lse, lse])[0].shape == q.shape


def test_queries_that_fill_the_workspace_leave_the_blocks_of_keys_long():
    """Only 16 of these queries fit. The rest of the workspace has room for blocks of 128 keys."""
    q, (k, v) = torch.zeros(64, 32, 128), torch.zeros(2, 1024, 1, 128)
    backend = hal.get_backend("reference", workspace_bytes=4 << 20)
    with mock.patch("torch.bmm", wraps=torch.bmm) as bmm:
        backend.chunked_prefill(q, hal.KVCache(k, v), hal.Batch.from_lengths(None, [1024], [64]))
    assert bmm.call_args_list[0].kwargs["out"].shape == (1, 32 * 16, 128)  # the first block's scores


def test_autocast_does_not_lower_the_precision():
    q, k, v = torch.randn(3, 20, 2, SIZE)
    arguments = q, hal.KVCache(k, v), hal.Batch.from_lengths(None, [20])
    with torch.autocast("cpu"):
        out = hal.get_backend("reference").chunked_prefill(*arguments)
    assert out.equal(hal.get_backend("reference").chunked_prefill(*arguments))


@pytest.mark.parametrize("slots", [[-1, 4, 99, 0], [-1, -1, 6, -5]])
def test_padding_slots_write_nothing(slots):
    stored = torch.randn(2, 2, PAGE, 1, SIZE)
    expected, rows = stored.flatten(1, 2).clone(), torch.randn(2, 4, 1, SIZE)
    for row, slot in enumerate(slots):
        if 0 <= slot < 2 * PAGE:
            expected[:, slot] = rows[:, row]
    hal.get_backend("reference", workspace_bytes=1).write_kv(hal.KVCache(*stored), *rows, torch.tensor(slots))
    assert stored.flatten(1, 2).equal(expected)


def test_a_merge_into_a_part_equals_attention_over_all_keys():
    backend = hal.get_backend("reference")
    q, (k, v) = torch.randn(3, HEADS, SIZE), torch.randn(2, 20, KV_HEADS, SIZE)

    def over(keys):
        batch = hal.Batch.from_lengths(None, [len(k[keys])])
        return backend.chunked_prefill(q, hal.KVCache(k[keys], v[keys]), batch, causal=False, return_lse=True)

    broken = torch.full_like(q, math.nan), torch.full((3, HEADS), math.inf)
    parts = [over(slice(7)), broken, over(slice(0)), over(slice(7, 20))]
    backend.merge_attention(*zip(*parts, strict=True), out=parts[0])
    torch.testing.assert_close(parts[0], over(slice(20)))
