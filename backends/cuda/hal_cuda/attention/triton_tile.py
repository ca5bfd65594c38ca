"""Attention from one tile of queries to a range of keys, by an online softmax. All kernels are made of this.

The heads that share a cache head are packed into rows: row r of a sequence is its query `r // group`, in head
`r % group` of that group. A `tile` has each row's token, head and position, and whether it is real. Its `sums` are each
row's weighted sum of values, top score and sum of weights. Wide rows are held as a tuple of runs of channels.

Scores are kept in base 2. Blocks of keys start at multiples of N, so that the batch cannot change the order of sums.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from hal_cuda.attention.triton_keys import cells_of, load, look_ahead, open_source, read, visible
from hal_cuda.attention.triton_sequences import position_of
from hal_cuda.jit.language import INTERPRETED, divide, dot, narrow, padded, read_float, steps

LOG2_E = tl.constexpr(1.4426950408889634)
NEVER = tl.constexpr(-float("inf"))


@triton.jit
def make_tile(p: tl.tuple, sequence: tl.tuple, rows: tl.tensor, kv_head: tl.tensor) -> tl.tuple:
    """Those rows of a sequence, which is given as its first query, their number and its length."""
    first, count, length = sequence
    queries = divide(rows, p.group)
    return first + queries, rows + (kv_head - queries) * p.group.value, length - count + queries, queries < count


@triton.jit
def no_sums(M: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    totals = ()
    for _ in tl.static_range(tl.constexpr(F.value_runs)):
        totals += (tl.zeros([M, tl.constexpr(F.value_run)], tl.float32),)
    return totals, tl.full((M,), NEVER, tl.float32), tl.zeros((M,), tl.float32)


@triton.jit
def finite(top: tl.tensor) -> tl.tensor:
    """What to subtract from scores. If all are -inf, anything but that."""
    return tl.where(top == NEVER, 0.0, top)


@triton.jit
def read_scale(scale: tl.tuple, kv_head: tl.tensor) -> tl.tensor:
    return scale.number * read_float(scale.heads, kv_head, 1.0)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 / (tl.exp(2 * tl.minimum(x, 40.0)) + 1) if INTERPRETED else libdevice.tanh(x)


@triton.jit
def _queries(q: tl.tuple, tile: tl.tuple, SIZE: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    tokens, heads, _, real = tile
    return load(
        q.pointer + tokens.to(tl.int64) * q.token + heads.to(tl.int64) * q.head, q.channel, real, SIZE, F, False
    )


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return tl.trans(dot(tl.trans(b), tl.trans(a), tl.trans(total))) if F.swapped else dot(a, b, total)


@triton.jit
def _add_products(scores: tl.tensor, q: tl.tuple, k: tl.tuple, F: tl.constexpr) -> tl.tensor:
    for index in tl.static_range(len(q)):
        if F.apart:
            scores = tl.fma(_product(q[index], tl.trans(k[index]), tl.zeros_like(scores), F), 1.0, scores)
        else:
            scores = _product(q[index], tl.trans(k[index]), scores, F)
    return scores


@triton.jit
def attend(
    p: tl.tuple,
    home: tl.tensor,
    kv_head: tl.tensor,
    tile: tl.tuple,
    sums: tl.tuple,
    bounds: tl.tuple,
    N: tl.constexpr,
    F: tl.constexpr,
    ONCE: tl.constexpr,
) -> tl.tuple:
    """Add the keys `[low, high)` of a sequence to the sums.

    `bounds` has that range, and then one which every row sees, and which so needs no mask. `ONCE` says that no later
    tile will want the keys, so L2 need not keep them.
    """
    low, high, plain_low, plain_high = bounds
    source = open_source(p, home, low, high, F)
    first, stop = low // N, tl.where(high > low, (high - 1) // N + 1, 0)
    plain_first = tl.cdiv(tl.maximum(plain_low, low).to(tl.uint32), N).to(tl.int32)
    plain_stop = tl.maximum(tl.minimum(plain_high, high) // N, plain_first)
    cursor = look_ahead(p, source, (plain_first if F.peeled else first) * N + tl.arange(0, N), (), F)

    q = _queries(p.q, tile, F.key_size, F)
    q_tail = _queries(p.q_tail, tile, F.tail_size, F) if F.tail_size > 0 else ()
    slopes = read_float(p.bias.slopes, tile[1], 0.0) if len(p.bias) > 0 else tile[1]
    k_scale = read_scale(p.k_scale, kv_head)
    scale = read_scale(p.scale, kv_head) * k_scale
    queries = q, q_tail, scale, k_scale, tile[2], slopes
    factor = LOG2_E if F.biased else scale * LOG2_E  # above 0, so it can wait for the multiply-add before exp2
    if F.peeled:
        for block in steps(plain_first, plain_stop):
            keys = block * N + tl.arange(0, N)
            pages, places, _ = cells_of(p, source, keys, cursor, F)
            cursor = look_ahead(p, source, keys + N, cursor, F)
            scores, v = _score(p, kv_head, queries, keys, (pages, places, tl.full((N,), True, tl.int1)), F, ONCE)
            sums = _add(sums, scores, factor, v, F)
        skipped = plain_stop - plain_first
        cursor = look_ahead(
            p, source, (first + tl.where(first >= plain_first, skipped, 0)) * N + tl.arange(0, N), (), F
        )
    else:
        skipped = 0
    for index in steps(first, stop - skipped):
        block = index + tl.where(index >= plain_first, skipped, 0)
        keys = block * N + tl.arange(0, N)
        cells = cells_of(p, source, keys, cursor, F)
        cursor = look_ahead(p, source, keys + tl.where(index + 1 == plain_first, skipped + 1, 1) * N, cursor, F)
        scores, v = _score(p, kv_head, queries, keys, cells, F, ONCE)
        if F.keys == "picked":
            if (
                block < stop
            ):  # always. It hides from Triton that the products are chained, or each warp would do all keys
                scores = tl.where(cells[2][None, :], scores, NEVER)
        elif (block < plain_first) | (block >= plain_stop):
            begin, end = visible(p, tile[2], tile[2], 2**31 - 1)
            begin, end = tl.maximum(begin, low) - block * N, tl.minimum(end, high) - block * N
            columns = tl.arange(0, N)[None, :]
            scores = tl.where((columns >= begin[:, None]) & (columns < end[:, None]), scores, NEVER)
        sums = _add(sums, scores, factor, v, F)
    return sums


@triton.jit
def _score(
    p: tl.tuple,
    kv_head: tl.tensor,
    queries: tl.tuple,
    keys: tl.tensor,
    cells: tl.tuple,
    F: tl.constexpr,
    ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """A block's scores before any mask, and its values. The scale is left out unless `F.biased`."""
    q, q_tail, scale, k_scale, positions, slopes = queries
    k = read(p.k, p.tile_scales, kv_head, cells, q[0].dtype, F.key_size, F, ONCE)
    v = read(p.v, (), kv_head, cells, q[0].dtype, F.value_size, F, ONCE) if len(p.v) > 0 else k
    scores = tl.zeros((positions.shape[0], keys.shape[0]), tl.float32)
    if F.tail_size > 0:
        scores = _add_products(scores, q_tail, read(p.k_tail, (), kv_head, cells, q[0].dtype, F.tail_size, F, ONCE), F)
        if F.unscaled_tail:
            scores *= 1 / k_scale
    scores = _add_products(scores, q, k, F)
    if F.biased:
        scores *= scale
    if len(p.bias) > 0:
        if p.bias.softcap > 0:
            scores = p.bias.softcap * _tanh(scores * (1 / p.bias.softcap))
        distances = position_of(p.batch.shard, keys).to(tl.int32)[None, :] - positions[:, None]
        scores += slopes[:, None] * distances.to(tl.float32)
    return scores, v


@triton.jit
def _add(sums: tl.tuple, scores: tl.tensor, factor: tl.tensor, v: tl.tuple, F: tl.constexpr) -> tl.tuple:
    totals, top, weight = sums
    new_top = tl.maximum(top, tl.max(scores, 1) * factor)
    shrink, weights = tl.exp2(top - finite(new_top)), tl.exp2(scores * factor - finite(new_top)[:, None])
    rounded, new_totals = narrow(weights, v[0].dtype), ()
    for index in tl.static_range(len(v)):
        new_totals += (_product(rounded, v[index], totals[index] * shrink[:, None], F),)
    return new_totals, new_top, weight * shrink + tl.sum(weights, 1)
