"""Cutting the tiles of a list by their keys, where a few long ones would leave most of the chip idle.

Each part of a tile is a job, and leaves its sums in a slot of `ways.Cuts`. `join_cuts` adds them up, with each slot's
programs taking a share of the rows, so that all read about as much.
"""

import triton
import triton.language as tl

from hal_cuda.attention.triton_results import add_parts, finish
from hal_cuda.attention.triton_tile import make_tile
from hal_cuda.hopper.design import CUT_WORDS
from hal_cuda.jit.language import await_previous_kernel, steps

WORTH_CUTTING, SHORTEST_PART, MOST_PARTS = tl.constexpr(1024), tl.constexpr(256), tl.constexpr(128)
FIELDS = tl.constexpr(CUT_WORDS)


@triton.jit
def count_parts(keys: tl.tensor, work: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """For tiles of that many keys, if all tiles have `work`. Together the parts never outnumber the slots.

    There are two slots for each multiprocessor. One part on each is quicker, unless that leaves many of them without.
    """
    halves = tl.minimum(keys.to(tl.int64) * slots // tl.maximum(work, 1), 2 * MOST_PARTS).to(tl.int32)
    parts = tl.minimum(tl.where((halves % 2 == 1) & (halves < 8), halves, halves // 2), keys // SHORTEST_PART)
    return tl.where(keys < WORTH_CUTTING, 1, tl.maximum(parts, 1))


@triton.jit
def cut(block: tl.tensor, stop: tl.tensor, part: tl.tensor, parts: tl.tensor) -> tuple[tl.tensor, ...]:
    """One part of a tile's blocks, and how many parts have any. Those are the first ones."""
    each, more = (stop - block) // parts, (stop - block) % parts
    begin = block + part * each + tl.minimum(part, more)
    return begin, begin + each + (part < more).to(tl.int32), tl.minimum(stop - block, parts)


@triton.jit
def record(cuts: tl.tuple, slots: tl.tensor, fields: tl.tuple, mask: tl.tensor) -> None:
    """The fields: the sequence's first query and count, the tile's row and head, and which part of how many."""
    for field in tl.static_range(FIELDS):
        tl.store(cuts.records + FIELDS * slots + field, fields[field], mask=mask)


@triton.jit
def _join_rows(
    p: tl.tuple,
    cuts: tl.tuple,
    fields: tl.tuple,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    M: tl.constexpr,
    F: tl.constexpr,
) -> None:
    first, count, first_row, head, part, parts = fields
    origin, own = (tl.program_id(0) - part) * M, part * tl.num_programs(1) + tl.program_id(1)
    pieces = tl.cdiv(tl.minimum(count * p.group.value - first_row, M), ROWS) * F.value_runs
    for piece in steps(own, pieces, parts * tl.num_programs(1)):
        row, channel = piece // F.value_runs * ROWS, piece % F.value_runs * F.value_run
        rows = row + tl.arange(0, PARTS * ROWS) % ROWS
        real = make_tile(p, (first, count, count), first_row + rows, head)[3]
        sums = add_parts(cuts.sums, (origin + rows, origin + rows, M), real, parts, channel, PARTS, F)
        finish(
            p, head, make_tile(p, (first, count, count), first_row + row + tl.arange(0, ROWS), head), sums, channel, F
        )


@triton.jit
def join_cuts(
    p: tl.tuple, cuts: tl.tuple, M: tl.constexpr, LINES: tl.constexpr, F: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """A row of programs for each slot. They add `LINES` rows of parts at a time."""
    await_previous_kernel(OVERLAP)
    fields = [tl.load(cuts.records + FIELDS * tl.program_id(0) + field) for field in (0, 1, 2, 3, 4, 5)]
    part, parts = fields[4], fields[5]
    if (part < parts) & (parts >= LINES // 4):
        _join_rows(p, cuts, fields, 2, LINES // 2, M, F)
    elif (part < parts) & (parts > 1):
        _join_rows(p, cuts, fields, LINES // 4, 4, M, F)
