"""The kernels of `find_prefixes`. Each has a program for each sequence. `table` is a `Table`, and `found` a `Found`.

The first compares a sequence with the first of its group. The second counts who would share a prefix of that length,
and the third takes the length that saves the most reads.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import read_index, steps

STEP = tl.constexpr(512)  # sequences, or entries of the table, that are looked at together


@triton.jit
def _locate(table: tl.tuple, b: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the table rows of the sequences `b`, their page sizes, and the pages that they fill."""
    rows = read_index(table.table_rows, b, b < table.size, b)
    is_there = (b < table.size) & (rows >= 0) & (rows < table.rows)
    lengths = tl.maximum(read_index(table.kv_lens, b, is_there, 0), 0)
    sizes = tl.where(table.page_size > 0, table.page_size, tl.maximum(lengths - 1, 0) // table.width + 1)
    return rows, sizes, tl.minimum(lengths // sizes, table.width)


@triton.jit
def _pages(table: tl.tuple, rows: tl.tensor, columns: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    address = (
        table.entries.address + rows.to(tl.int64) * table.entries.row + columns.to(tl.int64) * table.entries.column
    )
    words = address.to(tl.pointer_type(tl.uint32))
    upper = tl.load(words + 1, wanted & (table.is_wide != 0), 0)
    return upper.to(tl.uint64) << 32 | tl.load(words, wanted, 0).to(tl.uint64)


@triton.jit
def compare_with_leaders(table: tl.tuple, found: tl.tuple) -> None:
    b = tl.program_id(0)
    row, _, filled = _locate(table, b)
    first_page, leader = _pages(table, row, b * 0, filled > 0), b
    for start in steps(0, tl.where(filled > 0, b, 0), STEP):
        others = start + tl.arange(0, STEP)
        rows, _sizes, counts = _locate(table, others)
        is_member = (counts > 0) & (_pages(table, rows, others * 0, counts > 0) == first_page)
        leader = tl.minimum(leader, tl.min(tl.where(is_member, others, b)))
    leader_row, _, leader_filled = _locate(table, leader)
    common = tl.minimum(filled, leader_filled)
    start = tl.where(leader == b, common, 0)
    while start < common:
        columns = start + tl.arange(0, STEP)
        differs = _pages(table, row, columns, columns < common) != _pages(table, leader_row, columns, columns < common)
        common, start = tl.min(tl.where(differs, columns, common)), start + STEP
    tl.store(found.leaders + b, leader)
    tl.store(found.common + b, common)


@triton.jit
def _of_group(table: tl.tuple, found: tl.tuple, values: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Load `STEP` of `values`, with 0 for the sequences that are not in this program's group."""
    others = start + tl.arange(0, STEP)
    leaders = tl.load(found.leaders + others, others < table.size, -1)
    return tl.load(values + others, leaders == tl.load(found.leaders + tl.program_id(0)), 0)


@triton.jit
def count_sharers(table: tl.tuple, found: tl.tuple) -> None:
    own, count = tl.load(found.common + tl.program_id(0)), tl.full((), 0, tl.int32)
    for start in steps(0, table.size, STEP):
        count += tl.sum((_of_group(table, found, found.common, start) >= own).to(tl.int32))
    tl.store(found.sharers + tl.program_id(0), count)


@triton.jit
def choose_prefixes(table: tl.tuple, found: tl.tuple, out: tl.tuple) -> None:
    b, best, pages = tl.program_id(0), tl.full((), 1, tl.int64), tl.full((), 0, tl.int32)
    for start in steps(0, table.size, STEP):
        common = _of_group(table, found, found.common, start)
        saved = common.to(tl.int64) * (_of_group(table, found, found.sharers, start) - 1)
        most = tl.maximum(tl.max(saved), best)
        best, pages = most, tl.max(tl.maximum(tl.where(saved == most, common, 0), tl.where(best == most, pages, 0)))
    page_size = _locate(table, b)[1]
    for start in steps(0, tl.where(table.page_size == 0, table.size, 0), STEP):
        sizes = _locate(table, start + tl.arange(0, STEP))[1]
        page_size = tl.min(
            tl.where(_of_group(table, found, found.common, start) >= pages, tl.minimum(sizes, page_size), page_size)
        )
    tokens = tl.where(tl.load(found.common + b) >= pages, pages, 0) * page_size
    tl.store((out.address + b.to(tl.int64) * out.stride).to(tl.pointer_type(tl.int32)), tokens)
