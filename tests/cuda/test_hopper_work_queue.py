"""The Triton kernels around the persistent Hopper kernel, in the interpreter, for which this file runs as a script."""

import ctypes
import itertools
import math
import types
from pathlib import Path

import pytest
import torch

import hal
from hal.ops import OPERATIONS
from hal_cuda import platform
from hal_cuda.attention import paged
from hal_cuda.attention.layout import Layout
from hal_cuda.attention.records import WorkTile
from hal_cuda.attention.sm90 import launch, schedules
from hal_cuda.attention.triton.queue_schedule import SATURATING_SHARE
from hal_cuda.common.sequences import batch_sizes
from hal_cuda.compile.binding import Plan

pytest.importorskip("triton")

MAX_SHORT, SIZE, ROWS, KEYS = 32, 8, 128, 128
USUAL = {"softcap": None, "alibi_slopes": None, "causal": True, "scale": 0.3, "batch_invariant": False}


def test_the_work_queue_and_its_splits(interpreting_python):
    assert interpreting_python(Path(__file__)).split() == ["queued", "bounded", "split", "balanced"]


def make_call(kv_lens, q_lens, kv_heads, window=None, workspace_bytes=1 << 29):
    """Each sequence has one page."""
    torch.manual_seed(0)
    cache = hal.KVCache(*torch.randn(2, len(kv_lens), max(kv_lens), kv_heads, SIZE).bfloat16())
    batch = hal.Batch.from_lengths(torch.arange(len(kv_lens), dtype=torch.int32)[:, None], kv_lens, q_lens)
    q, sinks = torch.randn(sum(q_lens), 2 * kv_heads, SIZE).bfloat16(), torch.randn(2 * kv_heads)
    own = {"window": window, "sinks": sinks, "return_lse": True, "out": None, "workspace_bytes": workspace_bytes}
    return OPERATIONS["chunked_prefill"].prepare(q=q, cache=cache, batch=batch, **own | USUAL)


def memory_at(address, count, dtype):
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)


def stand_in(attend):
    """Have the persistent schedule call `attend(partials, queue)` with those addresses, in place of the CuTe kernel."""

    def kernel(table, stream, *grid):
        attend(*(cell.contents.value for cell in (ctypes.POINTER(ctypes.c_int64) * 2).from_address(table)))

    config = types.SimpleNamespace(tile_m=ROWS, tile_n=KEYS)
    schedules.persistent_tile_height = lambda layout: ROWS
    launch.bind = lambda layout, tile_m, schedule: (layout.binder.bind(kernel, schedule), config)


