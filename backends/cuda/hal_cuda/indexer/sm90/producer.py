"""The producer warpgroup. It finds the CTA's share of the listed tiles, and copies their keys with `cp.async`.

The split is stream-K. Each tile's keys fill some stages of the pipeline, and all tiles' stages are laid end to end and
divided among the CTAs by their cost. A stage costs 1 if one consumer holds all the tile's queries, as in a decode, and
otherwise 2. Starting a tile costs 1.
"""

import cutlass
from cutlass import Int32, Int64, cute

from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import WARPGROUP_THREADS, lane, thread, warp_scan, warp_sum
from hal_cuda.common.ptx import ceil_div, maximum, minimum, mul_div, quotient, where
from hal_cuda.common.sequences import Sequences
from hal_cuda.common.sm90 import pipeline
from hal_cuda.common.sm90.layout import EVICT_FIRST, NORMAL
from hal_cuda.indexer.params import QUERY_TILE_BYTES, Inputs, QueryTile, QueryTiles, Window
from hal_cuda.indexer.sm90.config import HEAD_SIZE, KEY_PIPE, SCALES, STAGE_KEYS, WORK_PIPE, Config, Work


def _read_tile(tiles: QueryTiles, index: Int32) -> QueryTile:
    """Past the last tile, return one without columns."""
    return QueryTile(*memory.load_or(0, index < tiles.length, tiles.start + Int64(QUERY_TILE_BYTES * index), 4))


def _stage_cost(tile: QueryTile, config: Config) -> Int32:
    return where(tile.count > config.consumer_queries, Int32(2), 1)


def _cost(tile: QueryTile, config: Config) -> Int32:
    return 1 + ceil_div(tile.columns, STAGE_KEYS) * _stage_cost(tile, config)


def _column_at(tile: QueryTile, cost: Int32, config: Config) -> Int32:
    """Return the column that the work on a tile has reached after `cost`, clamped to the tile."""
    stages = quotient(maximum(minimum(cost, _cost(tile, config)) - 1, 0), _stage_cost(tile, config))
    return minimum(stages * STAGE_KEYS, tile.columns)


def _boundary(cta: Int32, total: Int32) -> Int32:
    """Return the cost at which a CTA's share begins."""
    return mul_div(cta, total, cute.arch.grid_dim()[0])


@cute.jit
def _find_split(tiles: QueryTiles, config: Config) -> tuple[Int32, Int32, Int32]:
    """Return a tile at or before this CTA's first, and the CTA's range of cost, counted from that tile's start.

    Each lane adds up a run of tiles. Every warp does the whole search, so that it needs no barrier.
    """
    run, own = ceil_div(tiles.length, 32), Int32(0)
    for index in cutlass.range(run, unroll=4):
        number = lane() * run + index
        own += where(number < tiles.length, _cost(_read_tile(tiles, number), config), 0)
    upto, cta = warp_scan(own), cute.arch.block_idx()[0]
    total = memory.shuffle(upto, 31)
    begin, end = _boundary(cta, total), _boundary(cta + 1, total)
    before = warp_sum(where(upto <= begin, own, 0))
    return warp_sum(where(upto <= begin, run, 0)), begin - before, end - before


def _publish(work: Work, iteration: Int32) -> None:
    memory.store(pipeline.producer_acquire(WORK_PIPE, iteration), work, thread() == 0)
    pipeline.producer_commit_tma(WORK_PIPE, iteration)


def _look_up(batch: Sequences, table_row: Int32, key: Int32) -> tuple[Int32, Int32]:
    """Start the load of a key's page, and return it with the key's offset there. Unpaged, each key is a page."""
    is_paged, column = batch.table.address != 0, quotient(key, batch.page_size.value)
    entry = batch.table.address + Int64(table_row) * batch.table.row + Int64(column) * batch.table.column
    return memory.load_or(table_row + key, is_paged, entry)[0], where(is_paged, key - column * batch.page_size.value, 0)


def _copy_keys(inputs: Inputs, stage: Int32, first: int, page: Int32, offset: Int32, policy: Int64) -> None:
    """Copy 128 keys and scales to row `first` on. Each thread has looked up one key. Eight threads copy each."""
    scale = inputs.scales.start + 4 * (memory.mul_wide(page, inputs.scales.strides[0]) + Int64(offset))
    code = f"cp.async.ca.shared.global.L2::cache_hint [{{$r0}} + {SCALES + 4 * first}], [{{$r1}}], 4, {{$r2}};"
    cute.arch.inline_ptx(code, read_only_args=[stage + 4 * thread(), scale, policy])
    key = inputs.keys.start + memory.mul_wide(page, inputs.keys.strides[0]) + memory.mul_wide(offset, HEAD_SIZE)
    piece = lane() & 7
    for step in range(0, 32, 4):
        owner = step + (lane() >> 3)
        target = stage + first * HEAD_SIZE + memory.swizzled((thread() & -32) + owner, piece)
        source = memory.shuffle(key, owner) + Int64(16 * piece)
        code = "cp.async.cg.shared.global.L2::cache_hint.L2::128B [{$r0}], [{$r1}], 16, {$r2};"
        cute.arch.inline_ptx(code, read_only_args=[target, source, policy])


def _load_stage(inputs: Inputs, table_row: Int32, first: Int32, stop: Int32, iteration: Int32, policy: Int64) -> None:
    """Fill a stage with the keys from `first` on. The last key stands in for those from `stop` on."""
    starts = range(0, STAGE_KEYS, WARPGROUP_THREADS)
    places = [_look_up(inputs.batch, table_row, minimum(first + start + thread(), stop - 1)) for start in starts]
    stage = pipeline.producer_acquire(KEY_PIPE, iteration)
    for start, place in zip(starts, places, strict=True):
        _copy_keys(inputs, stage, start, *place, policy)
    pipeline.producer_commit_cp_async(KEY_PIPE, iteration)


@cute.jit
def run(inputs: Inputs, window: Window, tiles: QueryTiles, config: Config) -> None:
    index, begin, end = _find_split(tiles, config)
    published, iteration = Int32(0), Int32(0)
    while end > 0:
        tile = QueryTile(*map(memory.uniform, _read_tile(tiles, index)))
        start, stop = _column_at(tile, begin, config), _column_at(tile, end, config)
        if start < stop:
            _publish(Work(tile.token, tile.count, start, stop), published)
            published += 1
            # A decode's keys are read only once. They should not push the scores out of L2 before the top-k.
            policy = where(tile.count < config.tile_queries, Int64(EVICT_FIRST), NORMAL)
            for first in cutlass.range(window.first_column + start, window.first_column + stop, STAGE_KEYS, unroll=1):
                _load_stage(inputs, tile.table_row, first, window.first_column + stop, iteration, policy)
                iteration += 1
        index, begin, end = index + 1, begin - _cost(tile, config), end - _cost(tile, config)
    _publish(Work(0, 0, 0, 0), published)
    cute.arch.inline_ptx("cp.async.wait_all;")  # a thread must not exit before its copies land
