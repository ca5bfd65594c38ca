"""The kernel that lists the rows of `compressed_attention`'s queries. `attention.compressed` says why.

A program takes one query. It lists the window, and then the entries that the query sees, leaving no gaps. If the
sequence breaks a bound, or a row is not in its cache, the list gets an impossible length, which marks the query.
"""

import triton
import triton.language as tl

from hal_cuda.common import sequences
from hal_cuda.common.arguments import Vector
from hal_cuda.common.triton_language import await_previous_kernel, divide, read_index, steps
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


@triton.jit
def _rows(tensor: tl.tuple, pages: tl.tensor, places: tl.tensor) -> tl.tensor:
    return tensor.pointer + pages.to(tl.int64) * tensor.page + places.to(tl.int64) * tensor.token


@triton.jit
def _append(
    source: tl.tuple, b: tl.tensor, keys: tl.tensor, wanted: tl.tensor, own_list: tl.tuple, columns: tl.tensor
) -> tl.tensor:
    """Put sequence b's `wanted` keys into those columns of the list. Return how many cannot be listed."""
    batch, words, width = source.batch, own_list[0], own_list[1]
    table_row = read_index(batch.table_rows, b, b < batch.size, b)
    fits = wanted & (keys < room_in(batch, table_row)) & (columns < width)
    pages, places = pages_of(batch, table_row, keys, fits), places_of(batch, keys)
    is_there = fits & ~lacks_page(batch, table_row, keys, fits)
    tl.store(words + columns, _rows(source.latent, pages, places).to(tl.int64), mask=is_there)
    tl.store(words + width + columns, _rows(source.rope, pages, places).to(tl.int64), mask=is_there)
    if len(source.exponents) > 0:
        index = tl.arange(0, 8).to(tl.int64)[None, :]
        pointers = _rows(source.exponents, pages, places)[:, None] + index * source.exponents.channel
        exponents = tl.load(pointers, mask=is_there[:, None], other=0).to(tl.int64)
        tl.store(words + width + width + columns, tl.sum(exponents << 8 * index, 1), mask=is_there)
    return tl.sum((wanted & ~is_there).to(tl.int32))


@triton.jit
def _append_entries(
    entries: tl.tuple, b: tl.tensor, token: tl.tensor, end: tl.tensor, own_list: tl.tuple, length: tl.tensor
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
        faults += _append(entries.source, b, keys, wanted, own_list, length + counted - 1)
        length += tl.max(counted)
    return length, faults


@triton.jit
def list_rows(
    recent: tl.tuple,
    window: tl.tensor,
    entries: tl.tuple,
    lists: tl.tuple,
    first_token: tl.tensor,
    width: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    """Fill `lists` for the queries from `first_token` on, one for each program. A list holds up to `width` rows."""
    await_previous_kernel(OVERLAP)
    batch, query = recent.batch, tl.program_id(0)
    token, in_order = first_token + query, starts_ascend(batch)
    b = sequence_of(batch, token)
    q_start, q_len, kv_len, _, broken = inspect(batch, b)
    end = tl.where(in_order & (b < batch.size), tl.maximum(kv_len - q_len + token - q_start + 1, 0), 0)

    own_list = lists.words + query.to(tl.int64) * width * (2 + (len(recent.exponents) > 0)), width
    length, faults = tl.minimum(end, window), (broken | ~in_order).to(tl.int32)
    for start in steps(0, length, WINDOW_STEP):
        columns = start + tl.arange(0, WINDOW_STEP)
        faults += _append(recent, b, end - length + columns, columns < length, own_list, columns)
    if len(entries) > 0:
        length, more_faults = _append_entries(entries, b, token, end, own_list, length)
        faults += more_faults
    tl.store(lists.kv_lens + query, tl.where(faults > 0, sequences.UNBOUNDED, length))

    # A row of the padding is a sequence without a query.
    queries = tl.where(in_order, query_start(batch, batch.size), batch.tokens) - first_token
    tl.store(lists.q_starts + query + 1, tl.minimum(query + 1, tl.maximum(queries, 0)))
    if query == 0:
        tl.store(lists.q_starts, 0)
