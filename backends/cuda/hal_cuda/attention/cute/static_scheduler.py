"""The static scheduler, which runs a short step in one launch: each CTA computes its work tiles from the lengths.

Building a work queue takes as long as several KV blocks, which a short prompt cannot afford. Here a lane stands for a
sequence, and a warp finds the n-th longest tile of the batch by bisection. The CTAs take the tiles in that order, in
zigzag: every other wave runs from the last CTA to the first, so that all get about as many keys. No tile is split.
"""

from typing import NamedTuple

from cutlass import Int32, cute

from hal_cuda.attention.cute import fill, work_tiles
from hal_cuda.attention.cute.config import CuteConfig
from hal_cuda.attention.cute.params import StaticParams
from hal_cuda.attention.cute.schedulers import Load, Progress
from hal_cuda.attention.cute.sequences import clamp, descends, divide, is_selected, locate, visible
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import WorkTile
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import lane, warp_scan, warp_sum
from hal_cuda.common.ptx import ceil_div, minimum, quotient, where

MAX_SORTED_KEYS = 1 << 14  # longer contexts sort as equals, so that a row's position fits 32 bits


class Sequence(NamedTuple):
    """A lane's sequence. Its tiles lie at consecutive positions, which count tiles from the sequence's first token."""

    q_start: Int32
    q_len: Int32
    kv_len: Int32
    table_row: Int32
    first_position: Int32
    tiles: Int32  # for each KV head; 0 if another launch takes the sequence


def _own_sequence(p: AttentionParams, static: StaticParams, config: CuteConfig) -> Sequence:
    q_start, q_len, kv_len, table_row = locate(p.batch, lane())
    is_long = (q_len > static.rule.max_queries) | (kv_len < static.rule.min_keys)
    rows = where(is_long & is_selected(p.batch, static.selection, lane()), q_len * p.group.value, 0)
    first_position = quotient(clamp(kv_len - q_len, MAX_SORTED_KEYS) * p.group.value, config.tile_m)
    return Sequence(q_start, q_len, kv_len, table_row, first_position, ceil_div(rows, config.tile_m))


def _tiles_from(own: Sequence, position: Int32) -> Int32:
    """Return how many of a sequence's tiles lie at that position or later."""
    return clamp(own.first_position + own.tiles - position, own.tiles)


@cute.jit
def _nth_latest(own: Sequence, n: Int32) -> tuple[Int32, Int32]:
    """Return the sequence and the position of the batch's n-th latest tile. A later tile sees more keys."""
    low, high = Int32(0), cute.arch.warp_redux_sync(where(own.tiles > 0, own.first_position + own.tiles, 0), "max")
    while high - low > 1:
        middle = (low + high) >> 1
        is_reached = warp_sum(_tiles_from(own, middle)) > n
        low, high = where(is_reached, middle, low), where(is_reached, high, middle)
    later = _tiles_from(own, high)
    upto = warp_sum(later) + warp_scan(_tiles_from(own, low) - later)  # at one position, the sequences go in order
    return warp_sum(Int32(upto <= n)), low


def _work_tile(p: AttentionParams, static: StaticParams, index: Int32, config: CuteConfig) -> WorkTile:
    """Return a work tile, with the same blocks as `build_work_queue` gives it. The KV head varies fastest."""
    own, n = _own_sequence(p, static, config), quotient(index, p.kv_heads)
    b, position = _nth_latest(own, n)
    q_start, q_len, kv_len, table_row, first_position = (memory.shuffle(value, b) for value in own[:-1])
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
    in_order = cute.arch.vote_all_sync(Int32(descends(p.batch, lane())) == 0)
    total = where(in_order, warp_sum(_own_sequence(p, static, config).tiles) * p.kv_heads, 0)
    progress, index, waves = Progress(Int32(0), Int32(0)), Int32(cute.arch.block_idx()[0]), Int32(0)
    while index < total:
        progress, waves = load(_work_tile(p, static, index, config), progress), waves + 1
        index = 2 * waves * Int32(cute.arch.grid_dim()[0]) - 1 - index
    if in_order:
        fill.zero_padding(p, static.rule.max_queries == 0, config)  # otherwise split-KV's combine kernel does
        fill.mark_broken(p, static.selection, config)
    else:
        fill.mark_all(p, config)
    return progress
