"""Attention from one tile of queries to a range of keys, by an online softmax. Both kernels are made of this.

Scores are kept in base 2. Blocks of keys start at multiples of N, so that the batch cannot change the order of sums.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from hal_cuda.attention.triton_sequences import visible
from hal_cuda.jit.language import (
    INTERPRETED,
    divide,
    dot,
    narrow,
    padded,
    read_float,
    spread,
    steps,
    widen_fp8,
)

LOG2_E = tl.constexpr(1.4426950408889634)
NEVER = tl.constexpr(-float("inf"))


@triton.jit
def _load(
    rows: tl.tensor, stride: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr, ALIGNED: tl.constexpr, ONCE: tl.constexpr
) -> tl.tensor:
    """Whatever is masked reads as 0, so a NaN in an unused cell never meets a weight."""
    mask = mask[:, None]
    if padded(SIZE) != SIZE:
        mask &= (tl.arange(0, padded(SIZE)) < SIZE)[None, :]
    return tl.load(
        spread(rows, stride, padded(SIZE), ALIGNED), mask=mask, other=0.0, eviction_policy="evict_first" if ONCE else ""
    )


@triton.jit
def _read(
    cache: tl.tuple,
    kv_head: tl.tensor,
    pages: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    dtype: tl.constexpr,
    SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    ONCE: tl.constexpr,
) -> tl.tensor:
    """A block of keys or of values, without their scale."""
    page, token = cache.page, cache.token
    if ALIGNED:  # then both fit 32 bits, and a product takes one instruction instead of four
        page, token = page.to(tl.uint32), token.to(tl.uint32)
    rows = pages.to(tl.uint32).to(tl.int64) * page.to(tl.int64) + offsets.to(tl.uint32).to(tl.int64) * token.to(
        tl.int64
    )
    block = _load(cache.pointer + kv_head.to(tl.int64) * cache.head + rows, cache.channel, mask, SIZE, ALIGNED, ONCE)
    return widen_fp8(block, dtype, NATIVE_FP8) if block.dtype == tl.uint8 else block


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 / (tl.exp(2 * tl.minimum(x, 40.0)) + 1) if INTERPRETED else libdevice.tanh(x)


@triton.jit
def _pages(
    p: tl.tuple, table: tl.tensor, first: tl.tensor, keys: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tl.tensor:
    """The pages of those `keys` that lie in `[low, high)`. Without a table, each key is a page, from `first` on."""
    paged = p.table.address != 0
    cells = table + divide(keys, p.page_size).to(tl.uint32).to(tl.int64) * (p.table.column >> 2).to(tl.uint32).to(
        tl.int64
    )
    return tl.load(cells, mask=paged & (keys >= low) & (keys < high), other=first + keys)


@triton.jit
def attend(
    p: tl.tuple,
    home: tl.tensor,
    kv_head: tl.tensor,
    tile: tl.tuple,
    low: tl.tensor,
    high: tl.tensor,
    plain: tl.tuple,
    N: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    ALIGNED: tl.constexpr,
    BIASED: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Over the keys `[low, high)` of a sequence: each row's weighted sum of values, top score and sum of weights.

    `tile` has each row's token, head and position, and whether it is real. Every row sees the range `plain`, which
    needs no mask. `ONCE` says that no later tile will want the keys, so L2 need not keep them.
    """
    tokens, heads, positions, real = tile
    table = (p.table.address + home.to(tl.int64) * p.table.row).to(tl.pointer_type(tl.int32))
    # Pages are looked up one block ahead by hand. Left to Triton, the lookup would take half of the pipeline's stages.
    next_pages = _pages(p, table, home, low // N * N + tl.arange(0, N), low, high)

    q = p.q.pointer + tokens.to(tl.int64) * p.q.token + heads.to(tl.int64) * p.q.head
    q = _load(q, p.q.channel, real, DK, ALIGNED, False)
    scale = p.scale * read_float(p.scales, kv_head, 1.0) * p.k.scale * read_float(p.k.scales, kv_head, 1.0)
    if BIASED:
        slopes = read_float(p.slopes, heads, 0.0)
    factor = LOG2_E if BIASED else scale * LOG2_E  # above 0, so it can wait for the multiply-add before exp2

    total = tl.zeros((q.shape[0], padded(DV)), tl.float32)
    top = tl.full((q.shape[0],), NEVER, tl.float32)
    weight = tl.zeros((q.shape[0],), tl.float32)
    for block in steps(low // N, tl.where(high > low, (high - 1) // N + 1, 0)):
        keys = block * N + tl.arange(0, N)
        wanted = (keys >= low) & (keys < high)
        pages, offsets = next_pages, keys - divide(keys, p.page_size) * p.page_size.value
        next_pages = _pages(p, table, home, keys + N, low, high)
        k = _read(p.k, kv_head, pages, offsets, wanted, q.dtype, DK, ALIGNED, NATIVE_FP8, ONCE)
        v = _read(p.v, kv_head, pages, offsets, wanted, q.dtype, DV, ALIGNED, NATIVE_FP8, ONCE)

        scores = dot(q, tl.trans(k))
        if BIASED:
            scores *= scale
            if p.softcap > 0:
                scores = p.softcap * _tanh(scores * (1 / p.softcap))
            scores += slopes[:, None] * (keys[None, :] - positions[:, None]).to(tl.float32)
        if (block * N < tl.maximum(plain[0], low)) | (block * N > tl.minimum(plain[1], high) - N):
            first, stop = visible(p, positions, positions, high)
            first, stop, columns = tl.maximum(first, low) - block * N, stop - block * N, tl.arange(0, N)[None, :]
            scores = tl.where((columns >= first[:, None]) & (columns < stop[:, None]), scores, NEVER)

        new_top = tl.maximum(top, tl.max(scores, 1) * factor)
        shrink, weights = tl.exp2(top - finite(new_top)), tl.exp2(scores * factor - finite(new_top)[:, None])
        top, weight = new_top, weight * shrink + tl.sum(weights, 1)
        total = dot(narrow(weights, q.dtype), v, total * shrink[:, None])
    return total, top, weight


@triton.jit
def finite(top: tl.tensor) -> tl.tensor:
    """What to subtract from scores. If all are -inf, anything but that."""
    return tl.where(top == NEVER, 0.0, top)


@triton.jit
def finish(
    p: tl.tuple, kv_head: tl.tensor, tile: tl.tuple, sums: tl.tuple, DV: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    """Add the sink to what `attend` returned for all the keys, and write the result."""
    tokens, heads, _, real = tile
    total, top, weight = sums
    sinks = read_float(p.sinks, heads, NEVER) * LOG2_E
    new_top = finite(tl.maximum(top, sinks))
    root = tl.exp2(0.5 * (top - new_top))  # exp2 gives no subnormals, and under a large sink the whole result is one
    shrink = root * root
    weight = weight * shrink + tl.exp2(sinks - new_top)
    factor = tl.where(weight == 0, 0.0, shrink / weight) * p.v.scale * read_float(p.v.scales, kv_head, 1.0)
    write(p, tokens, heads, real, total * factor[:, None], (new_top + tl.log2(weight)) / LOG2_E, DV, ALIGNED)


@triton.jit
def write(
    p: tl.tuple,
    tokens: tl.tensor,
    heads: tl.tensor,
    real: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    DV: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    tokens, heads = tokens.to(tl.int64), heads.to(tl.int64)
    cells = spread(p.out.pointer + tokens * p.out.token + heads * p.out.head, p.out.channel, padded(DV), ALIGNED)
    tl.store(cells, narrow(out, cells.dtype.element_ty), mask=real[:, None] & (tl.arange(0, padded(DV)) < DV)[None, :])
    cells = (p.lse.address + tokens * p.lse.row + heads * p.lse.column).to(tl.pointer_type(tl.float32))
    tl.store(cells, lse, mask=real & (p.lse.address != 0))
