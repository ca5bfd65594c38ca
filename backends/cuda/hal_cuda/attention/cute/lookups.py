"""Page table lookups for the producer. Each lane looks up one key of a KV block, ahead of the block's copy.

Sparse positions are read one block earlier still. A `Cursor` holds the results in between.

The producer is close to the critical path, so a `Source` has all that a work tile's lookups share. Its fields pass
through `uniform`, or ptxas would compute them again for each block.
"""

from typing import NamedTuple

from cutlass import Int32, Int64, Uint32

from hal_cuda.attention.cute.config import GROUP, CuteConfig
from hal_cuda.attention.cute.masks import least_start
from hal_cuda.attention.cute.sequences import divide, inspect, key_at, sequence_of, visible
from hal_cuda.attention.cute.warpgroups import warp_in_warpgroup
from hal_cuda.attention.cute.work_tiles import report_fault
from hal_cuda.attention.params import AttentionParams, Pages
from hal_cuda.attention.records import WorkTile
from hal_cuda.common.cute_block import lane
from hal_cuda.common.cute_memory import load_or, mul_wide, uniform
from hal_cuda.common.ptx import below, maximum, minimum, where
from hal_cuda.common.sequences import Sequences


class Table(NamedTuple):
    """One sequence's part of a page table."""

    address: Int64  # of its row
    page_size: Int32  # 0 for an unpaged cache, which counts as one page
    first_token: Int32  # of the sequence in an unpaged cache, or else 0


class Source(NamedTuple):
    """Where a work tile's keys are looked up."""

    table: Table
    # The keys that some query sees, or the valid sparse positions. Any other key may hold NaN, and must not be read.
    low: Int32
    high: Int32
    positions: Int64  # the address of the query's sparse positions
    columns: Int32  # where the work tile's part of them ends


class Cursor(NamedTuple):
    """Where one lane's key of a KV block lies in the cache."""

    page: Int32  # -1 if the key is not wanted, or, after `check_page`, if its page does not exist
    offset: Int32  # of the key in its page; -1 if the key is not wanted
    page_upper: Int32  # the upper half of an int64 page number, until `check_page`
    index: Int32  # of this lane's key in the next block; negative if the lane has none
    position: Int32  # the sparse position at that index
    upper: Int32  # the upper half of that position


def own_row() -> Int32:
    """Return the row of a block that this lane looks up.

    Warp w copies the rows 4w to 4w + 3 of every `GROUP` rows, and its lanes stand for those rows in order.
    """
    return GROUP * (lane() >> 2) + 4 * warp_in_warpgroup() + (lane() & 3)


def uniform_address(address: Int64) -> Int64:
    return Int64(uniform(Int32(address >> 32))) << 32 | Int64(Uint32(uniform(Int32(address))))


def row_address(batch: Sequences, row: Int32) -> Int64:
    return uniform_address(batch.table.address + Int64(row) * batch.table.row)


def entry_address(batch: Sequences, row: Int64, column: Int32) -> Int64:
    return row + Int64(Uint32(column)) * batch.table.column


def open_table(batch: Sequences, table_row: Int32) -> Table:
    is_paged = batch.table.address != 0
    page_size, first_token = where(is_paged, batch.page_size.value, 0), where(is_paged, Int32(0), table_row)
    return Table(row_address(batch, table_row), uniform(page_size), uniform(first_token))


def open_source(p: AttentionParams, work: WorkTile, work_index: Int32, config: CuteConfig) -> Source:
    batch, end = p.sparse_batch or p.batch, work.block_end * config.tile_n
    if p.sparse_batch:
        _, _, high, table_row, broken = inspect(batch, sequence_of(batch, work.table_row))
        report_fault(work_index, broken, config)
        low, positions = Int32(0), (row_address(p.batch, work.table_row), uniform(minimum(work.kv_len, end)))
    else:
        low, high = visible(p, work.kv_len - work.q_len, work.kv_len - 1, work.kv_len)
        if p.masks:
            low = minimum(maximum(low, least_start(p, work, config.tile_m)), high)
        low, high, table_row, positions = uniform(low), minimum(high, end), work.table_row, (Int64(0), Int32(0))
    if config.traits.keys == "expanded":
        return Source(Table(Int64(0), Int32(0), table_row), low, uniform(high), *positions)
    return Source(open_table(batch, table_row), low, uniform(high), *positions)