def run(call, min_keys=0):
    """Return the work tiles. Torch stands in for the CuTe kernel, but only does those that store partial results."""
    layout, queued = Layout(call, paged.describe(call), paged.traits_of(call)), []
    width, words = layout.traits.partial_width, len(WorkTile._fields)

    def attend(partials, queue):
        taken, total = memory_at(queue, 2, torch.int32).tolist()
        assert taken == 0
        queued.extend(memory_at(queue, (1 + total) * words, torch.int32).view(-1, words)[1:].tolist())
        rows = memory_at(partials, max(stage.scratch["partials"] // 4, 1), torch.float32)
        for tile in queued:
            if tile[8] >= 0 and tile[0] < tile[1]:
                rows[tile[8] * width : (tile[8] + ROWS) * width] = math.nan
                save(call, rows.view(-1, width), layout.traits.value_width, *tile[:9])

    longest = call.batch.longest()
    stand_in(attend)
    stage = schedules.Persistent(layout).plan(batch_sizes(call), MAX_SHORT, longest, call.workspace_bytes, min_keys)
    call.out.fill_(math.nan)
    Plan(layout.binder, stage).run(call)
    return queued


def save(call, partials, width, block, stop, length, count, first, row, head, table_row, part):
    rows, keys = torch.arange(row, min(row + ROWS, 2 * count)), torch.arange(block * KEYS, min(stop * KEYS, length))
    q, k = call.q[first + rows // 2, 2 * head + rows % 2].float(), call.cache.k[table_row, keys, head].float()
    is_hidden = keys > (length - count + rows // 2)[:, None]
    scores = (q @ k.T * call.scale / math.log(2)).masked_fill(is_hidden, -math.inf)
    weights = (scores - scores.amax(1, keepdim=True)).exp2().nan_to_num()
    own = partials[part : part + len(rows)]
    own[:, :SIZE] = weights @ call.cache.v[table_row, keys, head].float()
    own[:, width], own[:, width + 1] = scores.amax(1), weights.sum(1)


def check_queue():
    """It has every tile once, and the longest first."""
    kv_lens, q_lens = [150, 900, 50, 700, 40], [300, 1, 0, 130, 100]
    expected = []
    for b, band in itertools.product([3, 0, 4], [range(8), range(8, 10)]):
        for row, head in itertools.product(reversed(range(0, 2 * q_lens[b], ROWS)), band):
            first, last = (kv_lens[b] - q_lens[b] + min(r // 2, q_lens[b] - 1) for r in (row, row + ROWS - 1))
            blocks = [max(first - 199, 0) // KEYS, last // KEYS + 1, kv_lens[b]] if last >= 0 else [0, 1, 0]
            expected.append([*blocks, q_lens[b], sum(q_lens[:b]), row, head, b])
    assert [tile[:8] for tile in run(make_call(kv_lens, q_lens, 10, window=200))] == expected
    decodes = make_call([1023, 1024, 5, 0], [1, 1, 1, 1], 1)
    assert [tile[7] for tile in run(decodes, min_keys=1024)] == [0, 2, 3], "short contexts do not use split-KV"
    return "queued"


def check_key_ranges():
    """A tile of 64 queries gets the blocks from its least start to its greatest end, or one block without keys."""
    ranges = torch.tensor([[400, 450]]).repeat(150, 1)
    ranges[17, 0], ranges[63, 1], ranges[64:128] = 250, 700, 300
    tiles = run(make_call([900], [150], 1)._replace(key_ranges=ranges))
    assert {tile[5]: tile[:3] for tile in tiles} == {0: [1, 6, 900], 128: [0, 1, 0], 256: [3, 4, 900]}
    return "bounded"


def check_splits():
    """Tiles with many splits, with few, and with fewer blocks than splits. The last call has room for six slots."""
    calls = make_call([1100, 70, 4500], [1050, 40, 35], 1), make_call([2000], [40], 2, workspace_bytes=6 * 12400)
    for call, split_rows in zip(calls, [[*range(64, 1050), *range(1090, 1125)], range(40)], strict=True):
        tiles = run(call)
        assert call.out.isfinite().flatten(1).all(1).nonzero().flatten().tolist() == list(split_rows)
        expected = hal.get_backend("reference").chunked_prefill(
            call.q, call.cache, call.batch, scale=call.scale, sinks=call.sinks, return_lse=True
        )
        torch.testing.assert_close(call.out[split_rows], expected[0][split_rows])
        torch.testing.assert_close(call.lse[split_rows], expected[1][split_rows])
    assert [tile[:2] for tile in tiles] == [[0, 6], [6, 11], [11, 16]] * 2
    return "split"


def count_ctas(kv_lens, is_memory_bound):
    """Return how many CTAs the queue's header names for unsplit decodes with 4 KV heads."""
    call, found = make_call(kv_lens, [1] * len(kv_lens), 4), []
    layout = Layout(call, paged.describe(call), paged.traits_of(call))
    stand_in(lambda partials, queue: found.append(memory_at(queue, 3, torch.int32)[2].item()))
    stage = schedules.Persistent(layout).plan(batch_sizes(call), 0, 0, 0, is_memory_bound=is_memory_bound)
    Plan(layout.binder, stage).run(call)
    return min(*found, platform.INTERPRETER.multiprocessors)


def check_ctas():
    """Memory-bound tiles get a CTA for each multiple of the longest one's keys, but enough to saturate the memory."""
    assert count_ctas([200] + [100] * 48, True) == 100
    assert count_ctas([2000] + [100] * 48, True) == math.ceil(132 * SATURATING_SHARE)
    assert count_ctas([100] * 49, True) == count_ctas([2000] + [100] * 48, False) == 132
    return "balanced"


if __name__ == "__main__":
    platform.INTERPRETER = platform.INTERPRETER._replace(multiprocessors=132)
    print(check_queue(), check_key_ranges(), check_splits(), check_ctas())
