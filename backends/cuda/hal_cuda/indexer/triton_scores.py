"""The indexer's scores: a persistent kernel with a stream-K style split. `params.py` defines `params` and `window`.

Each sequence's queries are divided into tiles, and its keys into blocks. The key blocks of all tiles are laid end to
end and divided into one equal split per program, from the lengths on the device. So the work follows the sequences'
lengths and not the page table's width, one long sequence among short ones is as fast as an even batch, and a captured
graph suits any later lengths.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import await_previous_kernel, steps
from hal_cuda.common.triton_sequences import scan_pages, starts_ascend
from hal_cuda.common.triton_splits import find_split
from hal_cuda.indexer.triton_tile import score_tile
from hal_cuda.indexer.triton_window import (
    inspect_sequences,
    local_keys,
    needed_columns,
    write_ends,
    write_nan,
    write_other_rows,
)

# The cost of starting a tile, counted in key blocks. It also assigns a tile without keys to some program.
TILE_OVERHEAD = tl.constexpr(2)


@triton.jit
def _describe_sequences(
    params: tl.tuple, window: tl.tuple, b: tl.tensor, TRAITS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Describe the part of the sequences `b` that lies in the window.

    Return the number of query tiles, the blocks of work per tile, the first row and the row after the last, what to add
    to a row to get the number of keys that it scores over all ranks, the row of the page table (or the first token of
    an unpaged cache), and whether the sequence breaks a bound.
    """
    first, count, keys, table_row, broken = inspect_sequences(params, b)
    shift = keys - count - first + 1
    first, stop = tl.maximum(first, window.first_row), tl.minimum(first + count, window.stop_row)
    tiles = tl.cdiv(tl.maximum(stop - first, 0), TRAITS.tile_queries)
    blocks_per_tile = TILE_OVERHEAD.value + tl.cdiv(needed_columns(params, window, stop - 1 + shift), TRAITS.tile_keys)
    return tiles, blocks_per_tile, first, stop, shift, table_row, broken


@triton.jit
def _count_blocks(
    params: tl.tuple, window: tl.tuple, b: tl.tensor, TRAITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    tiles, blocks_per_tile, _, _, _, _, broken = _describe_sequences(params, window, b, TRAITS)
    return tiles * blocks_per_tile, broken


@triton.jit
def _check_pages(
    params: tl.tuple,
    window: tl.tuple,
    table_row: tl.tensor,
    tile: tl.tuple,
    begins_tile: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    TRAITS: tl.constexpr,
) -> tl.tensor:
    """Return whether a scan finds a missing page that the main loop would not mark well enough.

    A top-k would rank NaN scores last, so the program that begins a tile scans all its keys, and ends its rows at 0 if
    one is missing. Plain scores need a scan of `[start, stop)` only in an int64 table, for its upper halves.
    """
    token, count, shift = tile
    has_ends, is_unreadable = window.ends != 0, tl.full((), 0, tl.int1)
    if tl.where(has_ends, begins_tile, params.batch.wide_table != 0):
        start, stop = (
            tl.where(has_ends, 0, start),
            tl.where(has_ends, local_keys(params, token + count - 1 + shift), stop),
        )
        is_unreadable = tl.max(scan_pages(params.batch, table_row, start, stop)) != 0
        rows = token + tl.arange(0, TRAITS.tile_queries)
        write_ends(window, rows, tl.where(is_unreadable, 0, local_keys(params, rows + shift)), rows < token + count)
    return is_unreadable


@triton.jit
def score_splits(params: tl.tuple, window: tl.tuple, TRAITS: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    """Compute this program's split of the window's scores. `TRAITS` is a `traits.Traits`."""
    await_previous_kernel(OVERLAP)
    _, _, begin, end, b, sequence_start, any_broken = find_split(_count_blocks, params, window, TRAITS, AXIS=0)
    in_order = tl.full((), 1, tl.int1)
    if any_broken:
        in_order = starts_ascend(params.batch)
    write_other_rows(params, window, in_order)
    # From here on these are relative to the start of sequence b.
    begin, end = begin - sequence_start, tl.where(in_order, end, begin) - sequence_start
    while (begin < end) & (b < params.batch.size):
        tiles, blocks_per_tile, first, stop, shift, table_row, _broken = _describe_sequences(params, window, b, TRAITS)
        while begin < tl.minimum(end, tiles * blocks_per_tile):
            tile = begin // blocks_per_tile
            low, high = begin - tile * blocks_per_tile, tl.minimum(end - tile * blocks_per_tile, blocks_per_tile)
            begin += high - low
            # Late queries score the most keys. Alternating late and early tiles evens out the splits.
            token = first + TRAITS.tile_queries * tl.where(tile % 2 == 0, tiles - 1 - tile // 2, tile // 2)
            count = tl.minimum(stop - token, TRAITS.tile_queries)
            start = window.first_column + tl.maximum(low - TILE_OVERHEAD, 0) * TRAITS.tile_keys
            last = window.first_column + tl.minimum(
                needed_columns(params, window, token + count - 1 + shift), (high - TILE_OVERHEAD) * TRAITS.tile_keys
            )
            is_unreadable = _check_pages(
                params, window, table_row, (token, count, shift), low == 0, start, last, TRAITS
            )
            if (start < last) & ~is_unreadable:
                if TRAITS.num_heads > TRAITS.tile_heads:
                    for head in steps(0, TRAITS.num_heads, TRAITS.tile_heads):
                        score_tile(params, window, table_row, token, count, head, start, last, TRAITS)
                        tl.debug_barrier()
                else:
                    score_tile(params, window, table_row, token, count, 0, start, last, TRAITS)
            elif window.ends == 0:
                is_broken = (low == 0) & inspect_sequences(params, b)[4]  # again, as the loop has no register for it
                start, last = (
                    tl.where(is_broken, window.first_column, start),
                    tl.where(is_broken, window.stop_column, last),
                )
                write_nan(window, token, token + count, start, last)
        b, begin, end = b + 1, begin - tiles * blocks_per_tile, end - tiles * blocks_per_tile
