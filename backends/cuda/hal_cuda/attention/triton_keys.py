"""Finding and reading a block of keys. `p` is a `problem.Problem` in all device code, and `F` its `problem.Form`.

Pages are looked up one block ahead by hand, and sparse positions two. Left to Triton, each lookup would take as many of
the pipeline's stages as the keys do. The `cursor` holds what was looked up.
"""

import triton
import triton.language as tl

from hal_cuda.attention.triton_sequences import (
    key_at,
    keys_before,
    locate,
    pages_of,
    places_of,
    sequence_of,
    table_row,
)
from hal_cuda.jit.language import narrow, offset, padded, spread, widen_fp8

TILE = tl.constexpr(128)  # channels that share one of `tile_scales`


@triton.jit
def visible(p: tl.tuple, first: tl.tensor, last: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range of keys that some query at the positions `first` to `last` sees; with the two swapped, that all see."""
    low = tl.maximum(first, p.behind) - p.behind  # in this order, an unbounded window does not overflow
    high = tl.maximum(tl.minimum(last, length - 1 - p.ahead) + p.ahead + 1, low)
    return keys_before(p.batch.shard, low), keys_before(p.batch.shard, high)


@triton.jit
def open_source(p: tl.tuple, home: tl.tensor, low: tl.tensor, high: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """What the lookups need for the keys `[low, high)` of one sequence."""
    if F.keys == "picked":
        _, _, length, owner = locate(p.owners.batch, sequence_of(p.owners.batch, home))
        source = home, low, high, owner, length
    else:
        source = home, low, high
    return source


@triton.jit
def _positions(p: tl.tuple, source: tl.tuple, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The two halves of those sparse positions."""
    cells = table_row(p.batch, source[0]) + offset(columns, p.batch.table.column >> 2)
    wanted = (columns >= source[1]) & (columns < source[2])
    return tl.load(cells, mask=wanted, other=-1), tl.load(cells + 1, mask=wanted & (p.owners.wide != 0), other=0)


@triton.jit
def _pick(p: tl.tuple, source: tl.tuple, halves: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The pages and the keys at those positions. A key that is skipped is -1."""
    _, _, _, home, length = source
    positions, upper = halves
    keys = tl.where((upper == 0) & (positions >= 0) & (positions < length), key_at(p.owners.batch.shard, positions), -1)
    return pages_of(p.owners.batch, home, keys, keys >= 0), keys


@triton.jit
def look_ahead(p: tl.tuple, source: tl.tuple, keys: tl.tensor, cursor: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """The cursor for a block of keys, from that for the block before or from `()`."""
    if F.keys == "picked":
        pages, picked = _pick(p, source, cursor[2] if len(cursor) > 0 else _positions(p, source, keys))
        result = pages, picked, _positions(p, source, keys + keys.shape[0])
    elif F.keys == "cached":
        result = (pages_of(p.batch, source[0], keys, (keys >= source[1]) & (keys < source[2])),)
    else:
        result = (source[0],)
    return result


@triton.jit
def cells_of(p: tl.tuple, source: tl.tuple, keys: tl.tensor, cursor: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """For each key of a block: its page, its place in that, and whether it is wanted."""
    wanted = (keys >= source[1]) & (keys < source[2])
    if F.keys == "picked":
        cells = cursor[0], places_of(p.owners.batch, cursor[1]), cursor[1] >= 0
    elif F.keys == "cached":
        cells = cursor[0], places_of(p.batch, keys), wanted
    else:
        cells = cursor[0] + keys, tl.zeros_like(keys), wanted
    return cells


@triton.jit
def load(
    rows: tl.tensor, stride: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr, F: tl.constexpr, ONCE: tl.constexpr
) -> tl.tuple:
    """The rows, in runs of channels. Whatever is masked reads as 0, so a NaN in an unused cell never meets a weight."""
    RUN: tl.constexpr = min(F.run, padded(SIZE))
    runs = ()
    for first in tl.static_range(0, SIZE, RUN):
        there = mask[:, None] if first + RUN <= SIZE else mask[:, None] & (tl.arange(0, RUN) < SIZE - first)[None, :]
        pointers = spread(rows + (first if F.aligned else first * stride), stride, RUN, F.aligned)
        runs += (tl.load(pointers, mask=there, other=0.0, eviction_policy="evict_first" if ONCE else ""),)
    return runs


@triton.jit
def _convert(run: tl.tensor, dtype: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    if run.dtype == tl.uint8:
        run = widen_fp8(run, dtype, F.native_fp8)
    elif run.dtype != dtype:
        run = narrow(run.to(tl.float32), dtype)
    return run


@triton.jit
def read(
    part: tl.tuple,
    tile_scales: tl.tuple,
    kv_head: tl.tensor,
    cells: tl.tuple,
    dtype: tl.constexpr,
    SIZE: tl.constexpr,
    F: tl.constexpr,
    ONCE: tl.constexpr,
) -> tl.tuple:
    """A block of one part of the cache, in runs of `dtype`. Of its scales, only `tile_scales` are applied."""
    pages, places, wanted = cells
    if F.aligned:  # then the strides fit 32 bits, and a product takes one instruction instead of four
        rows = offset(pages, part.page) + offset(places, part.token)
    else:
        rows = pages.to(tl.int64) * part.page + places.to(tl.int64) * part.token
    stored = load(part.pointer + kv_head.to(tl.int64) * part.head + rows, part.channel, wanted, SIZE, F, ONCE)
    runs = ()
    for index in tl.static_range(len(stored)):
        if len(tile_scales) > 0:
            rows = pages.to(tl.int64) * tile_scales.page + places.to(tl.int64) * tile_scales.token
            scales = tl.load(tile_scales.pointer + rows + index * F.run // TILE * tile_scales.channel, wanted, 0.0)
            runs += (narrow(_convert(stored[index], tl.float32, F) * scales[:, None], dtype),)
        else:
            runs += (_convert(stored[index], dtype, F),)
    return runs
