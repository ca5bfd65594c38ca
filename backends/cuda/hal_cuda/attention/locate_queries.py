"""The kernel that prepares a large batch for Hopper's `compressed_attention`. `sm90.compressed` says why.

A program takes one query, and writes its `QueryRecord`. It also widens an equal share of its sequence's FP8 rows to 16
bits. The copies begin with the tokens in any of the sequence's windows, and its complete entries follow.
"""

import triton
import triton.language as tl

import hal
from hal_cuda.attention.find_rows import find, rows_of
from hal_cuda.attention.records import QueryRecord
from hal_cuda.common.triton_language import await_previous_kernel, divide, nan, narrow, spread, steps, widen_fp8
from hal_cuda.common.triton_sequences import inspect, sequence_of

STEP = tl.constexpr(8)  # rows widened at a time
TILE, TILES = tl.constexpr(hal.EXPONENT_TILE), tl.constexpr(8)  # a row has up to 8 tiles of channels, each with a scale


@triton.jit
def _widen(
    cache: tl.tuple, origin: tl.tensor, b: tl.tensor, span: tl.tuple, share: tl.tuple, TRAITS: tl.constexpr
) -> None:
    """Cut the keys `span`, a half-open range, into n equal shares, and copy share i. `share` is `(i, n)`.

    `origin` points to where key 0 would go. A key that is not in the cache becomes NaN, which marks those who see it.
    """
    each = tl.cdiv(tl.cdiv(span[1] - span[0], STEP), share[1]) * STEP
    first = span[0] + tl.minimum(share[0] * each, span[1] - span[0])
    index = tl.arange(0, STEP * TILES)
    starts = index % TILES * TILE
    in_row = starts[:, None] + tl.arange(0, TILE)[None, :] < TRAITS.key_size
    for start in steps(0, tl.minimum(each, span[1] - first), STEP):
        keys, wanted = first + start + index // TILES, start + index // TILES < span[1] - first
        pages, places, is_there = find(cache, b, keys, wanted)
        is_latent, is_rope = is_there & (starts < TRAITS.listed_latent), is_there & (starts >= TRAITS.listed_latent)
        bits = tl.load(spread(rows_of(cache.latent, pages, places) + starts, 1, TILE, True), is_latent[:, None], 0)
        rope = rows_of(cache.rope, pages, places) + (starts - TRAITS.listed_latent)
        rope = tl.load(spread(rope, 1, TILE, True), is_rope[:, None] & in_row, 0.0)
        exponents = rows_of(cache.exponents, pages, places) + index % TILES
        scales = tl.maximum(tl.load(exponents, is_latent, 0).to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        scales = tl.where(is_there, scales, nan())
        latent = narrow(widen_fp8(bits, tl.float32, TRAITS.native_fp8) * scales[:, None], rope.dtype)
        targets = origin + keys.to(tl.int64) * TRAITS.key_size + starts
        values = tl.where(is_rope[:, None], rope, latent)
        tl.store(spread(targets, 1, TILE, True), values, mask=wanted[:, None] & in_row)


@triton.jit
def locate_queries(
    caches: tl.tuple, room: tl.tensor, min_queries: tl.tensor, TRAITS: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """Fill `caches.located`. A sequence is widened if it has `min_queries` queries, and `room` rows each are enough."""
    await_previous_kernel(OVERLAP)
    batch, entries, token = caches.recent.batch, caches.entries, tl.program_id(0)
    b = sequence_of(batch, token)
    q_start, q_len, kv_len, _, _ = inspect(batch, b)
    count, later = tl.minimum(q_len, kv_len), q_start + q_len - 1 - token  # queries with a position; those after this
    end = tl.where((later >= 0) & (later < count), kv_len - later, 0)
    complete = divide(end, entries.ratio)
    keys = tl.minimum(end, caches.window) + tl.where(entries.kind == 0, complete, tl.minimum(complete, entries.k))

    low, all_complete = tl.maximum(kv_len - count + 1 - caches.window, 0), divide(kv_len, entries.ratio)
    fits = (kv_len - low).to(tl.int64) + all_complete <= count.to(tl.int64) * room
    is_widened, first_row = (end > 0) & (count >= min_queries) & fits, q_start * room
    record = QueryRecord(keys, b, first_row - low, tl.where(is_widened, first_row + (kv_len - low), -1))
    for field in tl.static_range(len(record)):
        tl.store(caches.located + field * batch.tokens.to(tl.int64) + token, record[field])
    if TRAITS.fp8:  # noqa: SIM102 - only the outer one is decided while compiling
        if is_widened:
            # The two shares count from opposite ends, as a short span leaves the last ones empty.
            origin = caches.widened + record.window_origin.to(tl.int64) * TRAITS.key_size
            _widen(caches.recent, origin, b, (low, kv_len), (count - 1 - later, count), TRAITS)
            origin = caches.widened + record.entries_origin.to(tl.int64) * TRAITS.key_size
            _widen(entries.cache, origin, b, (low * 0, all_complete), (later, count), TRAITS)
