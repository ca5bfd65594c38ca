"""Passing work tiles from the producer to the consumers through shared memory, and finding a tile's rows.

`work_index` counts a CTA's work tiles. The query heads of one KV head are packed into the rows, as in
`attention.triton.mainloop`.
"""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from hal_cuda.attention.cute.config import WORK_TILE_SLOTS, CuteConfig
from hal_cuda.attention.cute.sequences import divide
from hal_cuda.attention.params import AttentionParams, Rows
from hal_cuda.attention.records import WORK_TILE_BYTES, WorkTile
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import thread


def empty_tile() -> WorkTile:
    return WorkTile(*[Int32(0)] * len(WorkTile._fields))


def load_tile(address: Int32 | Int64) -> WorkTile:
    """Load a work tile from global or shared memory into uniform registers."""
    words = [word for start in range(0, WORK_TILE_BYTES, 16) for word in memory.load(address + start, 4)]
    return WorkTile(*map(memory.uniform, words))


def _slot(work_index: Int32, config: CuteConfig) -> Int32:
    return memory.shared(config.scheduler_memory.work_tiles + (work_index & WORK_TILE_SLOTS - 1) * WORK_TILE_BYTES)


def publish(work: WorkTile, work_index: Int32, config: CuteConfig) -> None:
    """Store a work tile for the consumers. The producer must have acquired the tile's Q buffer.

    Overwriting the slot is then safe: the Q buffer is free, so all consumers are past the slot's previous tile.
    """
    for start in range(0, len(work), 4):
        memory.store(_slot(work_index, config) + 4 * start, work[start : start + 4], thread() == 0)


def fetch(work_index: Int32, config: CuteConfig) -> WorkTile:
    """Return the work tile that the producer has published."""
    return load_tile(_slot(work_index, config))


def _fault_address(work_index: Int32, config: CuteConfig) -> Int32:
    return memory.shared(config.scheduler_memory.faults + (work_index & WORK_TILE_SLOTS - 1) * 4)


def report_fault(work_index: Int32, is_faulty: Boolean, config: CuteConfig) -> None:
    """Record that one of a work tile's keys is not in the cache, if `is_faulty`.

    Any producer thread may call this, before it commits the key's block. The slot gets `work_index + 1`, so it never
    needs clearing.
    """
    memory.store(_fault_address(work_index, config), [work_index + 1], is_faulty)


def report_fault_in_all(is_faulty: Boolean, config: CuteConfig) -> None:
    """Make all the CTA's work tiles faulty, if `is_faulty`. This is only for compressed keys."""
    memory.store(memory.shared(config.scheduler_memory.all_faulty), [1], is_faulty)


def is_faulty(work_index: Int32, config: CuteConfig) -> Boolean:
    is_reported = memory.load(_fault_address(work_index, config))[0] == work_index + 1
    if config.traits.keys == "compressed":
        is_reported |= memory.load(memory.shared(config.scheduler_memory.all_faulty))[0] != 0
    return is_reported


class Row(NamedTuple):
    token: Int32
    head: Int32
    position: Int32
    is_real: Boolean


def row_of(p: AttentionParams, work: WorkTile, index: Int32) -> Row:
    """Return the token, query head and position of a work tile's row, and whether the sequence has that row."""
    row = work.first_row + index
    query = divide(row, p.group)
    head = row + (work.kv_head - query) * p.group.value
    return Row(work.q_start + query, head, work.kv_len - work.q_len + query, query < work.q_len)


def address_of(rows: Rows, row: Row, itemsize: int = 2) -> Int64:
    """Return the address of a row in the queries or in the output."""
    return rows.pointer + itemsize * (Int64(row.token) * rows.token + Int64(row.head) * rows.head)
