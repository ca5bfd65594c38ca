"""The part of `list_rows` that copies a prompt's FP8 rows in 16 bits. `attention.compressed` says why.

The program of each query copies an equal share of its sequence's rows. The copies begin with the tokens in any of the
queries' windows, and the complete entries follow.
"""

from typing import NamedTuple

import triton
import triton.language as tl

import hal
from hal_cuda.attention.find_rows import find, rows_of
from hal_cuda.common.triton_language import divide, narrow, spread, steps, widen_fp8

STEP = tl.constexpr(8)  # rows widened at a time
TILE, TILES = tl.constexpr(hal.EXPONENT_TILE), tl.constexpr(8)  # a row has up to 8 tiles of channels, each with a scale


class Copies(NamedTuple):
    """Where the widened rows of one sequence's window, or of its entries, lie."""

    exist: tl.tensor
    origin: tl.tensor  # the address that key 0 would have
    row_bytes: tl.tensor


@triton.jit
def _widen(
    source: tl.tuple, copies: tl.tuple, b: tl.tensor, span: tl.tuple, share: tl.tuple, TRAITS: tl.constexpr
) -> None:
    """Cut the keys `span`, a half-open range, into n equal shares, and copy share i. `share` is `(i, n)`."""
    each = tl.cdiv(tl.cdiv(span[1] - span[0], STEP), share[1]) * STEP
    first = span[0] + share[0] * each
    index = tl.arange(0, STEP * TILES)
    starts = index % TILES * TILE
    in_row = starts[:, None] + tl.arange(0, TILE)[None, :] < TRAITS.key_size
    for start in steps(first, tl.minimum(first + each, span[1]), STEP):
        keys = start + index // TILES
        pages, places, is_there = find(source, b, keys, keys < span[1])
        is_latent, is_rope = is_there & (starts < TRAITS.listed_latent), is_there & (starts >= TRAITS.listed_latent)
        bits = tl.load(spread(rows_of(source.latent, pages, places) + starts, 1, TILE, True), is_latent[:, None], 0)
        rope = rows_of(source.rope, pages, places) + (starts - TRAITS.listed_latent)
        rope = tl.load(spread(rope, 1, TILE, True), is_rope[:, None] & in_row, 0.0)
        exponents = rows_of(source.exponents, pages, places) + (index % TILES).to(tl.int64) * source.exponents.channel
        scales = tl.maximum(tl.load(exponents, is_latent, 0).to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        latent = narrow(widen_fp8(bits, tl.float32, TRAITS.native_fp8) * scales[:, None], rope.dtype)
        targets = (copies.origin + keys.to(tl.int64) * copies.row_bytes).to(tl.pointer_type(rope.dtype)) + starts
        values = tl.where(is_latent[:, None], latent, rope)
        tl.store(spread(targets, 1, TILE, True), values, mask=is_there[:, None] & in_row)


@triton.jit
def widen_share(
    sources: tl.tuple, widened: tl.tuple, b: tl.tensor, queries: tl.tuple, end: tl.tensor, TRAITS: tl.constexpr
) -> tuple[Copies, Copies]:
    """Decide whether sequence b is widened, and copy this query's share. Return the window's and the entries' copies.

    `queries` is the range of programs that have the sequence's queries, and `end` is this query's position plus 1.
    """
    recent, window, entries = sources
    first, stop, own = queries[0], queries[1], tl.program_id(0)
    low, high = tl.maximum(end - (own - first) - window, 0), end + (stop - 1 - own)
    complete = divide(high, entries.ratio) if len(entries) > 0 else 0
    rows, count = (high - low).to(tl.int64) + complete, stop - first
    exist = (end > 0) & (count >= widened.min_queries) & (rows <= count.to(tl.int64) * widened.room)
    row_bytes = tl.full((), 2 * TRAITS.key_size, tl.int64)
    start = widened.rows.to(tl.int64) + first.to(tl.int64) * widened.room * row_bytes
    of_window = Copies(exist, start - low * row_bytes, row_bytes)
    of_entries = Copies(exist, start + (high - low) * row_bytes, row_bytes)
    if exist:
        _widen(recent, of_window, b, (low, high), (own - first, count), TRAITS)
        if len(entries) > 0:  # from the last query backwards, as a short span leaves the last ones no share
            _widen(entries.source, of_entries, b, (low * 0, complete), (stop - 1 - own, count), TRAITS)
    return of_window, of_entries
