"""The kernel that lists the rows of `compressed_attention`'s queries. `attention.compressed` says why.

A program takes one query. It lists the window, and then the entries that the query sees, leaving no gaps. If the
sequence breaks a bound, or a row is not in its cache, the list gets an impossible length, which marks the query.

If its sequence is widened, the program also copies an equal share of that sequence's rows. The copies begin with the
tokens in any of its queries' windows, and the complete entries follow.
"""

from typing import NamedTuple

import triton
import triton.language as tl

import hal
from hal_cuda.attention import records
from hal_cuda.common import sequences
from hal_cuda.common.arguments import Vector
from hal_cuda.common.triton_language import await_previous_kernel, divide, narrow, read_index, spread, steps, widen_fp8
from hal_cuda.common.triton_sequences import (
    inspect,
    lacks_page,
    pages_of,
    places_of,
    query_start,
    room_in,
    sequence_of,
    starts_ascend,
)

WINDOW_STEP, STEP = tl.constexpr(256), tl.constexpr(1024)  # rows listed at a time
WIDENED_STEP = tl.constexpr(8)  # rows widened at a time
TILE, TILES = tl.constexpr(hal.EXPONENT_TILE), tl.constexpr(8)  # a row has up to 8 tiles of channels, each with a scale


class Copies(NamedTuple):
    """Where the widened rows of one sequence's window, or of its entries, lie."""

    exist: tl.tensor
    origin: tl.tensor  # the address that key 0 would have
    row_bytes: tl.tensor


@triton.jit
def _rows(tensor: tl.tuple, pages: tl.tensor, places: tl.tensor) -> tl.tensor:
    return tensor.pointer + pages.to(tl.int64) * tensor.page + places.to(tl.int64) * tensor.token


