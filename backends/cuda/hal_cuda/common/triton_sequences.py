"""Where a sequence's queries and keys lie. `batch` is a `sequences.Sequences`, and `b` a sequence's index in it.

Lengths and positions are global, across all ranks. A key is named by its index among the keys of its sequence that this
rank holds. Without a shard, that is its position.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import divide, offset, read_index, steps

SEARCH = tl.constexpr(256)  # sequences looked at in one step
# Entries of the page table checked in one step. The first step is short, as most ranges need no other.
FIRST_SCAN, SCAN = tl.constexpr(256), tl.constexpr(2048)


@triton.jit
def _clamp(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(x, most), 0)


@triton.jit
def keys_before(shard: tl.tuple, positions: tl.tensor) -> tl.tensor:
    """Return how many of this rank's keys come before each of `positions`, which are at least 0."""
    if len(shard) > 0:
        periods = divide(positions, shard.period)
        place = positions - periods * shard.period.value - shard.offset
        positions = periods * shard.interleave.value + _clamp(place, shard.interleave.value)
    return positions


@triton.jit
def key_at(shard: tl.tuple, positions: tl.tensor) -> tl.tensor:
    """Return the keys at `positions`, which are at least 0. A key that another rank holds is -1."""
    if len(shard) > 0:
        periods = divide(positions, shard.period)
        place = positions - periods * shard.period.value - shard.offset
        positions = tl.where(
            (place >= 0) & (place < shard.interleave.value), periods * shard.interleave.value + place, -1
        )
    return positions


@triton.jit
def position_of(shard: tl.tuple, keys: tl.tensor) -> tl.tensor:
    """Return the positions of `keys`, which are at least 0. With a shard they are int64."""
    if len(shard) > 0:
        keys = offset(divide(keys, shard.interleave), shard.period.value - shard.interleave.value) + keys + shard.offset
    return keys


@triton.jit
def _read_start(batch: tl.tuple, b: tl.tensor) -> tl.tensor:
    b = tl.minimum(b, batch.size)
    return read_index(batch.q_starts, b, b >= 0, b * batch.q_len)


@triton.jit
def query_start(batch: tl.tuple, b: tl.tensor) -> tl.tensor:
    """Return the first query token of the sequences `b`. Past the last sequence, it is where the padding starts."""
    return _clamp(_read_start(batch, b), batch.tokens)


@triton.jit
def sequence_of(batch: tl.tuple, token: tl.tensor) -> tl.tensor:
    """Return the sequence of one query token. A token of the padding gives `batch.size`."""
    if batch.q_starts.kind == 0:
        b = token // batch.q_len
    else:
        b = tl.full((), 0, tl.int32)
        for start in steps(0, batch.size, SEARCH):
            others = start + tl.arange(0, SEARCH)
            b += tl.sum(((others < batch.size) & (query_start(batch, others + 1) <= token)).to(tl.int32))
    return b


@triton.jit
def sequences_of(batch: tl.tuple, tokens: tl.tensor) -> tl.tensor:
    """As `sequence_of` for several tokens, by bisection. That is quick once `starts_ascend` has cached the starts."""
    b, span = tl.zeros_like(tokens), batch.size + 1
    while span > 1:
        half = span // 2
        b += tl.where(query_start(batch, b + half) <= tokens, half, 0)
        span -= half
    return b


