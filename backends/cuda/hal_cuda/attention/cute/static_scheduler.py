"""The static scheduler, which runs a short step in one launch: each CTA computes its work tiles from the lengths.

Building a work queue takes as long as several KV blocks, which a short prompt cannot afford. Here a warp takes 32
sequences at a time, one in each lane, and finds their n-th longest tile by bisection. The CTAs take the tiles in that
order, in zigzag: every other wave runs from the last CTA to the first, so that all get about as many keys. No tile is
split.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from hal_cuda.attention.cute import fill, work_tiles
from hal_cuda.attention.cute.config import CuteConfig
from hal_cuda.attention.cute.params import StaticParams
from hal_cuda.attention.cute.schedulers import Load, Progress
from hal_cuda.attention.cute.sequences import clamp, divide, is_selected, locate, starts_ascend, visible
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import WorkTile
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import lane, warp_scan, warp_sum
from hal_cuda.common.ptx import ceil_div, minimum, quotient, where
from hal_cuda.common.sequences import UNBOUNDED

MAX_SORTED_KEYS = 1 << 14  # longer contexts sort as equals, so that a row's position fits 32 bits


class Sequence(NamedTuple):
    """A lane's sequence. Its tiles lie at consecutive positions, which count tiles from the sequence's first token."""

    q_start: Int32
    q_len: Int32
    kv_len: Int32
    table_row: Int32
    first_position: Int32
    tiles: Int32  # for each KV head; 0 if another launch takes the sequence


def _own_sequence(p: AttentionParams, static: StaticParams, first: Int32, config: CuteConfig) -> Sequence:
    q_start, q_len, kv_len, table_row = locate(p.batch, first + lane())
    is_long = (q_len > static.rule.max_queries) | (kv_len < static.rule.min_keys)
    rows = where(is_long & is_selected(p.batch, static.selection, first + lane()), q_len * p.group.value, 0)
    first_position = quotient(clamp(kv_len - q_len, MAX_SORTED_KEYS) * p.group.value, config.tile_m)
    return Sequence(q_start, q_len, kv_len, table_row, first_position, ceil_div(rows, config.tile_m))


def _tiles_from(own: Sequence, position: Int32) -> Int32:
    """Return how many of a sequence's tiles lie at that position or later."""
    return clamp(own.first_position + own.tiles - position, own.tiles)


@cute.jit
def _nth_latest(own: Sequence, n: Int32) -> tuple[Int32, Int32]:
    """Return the lane and the position of the warp's n-th latest tile. A later tile sees more keys."""
    low = cute.arch.warp_redux_sync(where(own.tiles > 0, own.first_position, UNBOUNDED), "min")
    high = cute.arch.warp_redux_sync(where(own.tiles > 0, own.first_position + own.tiles, 0), "max")
    while high - low > 1:
        middle = (low + high) >> 1
        is_reached = warp_sum(_tiles_from(own, middle)) > n
        low, high = where(is_reached, middle, low), where(is_reached, high, middle)
    later = _tiles_from(own, high)
    upto = warp_sum(later) + warp_scan(_tiles_from(own, low) - later)  # at one position, the sequences go in order
    return warp_sum(Int32(upto <= n)), low


def _work_tile(p: AttentionParams, static: StaticParams, first: Int32, index: Int32, config: CuteConfig) -> WorkTile:
    """Return a work tile of the 32 sequences from `first` on, with the blocks that `build_work_queue` would give it."""
    own, n = _own_sequence(p, static, first, config), quotient(index, p.kv_heads)
    owner, position = _nth_latest(own, n)
    q_start, q_len, kv_len, table_row, first_position = (memory.shuffle(value, owner) for value in own[:-1])
    row = (position - first_position) * config.tile_m
    first_query, last_query = divide(row, p.group), minimum(divide(row + config.tile_m - 1, p.group), q_len - 1)
    low, high = visible(p, kv_len - q_len + first_query, kv_len - q_len + last_query, kv_len)
    # A tile that sees no key still has one block. With a `kv_len` of 0, none of it is read.
    has_keys = high > low
    fields = {
        "block_begin": where(has_keys, quotient(low, config.tile_n), 0),
        "block_end": where(has_keys, ceil_div(high, config.tile_n), 1),
        "kv_len": where(has_keys, kv_len, 0),
        "q_len": q_len,
        "q_start": q_start,
        "first_row": row,
        "kv_head": index - n * p.kv_heads,
        "table_row": table_row,
    }
    uniform = {name: memory.uniform(value) for name, value in fields.items()}
    return work_tiles.empty_tile()._replace(**uniform, partial_row=Int32(-1))


@cute.jit
def run(load: Load, p: AttentionParams, static: StaticParams, config: CuteConfig) -> Progress:
    """Load this CTA's work tiles. Then write the rows that none covers, while the consumers finish."""
    in_order, cta, ctas = starts_ascend(p.batch), Int32(cute.arch.block_idx()[0]), Int32(cute.arch.grid_dim()[0])
    progress, index, step = Progress(Int32(0), Int32(0)), cta, 2 * (ctas - cta) - 1
    for first in cutlass.range(0, where(in_order, p.batch.size, 0), 32, unroll=1):
        tiles = warp_sum(_own_sequence(p, static, first, config).tiles) * p.kv_heads
        while index < tiles:
            progress = load(_work_tile(p, static, first, index, config), progress)
            index, step = index + step, 2 * ctas - step
        index -= tiles
    if in_order:
        fill.zero_padding(p, static.rule.max_queries == 0, config)  # otherwise split-KV's combine kernel does
        fill.mark_broken(p, static.selection, config)
    else:
        fill.mark_all(p, config)
    return progress