def find(batch: Sequences, table: Table, key: Int32, config: CuteConfig) -> tuple[Int32, Int32, Int32]:
    """Start the lookup of a key's page, and return the first fields of its cursor. A key of -1 is not wanted."""
    wanted = key >= 0
    page = where(wanted, Int32(0), -1)
    if config.traits.keys == "expanded":
        return page, table.first_token + key, Int32(0)
    column = divide(key, batch.page_size)
    address = entry_address(batch, table.address, column)
    (page,), (upper,) = (
        load_or(page, wanted & (table.page_size != 0), address),
        load_or(0, wanted & (batch.wide_table != 0), address + 4),
    )
    return page, where(wanted, table.first_token + key - column * table.page_size, -1), upper


def check_page(p: AttentionParams, cursor: Cursor, work_index: Int32, config: CuteConfig) -> Cursor:
    if config.traits.keys == "expanded":  # an earlier kernel has checked
        return cursor
    return checked(p.sparse_batch or p.batch, cursor, work_index, config)


def checked(batch: Sequences, cursor: Cursor, work_index: Int32, config: CuteConfig) -> Cursor:
    """Wait for a cursor's page. One outside the cache becomes -1, which reads as zeros, and reports a fault."""
    exists = below(cursor.page, batch.pages) & (cursor.page_upper == 0)
    report_fault(work_index, where(exists, Int32(-1), cursor.offset) >= 0, config)
    return cursor._replace(page=where(exists, cursor.page, -1), page_upper=Int32(0))


def _read_position(p: AttentionParams, source: Source, column: Int32) -> tuple[Int32, Int32]:
    """Start the load of this lane's sparse position, and return its lower and upper 32 bits."""
    if not p.sparse_batch:
        return Int32(0), Int32(0)
    address, wanted = entry_address(p.batch, source.positions, column), below(column, source.columns)
    return load_or(-1, wanted, address)[0], load_or(0, wanted & (p.batch.wide_table != 0), address + 4)[0]


def first_index(work: WorkTile, config: CuteConfig) -> Int32:
    """Return this lane's key in a work tile's first block. If it has none, the index stays negative in all blocks."""
    return where(own_row() < config.tile_n, work.block_begin * config.tile_n + own_row(), -(2**31))


def start(p: AttentionParams, work: WorkTile, work_index: Int32, config: CuteConfig) -> tuple[Source, Cursor]:
    """Return a work tile's source, and the cursor to pass to `look_ahead` for its first block."""
    source, index = open_source(p, work, work_index, config), first_index(work, config)
    return source, Cursor(Int32(0), Int32(0), Int32(0), index, *_read_position(p, source, index))


def look_ahead(p: AttentionParams, source: Source, cursor: Cursor, config: CuteConfig) -> Cursor:
    """Start the lookups for the block after `cursor`'s, and return its cursor."""
    if p.sparse_batch:
        is_valid = (cursor.upper == 0) & below(cursor.position, source.high)
        key = where(is_valid, key_at(p.sparse_batch.shard, cursor.position), -1)
    else:
        key = where((cursor.index >= source.low) & (cursor.index < source.high), cursor.index, -1)
    index = cursor.index + config.tile_n
    return Cursor(*find(p.sparse_batch or p.batch, source.table, key, config), index, *_read_position(p, source, index))


def key_address(tensor: Pages, head: Int32, cursor: Cursor, itemsize: int = 2) -> Int64:
    """Return the address of this lane's key in one tensor of the cache, or 0 if it is not to be read."""
    element = mul_wide(cursor.page, tensor.page) + mul_wide(cursor.offset, tensor.token) + Int64(head) * tensor.head
    return where(cursor.page >= 0, tensor.pointer + itemsize * element, 0)