@triton.jit
def _first_tile(batch: tl.tuple, b: tl.tensor, rows_per_query: tl.tensor, M: tl.constexpr) -> tl.tensor:
    return (query_start(batch, b).to(tl.int64) * rows_per_query // M).to(tl.int32) + b


@triton.jit
def find_tile(
    batch: tl.tuple, index: tl.tensor, rows_per_query: tl.tensor, M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the sequence of one of `T * rows_per_query // M + B` tiles of M rows, and the tile's first row in it.

    The host does not know the lengths, so it launches one tile per sequence more than the queries could fill. Sequence
    b owns the tiles from `q_starts[b] * rows_per_query // M + b` on, which is always enough, and needs no prefix sum to
    find. A spare tile's row is below 0 or past the sequence's last.
    """
    b = tl.full((), -1, tl.int32)
    for start in steps(0, batch.size, SEARCH):
        others = start + tl.arange(0, SEARCH)
        b += tl.sum(((others < batch.size) & (_first_tile(batch, others, rows_per_query, M) <= index)).to(tl.int32))
    b = tl.maximum(b, 0)
    return b, (index - _first_tile(batch, b, rows_per_query, M)) * M


@triton.jit
def _descends(b: tl.tensor, q_start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return (stop < q_start) | ((b == 0) & (q_start != 0))


@triton.jit
def room_in(batch: tl.tuple, table_row: tl.tensor) -> tl.tensor:
    """Return how many keys that row of the table can name, or how many follow that start in an unpaged cache."""
    room = tl.where(batch.table.address != 0, batch.capacity, batch.capacity - table_row)
    return tl.where((table_row >= 0) & (table_row < batch.row_count), room, 0)


@triton.jit
def inspect(batch: tl.tuple, b: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return `q_start`, `q_len`, `kv_len` and the table row of the sequences `b`, and whether each breaks a bound.

    Without a page table, the table row is the index of the first key. A sequence that breaks a bound gets a `kv_len` of
    0, and one past the last has neither queries nor keys.
    """
    real = b < batch.size
    # All four loads are in flight before the first is needed.
    q_start, stop = _read_start(batch, b), _read_start(batch, b + 1)
    kv_len, table_row = read_index(batch.kv_lens, b, real, batch.capacity), read_index(batch.table_rows, b, real, b)
    bad_starts = (stop > batch.tokens) | _descends(b, q_start, stop)
    q_start, kv_len = _clamp(q_start, batch.tokens), tl.maximum(kv_len, 0)
    q_len = tl.maximum(_clamp(stop, batch.tokens) - q_start, 0)
    room = room_in(batch, table_row)
    too_many_keys = (keys_before(batch.shard, kv_len) > room) | (kv_len > batch.most_keys)
    broken = real & (too_many_keys | bad_starts | (q_len > batch.most_queries))
    return q_start, q_len, tl.where(real & ~broken, kv_len, 0), table_row, broken


@triton.jit
def locate(batch: tl.tuple, b: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return what `inspect` does, with no queries for a sequence that breaks a bound. `mark_broken` writes its rows."""
    q_start, q_len, kv_len, table_row, broken = inspect(batch, b)
    return q_start, tl.where(broken, 0, q_len), kv_len, table_row


@triton.jit
def starts_ascend(batch: tl.tuple) -> tl.tensor:
    """Return whether `q_starts` ascends from 0. If not, a row may belong to two sequences, or to none."""
    descents = tl.full((), 0, tl.int32)
    for start in steps(0, tl.where(batch.q_starts.kind != 0, batch.size, 0), SEARCH):
        b = start + tl.arange(0, SEARCH)
        descents += tl.sum(_descends(b, _read_start(batch, b), _read_start(batch, b + 1)).to(tl.int32))
    return descents == 0


@triton.jit
def table_row_pointer(batch: tl.tuple, table_row: tl.tensor) -> tl.tensor:
    return (batch.table.address + table_row.to(tl.int64) * batch.table.row).to(tl.pointer_type(tl.int32))


@triton.jit
def _entries(batch: tl.tuple, table_row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return table_row_pointer(batch, table_row) + offset(columns, batch.table.column >> 2)


@triton.jit
def pages_of(
    batch: tl.tuple, table_row: tl.tensor, keys: tl.tensor, wanted: tl.tensor, PAGED: tl.constexpr = False
) -> tl.tensor:
    """Return the pages of the `wanted` keys of one sequence. Unless `PAGED`, each key may be a page."""
    pointers = _entries(batch, table_row, divide(keys, batch.page_size))
    if PAGED:
        pages = tl.load(pointers, mask=wanted, other=0)
    else:
        pages = tl.load(pointers, mask=wanted & (batch.table.address != 0), other=table_row + keys)
    return pages


@triton.jit
def is_missing(batch: tl.tuple, pages: tl.tensor) -> tl.tensor:
    """Return which of the page numbers name no page of the cache."""
    return pages.to(tl.uint32) >= batch.pages.to(tl.uint32)


@triton.jit
def _names_no_page(batch: tl.tuple, table_row: tl.tensor, columns: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    pointers = _entries(batch, table_row, columns)
    pages, upper = tl.load(pointers, wanted, 0), tl.load(pointers + 1, wanted & (batch.wide_table != 0), 0)
    return wanted & ((upper != 0) | is_missing(batch, pages))


@triton.jit
def lacks_page(batch: tl.tuple, table_row: tl.tensor, keys: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Return which of the `wanted` keys of one sequence lie in a missing page."""
    return _names_no_page(batch, table_row, divide(keys, batch.page_size), wanted & (batch.table.address != 0))


@triton.jit
def existing(batch: tl.tuple, pages: tl.tensor) -> tl.tensor:
    """Clamp page numbers to the cache, so that a missing one is safe to read. The caller marks the result."""
    return tl.minimum(pages.to(tl.uint32), batch.pages.to(tl.uint32) - 1).to(tl.int32)


@triton.jit
def places_of(batch: tl.tuple, keys: tl.tensor) -> tl.tensor:
    """Return the keys' offsets in their pages."""
    return keys - divide(keys, batch.page_size) * batch.page_size.value


@triton.jit
def _scan(batch: tl.tuple, table_row: tl.tensor, columns: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return _names_no_page(batch, table_row, columns, columns < stop).to(tl.int32)


@triton.jit
def scan_pages(batch: tl.tuple, table_row: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Return flags, of which one is set if one of a sequence's keys `[low, high)` lies in a missing page.

    The caller reduces them as late as it can, so that the loads overlap its other work.
    """
    first = divide(low, batch.page_size)
    stop = tl.where((high > low) & (batch.table.address != 0), divide(high - 1, batch.page_size) + 1, 0)
    later = tl.zeros_like(first)
    for start in steps(first + FIRST_SCAN, stop, SCAN):
        later |= tl.max(_scan(batch, table_row, start + tl.arange(0, SCAN), stop))
    return later | _scan(batch, table_row, first + tl.arange(0, FIRST_SCAN), stop)
