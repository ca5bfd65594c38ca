"""The queries of `compressed_attention`, as the scheduler sees them.

Each query is a sequence, as in `sparse_mla`. Its keys are its window, and then one for each column of its positions, or
without positions one for each complete entry. A column that names no complete entry is a gap, which the consumers mask.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from hal_cuda.attention.cute import lookups
from hal_cuda.attention.cute.config import CuteConfig
from hal_cuda.attention.cute.sequences import divide, inspect, query_start
from hal_cuda.attention.cute.warpgroups import any_in_producer
from hal_cuda.attention.params import AttentionParams, Caches, Entries
from hal_cuda.attention.records import QueryRecord, WorkTile
from hal_cuda.common.cute_block import WARPGROUP_THREADS, thread
from hal_cuda.common.cute_memory import load_or, run_if, uniform
from hal_cuda.common.ptx import below, ceil_div, maximum, minimum, quotient, where
from hal_cuda.common.sequences import Sequences

SCAN_LOADS = 8  # that a thread has in flight in `cover_positions`


class Query(NamedTuple):
    sequence: Int32
    table_row: Int32  # of the window's cache
    end: Int32  # its position plus 1. It is 0 if the query sees nothing
    tokens: Int32  # in its window
    complete: Int32  # the entries that it may see
    is_broken: Boolean


def caches_of(p: AttentionParams) -> Caches:
    assert p.caches
    return p.caches


def describe(p: AttentionParams, b: Int32, token: Int32) -> tuple[Query, Boolean]:
    """Describe a query as one of sequence `b`, and return whether it is."""
    caches, entries = caches_of(p), caches_of(p).entries
    q_start, q_len, kv_len, table_row, is_broken = inspect(caches.recent.batch, b)
    is_own = below(token - q_start, q_len)
    end = where(is_own, maximum(kv_len - q_len + token - q_start + 1, 0), 0)
    return Query(b, table_row, end, minimum(end, caches.window), divide(end, entries.ratio), is_broken), is_own


@cute.jit
def _bisect(batch: Sequences, token: Int32) -> Int32:
    """Return the sequence of a token, which may differ between lanes. One of the padding gives `batch.size`."""
    b, span = Int32(0), batch.size + 1
    while span > 1:
        half = span >> 1
        b, span = b + where(query_start(batch, b + half) <= token, half, 0), span - half
    return b


def is_padding(p: AttentionParams, work: WorkTile) -> Boolean:
    return work.table_row >= caches_of(p).recent.batch.size


def _likely_sequence(batch: Sequences, token: Int32) -> Int32:
    """Return a token's sequence if all have as many queries, which is usual in a decode."""
    return minimum(quotient(token, maximum(batch.q_len, 1)), batch.size)


def read_record(p: AttentionParams, token: Int32) -> QueryRecord:
    """Return a query's record, or -1 in all fields if it has none."""
    caches, tokens = caches_of(p), p.batch.size
    address, wanted = caches.located + 4 * Int64(token), (caches.is_located != 0) & (token < tokens)
    return QueryRecord(*(load_or(-1, wanted, address + Int64(tokens) * (4 * i))[0] for i in range(4)))


@cute.jit
def locate(p: AttentionParams, token: Int32) -> tuple[Int32, Int32, Int32, Int32]:
    """Do what `sequences.locate` does, for a query as a sequence. Its real sequence takes the place of the table row.

    Without a record, it tries the likely sequence first, which saves the bisection's dependent loads.
    The count of keys assumes that the positions have their gaps at the end; `cover_positions` sees to the others.
    """
    caches, entries = caches_of(p), caches_of(p).entries
    batch, record = caches.recent.batch, read_record(p, token)
    keys, b = record.keys, record.sequence
    if (caches.is_located == 0) & (token < batch.tokens):
        query, is_own = describe(p, _likely_sequence(batch, token), token)
        if ~is_own:
            query = describe(p, _bisect(batch, token), token)[0]
        keys = query.tokens + where(entries.kind == 0, query.complete, minimum(query.complete, entries.k))
        b = query.sequence
    return token, Int32(token < batch.tokens), keys, b


def positions_of(entries: Entries, token: Int32) -> Int64:
    return lookups.uniform_address(entries.positions.address + Int64(token) * entries.positions.row)


def read_position(entries: Entries, row: Int64, column: Int32, wanted: Boolean, default: Int32) -> tuple[Int32, Int32]:
    """Start the load of a position, and return its lower and upper 32 bits."""
    address = row + Int64(Uint32(column)) * entries.positions.column
    low = load_or(default, wanted & (entries.kind != 0), address)[0]
    return low, load_or(0, wanted & (entries.kind == 2), address + 4)[0]


@cute.jit
def cover_positions(p: AttentionParams, work: WorkTile, config: CuteConfig) -> WorkTile:
    """Extend a query's last work tile to all columns of its positions, if one past the tile names a complete entry.

    That can only be in a context so short that it has fewer entries than columns.
    """
    caches, entries = caches_of(p), caches_of(p).entries
    covered, block_end = work.block_end * config.tile_n, work.block_end
    if (entries.kind != 0) & (covered >= work.kv_len) & (covered - caches.window < entries.k):
        query, row = describe(p, work.table_row, work.q_start)[0], positions_of(entries, work.q_start)
        found = Boolean(False)
        for first in cutlass.range(covered - query.tokens, entries.k, SCAN_LOADS * WARPGROUP_THREADS, unroll=1):
            found |= _names_an_entry(entries, row, first + thread(), query.complete)
        block_end = uniform(where(any_in_producer(found), ceil_div(query.tokens + entries.k, config.tile_n), block_end))
    return work._replace(block_end=block_end)


def _names_an_entry(entries: Entries, row: Int64, first: Int32, complete: Int32) -> Boolean:
    columns, found = [first + i * WARPGROUP_THREADS for i in range(SCAN_LOADS)], Boolean(False)
    for low, upper in [read_position(entries, row, column, column < entries.k, Int32(-1)) for column in columns]:
        found |= (upper == 0) & below(low, complete)
    return found


def _prefetch_elements(row: Int64, stride: Int64, count: Int32, own: Int32) -> None:
    """Prefetch the first of `count` elements into L2. Each thread of a warpgroup covers 8, a sector of int32."""
    run_if(8 * own < count, "prefetch.global.L2 [{$r0}];", row + Int64(8 * own) * stride)


def prefetch_positions(p: AttentionParams, token: Int32, own: Int32) -> None:
    """Prefetch a query's first positions. `own` is the thread's index in its warpgroup."""
    entries = caches_of(p).entries
    _prefetch_elements(positions_of(entries, token), entries.positions.column, entries.k, own)


def prefetch_lookups(p: AttentionParams, token: Int32, own: Int32) -> None:
    """Prefetch what the lookups of a query will probably read. This loads nothing, so it may precede the PDL wait."""
    caches, entries = caches_of(p), caches_of(p).entries
    batch, b = caches.recent.batch, _likely_sequence(caches.recent.batch, token)
    for vector, count in [(batch.q_starts, batch.size), (batch.kv_lens, batch.size), (p.sinks, p.group.value)]:
        _prefetch_elements(vector.address, vector.stride, where(vector.kind != 0, count, 0), own)
    prefetch_positions(p, token, own)
    for held in (batch, entries.cache.batch):
        is_known = (held.table.address != 0) & (held.table_rows.kind == 0) & (b < minimum(batch.size, held.row_count))
        columns = where(is_known, divide(held.capacity, held.page_size), 0)
        _prefetch_elements(lookups.row_address(held, b), held.table.column, columns, own)
