"""Masking the scores. Only the blocks at the edges of a tile's keys need it, and blocks of sparse keys."""

import cutlass
from cutlass import Boolean, Int32, cute

from hal_cuda.attention.cute import masks, work_tiles
from hal_cuda.attention.cute.numerics import NEG_INF
from hal_cuda.attention.cute.sequences import clamp, visible
from hal_cuda.attention.cute.warpgroups import warp_in_warpgroup
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import USES_TMA, WorkTile
from hal_cuda.attention.sm90 import mma
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.attention.sm90.softmax import elements
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import lane
from hal_cuda.common.ptx import minimum, where
from hal_cuda.common.sm90 import pipeline
from hal_cuda.common.sm90.layout import WGMMA_ROWS


def _mask_row(scores: cute.Tensor, row: int, seen: Int32) -> None:
    """Set a row's unseen scores to -inf. `seen` has a bit for each of this thread's columns."""
    for bit, i in enumerate(elements(scores, row)):
        scores[i] = where((seen >> bit) & 1 != 0, scores[i], NEG_INF)


def _columns_before(column: Int32, config: Sm90Config) -> Int32:
    """Return a bit mask of this thread's columns that lie before `column`."""
    column = clamp(column, config.tile_n)
    count = 2 * (column >> 3) + clamp((column & 7) - 2 * memory.lane_in_quad(), 2)
    return cute.arch.inline_ptx("bmsk.clamp.b32 {$w0}, 0, {$r0};", write_only_types=[Int32], read_only_args=[count])


@cute.jit
def _columns_hidden_by_tree(p: AttentionParams, work: WorkTile, row: Int32, block: Int32, config: Sm90Config) -> Int32:
    """Return a bit mask of this thread's columns. It has two in every eight, and all threads take the same steps."""
    first, stop = (clamp(key - block * config.tile_n, config.tile_n) for key in masks.tree_keys(p, work))
    hidden = Int32(0)
    for eight in cutlass.range(first >> 3, where(first < stop, (stop + 7) >> 3, 0), unroll=1):
        key = block * config.tile_n + 8 * eight + 2 * memory.lane_in_quad()
        even, odd = (Int32(masks.is_hidden_by_tree(p, work, row, key + step)) for step in (0, 1))
        hidden |= (even + 2 * odd) << 2 * eight
    return hidden


def keys_of_row(p: AttentionParams, work: WorkTile, row: Int32) -> tuple[Int32, Int32]:
    """Return the keys that the causal mask, the window, the sequence length and `key_ranges` leave a tile's row."""
    position = work_tiles.row_of(p, work, row).position
    return masks.within_range(p, work, row, visible(p, position, position, work.kv_len))


def _mask_block(
    p: AttentionParams, work: WorkTile, first_row: Int32 | int, block: Int32, scores: cute.Tensor, config: Sm90Config
) -> None:
    for half, row in enumerate(mma.own_rows(first_row)):
        low, high = (_columns_before(key - block * config.tile_n, config) for key in keys_of_row(p, work, row))
        hidden = low | _columns_hidden_by_tree(p, work, row, block, config) if p.masks else low
        _mask_row(scores, half, high & ~hidden)


def _positions(p: AttentionParams, work: WorkTile, first_row: Int32 | int) -> tuple[Int32, Int32]:
    """Return the positions of a consumer's first and last query."""
    ends = (work_tiles.row_of(p, work, first_row + row).position for row in (0, WGMMA_ROWS - 1))
    earliest, latest = (minimum(position, work.kv_len - 1) for position in ends)
    return earliest, latest


def own_blocks(p: AttentionParams, work: WorkTile, first_row: Int32, config: Sm90Config) -> tuple[Int32, Int32]:
    """Return a consumer's range of blocks: the tile's, less a first or last one that is fully masked for its rows.

    One block always remains. Skipping more could deadlock: a consumer far ahead would wait for a stage that the others
    cannot release without its turn.
    """
    low, high = visible(p, *_positions(p, work, first_row), work.kv_len)
    second, last = work.block_begin + 1, work.block_end - 1
    begin = where((second <= last) & (low >= second * config.tile_n), second, work.block_begin)
    return begin, where((begin < last) & (high <= last * config.tile_n), last, work.block_end)


def unmasked_keys(p: AttentionParams, work: WorkTile, first_row: Int32 | int) -> tuple[Int32, Int32]:
    """Return the range of keys that all of a consumer's rows see, and that therefore need no mask."""
    earliest, latest = _positions(p, work, first_row)
    return masks.visible_to_all(p, work, first_row, WGMMA_ROWS, visible(p, latest, earliest, work.kv_len))


def needs_mask(block: Int32, unmasked: tuple[Int32, Int32], config: Sm90Config) -> Boolean:
    return (block * config.tile_n < unmasked[0]) | (block * config.tile_n > unmasked[1] - config.tile_n)


def may_be_gathered(work: WorkTile, block: Int32, unmasked: tuple[Int32, Int32], config: Sm90Config) -> Boolean | None:
    """Return whether a block may have come by `cp.async` and not by TMA, or None if all blocks do."""
    return (work.flags & USES_TMA == 0) | needs_mask(block, unmasked, config) if config.can_use_tma else None


@cute.jit
def mask(
    p: AttentionParams,
    work_index: Int32,
    first_row: Int32 | int,
    block: Int32,
    unmasked: tuple[Int32, Int32],
    scores: cute.Tensor,
    config: Sm90Config,
) -> None:
    if needs_mask(block, unmasked, config):
        _mask_block(p, work_tiles.fetch(work_index, config), first_row, block, scores, config)


def flag_keys(is_valid: Boolean, iteration: Int32, config: Sm90Config) -> None:
    """Tell the consumers whether this lane's sparse key is valid. The producer calls this for each block."""
    flags = config.memory.flags + 16 * pipeline.stage(config.memory.keys, iteration) + 4 * warp_in_warpgroup()
    memory.store(memory.shared(flags), [cute.arch.vote_ballot_sync(is_valid)], lane() == 0)


def sparse_columns(iteration: Int32, config: Sm90Config) -> Int32:
    """Return a bit mask of this thread's columns that have a valid sparse key. Flags follow `lookups.own_row`."""
    flags = memory.shared(
        config.memory.flags + 16 * pipeline.stage(config.memory.keys, iteration) + 4 * (memory.lane_in_quad() >> 1)
    )
    even, odd = ((memory.load(flags + 8 * half)[0] >> 2 * (memory.lane_in_quad() & 1)) & 0x3333 for half in (0, 1))
    return even | odd << 2


@cute.jit
def mask_sparse(seen: Int32, scores: cute.Tensor, config: Sm90Config) -> None:
    if cute.arch.vote_any_sync(seen != (1 << config.tile_n // 4) - 1):
        _mask_row(scores, 0, seen)
        _mask_row(scores, 1, seen)