@triton.jit
def _find(source: tl.tuple, b: tl.tensor, keys: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the pages of sequence b's keys, their places in those, and which of the `wanted` keys are in the cache."""
    batch = source.batch
    table_row = read_index(batch.table_rows, b, b < batch.size, b)
    fits = wanted & (keys < room_in(batch, table_row))
    pages, places = pages_of(batch, table_row, keys, fits), places_of(batch, keys)
    return pages, places, fits & ~lacks_page(batch, table_row, keys, fits)


@triton.jit
def _append(
    source: tl.tuple,
    copies: tl.tuple,
    b: tl.tensor,
    keys: tl.tensor,
    wanted: tl.tensor,
    own_list: tl.tuple,
    columns: tl.tensor,
) -> tl.tensor:
    """Put sequence b's `wanted` keys into those columns of the list. Return how many cannot be listed."""
    words, width = own_list
    pages, places, is_there = _find(source, b, keys, wanted & (columns < width))
    if len(copies) == 0:
        _list_in_cache(source, pages, places, is_there, words + columns, width)
    elif copies.exist:
        tl.store(words + columns, copies.origin + keys.to(tl.int64) * copies.row_bytes + records.WIDENED, mask=is_there)
    else:
        _list_in_cache(source, pages, places, is_there, words + columns, width)
    return tl.sum((wanted & ~is_there).to(tl.int32))


@triton.jit
def _list_in_cache(
    source: tl.tuple, pages: tl.tensor, places: tl.tensor, is_there: tl.tensor, words: tl.tensor, width: tl.tensor
) -> None:
    tl.store(words, _rows(source.latent, pages, places).to(tl.int64), mask=is_there)
    tl.store(words + width, _rows(source.rope, pages, places).to(tl.int64), mask=is_there)
    if len(source.exponents) > 0:
        index = tl.arange(0, 8).to(tl.int64)[None, :]
        pointers = _rows(source.exponents, pages, places)[:, None] + index * source.exponents.channel
        exponents = tl.load(pointers, mask=is_there[:, None], other=0).to(tl.int64)
        tl.store(words + width + width, tl.sum(exponents << 8 * index, 1), mask=is_there)


@triton.jit
def _widen(
    source: tl.tuple, copies: tl.tuple, b: tl.tensor, span: tl.tuple, share: tl.tuple, TRAITS: tl.constexpr
) -> None:
    """Copy the i-th n-th of the keys `[low, high)`. `span` is `(low, high)`, and `share` is `(i, n)`."""
    each = tl.cdiv(tl.cdiv(span[1] - span[0], WIDENED_STEP), share[1]) * WIDENED_STEP
    first = span[0] + share[0] * each
    index = tl.arange(0, WIDENED_STEP * TILES)
    starts = index % TILES * TILE
    in_row = starts[:, None] + tl.arange(0, TILE)[None, :] < TRAITS.key_size
    for start in steps(first, tl.minimum(first + each, span[1]), WIDENED_STEP):
        keys = start + index // TILES
        pages, places, is_there = _find(source, b, keys, keys < span[1])
        is_latent, is_rope = is_there & (starts < TRAITS.listed_latent), is_there & (starts >= TRAITS.listed_latent)
        bits = tl.load(spread(_rows(source.latent, pages, places) + starts, 1, TILE, True), is_latent[:, None], 0)
        rope = _rows(source.rope, pages, places) + (starts - TRAITS.listed_latent)
        rope = tl.load(spread(rope, 1, TILE, True), is_rope[:, None] & in_row, 0.0)
        exponents = _rows(source.exponents, pages, places) + (index % TILES).to(tl.int64) * source.exponents.channel
        scales = tl.maximum(tl.load(exponents, is_latent, 0).to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        latent = narrow(widen_fp8(bits, tl.float32, TRAITS.native_fp8) * scales[:, None], rope.dtype)
        targets = (copies.origin + keys.to(tl.int64) * copies.row_bytes).to(tl.pointer_type(rope.dtype)) + starts
        values = tl.where(is_latent[:, None], latent, rope)
        tl.store(spread(targets, 1, TILE, True), values, mask=is_there[:, None] & in_row)


@triton.jit
def _widen_share(
    sources: tl.tuple, widened: tl.tuple, b: tl.tensor, queries: tl.tuple, end: tl.tensor, TRAITS: tl.constexpr
) -> tuple[Copies, Copies]:
    """Decide whether sequence b is widened, and copy this query's share. Return the window's and the entries' copies.

    `queries` is the range of programs that have the sequence's queries, and `end` the position after this one's.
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


@triton.jit
def _append_entries(
    entries: tl.tuple,
    copies: tl.tuple,
    b: tl.tensor,
    token: tl.tensor,
    end: tl.tensor,
    own_list: tl.tuple,
    length: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Append the entries that the first `end` tokens complete, or the selected ones. Return the length and faults."""
    complete, faults = divide(end, entries.ratio), tl.zeros_like(length)
    count = tl.where(entries.kind == 0, complete, entries.k)
    selected = entries.positions
    selected = Vector(selected.address + token.to(tl.int64) * selected.row, selected.column, entries.kind)
    for start in steps(0, count, STEP):
        index = start + tl.arange(0, STEP)
        keys = read_index(selected, index, index < count, index)
        wanted = (index < count) & (keys >= 0) & (keys < complete)
        counted = tl.cumsum(wanted.to(tl.int32))
        faults += _append(entries.source, copies, b, keys, wanted, own_list, length + counted - 1)
        length += tl.max(counted)
    return length, faults


@triton.jit
def list_rows(
    recent: tl.tuple,
    window: tl.tensor,
    entries: tl.tuple,
    lists: tl.tuple,
    widened: tl.tuple,
    first_token: tl.tensor,
    width: tl.tensor,
    TRAITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Fill `lists` for the queries from `first_token` on, one for each program. A list holds up to `width` rows."""
    await_previous_kernel(OVERLAP)
    batch, query = recent.batch, tl.program_id(0)
    token, in_order = first_token + query, starts_ascend(batch)
    b = sequence_of(batch, token)
    q_start, q_len, kv_len, _, broken = inspect(batch, b)
    end = tl.where(in_order & (b < batch.size), tl.maximum(kv_len - q_len + token - q_start + 1, 0), 0)
    of_window, of_entries = (), ()
    if len(widened) > 0:
        # Only this round's queries copy rows, and only those that have a position.
        first = tl.maximum(q_start + tl.maximum(q_len - kv_len, 0) - first_token, 0)
        programs = first, tl.minimum(q_start + q_len - first_token, tl.num_programs(0))
        of_window, of_entries = _widen_share((recent, window, entries), widened, b, programs, end, TRAITS)

    own_list = lists.words + query.to(tl.int64) * width * (2 + (len(recent.exponents) > 0)), width
    length, faults = tl.minimum(end, window), (broken | ~in_order).to(tl.int32)
    for start in steps(0, length, WINDOW_STEP):
        columns = start + tl.arange(0, WINDOW_STEP)
        faults += _append(recent, of_window, b, end - length + columns, columns < length, own_list, columns)
    if len(entries) > 0:
        length, more_faults = _append_entries(entries, of_entries, b, token, end, own_list, length)
        faults += more_faults
    tl.store(lists.kv_lens + query, tl.where(faults > 0, sequences.UNBOUNDED, length))

    # A row of the padding is a sequence without a query.
    queries = tl.where(in_order, query_start(batch, batch.size), batch.tokens) - first_token
    tl.store(lists.q_starts + query + 1, tl.minimum(query + 1, tl.maximum(queries, 0)))
    if query == 0:
        tl.store(lists.q_starts, 0)
