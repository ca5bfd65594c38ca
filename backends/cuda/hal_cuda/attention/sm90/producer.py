"""The producer warpgroup. It runs ahead of the consumers as far as the pipelines allow, also across work tiles.

A KV block comes by TMA if all its keys are wanted and lie in contiguous groups of 16. Any other block is gathered row
by row with `cp.async`, with zeros for the unwanted keys. So a NaN in an unused cache slot never reaches a GEMM, and one
kernel serves every page size. Tiles of 128 rows on an FP8 cache are loaded by `fp8_blocks` instead.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, const_expr, cute

from hal_cuda.attention.cute import compressed_queries, compressed_rows, lookups, work_tiles
from hal_cuda.attention.cute.config import GROUP
from hal_cuda.attention.cute.lookups import Cursor, Source
from hal_cuda.attention.cute.schedulers import Progress
from hal_cuda.attention.cute.warpgroups import warp_in_warpgroup
from hal_cuda.attention.params import AttentionParams, Pages
from hal_cuda.attention.records import AFTER_SEGMENT, BEFORE_SEGMENT, WorkTile
from hal_cuda.attention.sm90 import compressed_loads, copies, dequantize, fp8_blocks, fp8_rows, masks, queries
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.attention.sm90.copies import TmaDescriptor
from hal_cuda.attention.sm90.load_policy import LoadPolicy
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import thread
from hal_cuda.common.ptx import ceil_div, maximum, minimum, quotient, where
from hal_cuda.common.sm90 import pipeline
from hal_cuda.common.sm90.layout import CHUNK_BYTES, Pipeline


class ProducerArgs(NamedTuple):
    params: AttentionParams
    load_policy: LoadPolicy
    descriptors: tuple[TmaDescriptor, ...]  # one for each of `cache_tensors`, or none without TMA


class CacheTensor(NamedTuple):
    """One tensor that a KV block is loaded from: K, its rope part, or V."""

    pages: Pages
    size: int
    is_value: bool
    chunk: int  # its first chunk in the shared memory tile
    is_shared: bool  # all heads read the same rows


def cache_tensors(p: AttentionParams, config: Sm90Config) -> list[CacheTensor]:
    found = [CacheTensor(p.k, config.traits.key_size, False, 0, config.latent)]
    if p.k_rope:
        first_chunk = config.stored_chunks(config.traits.key_size)
        found.append(CacheTensor(p.k_rope, config.traits.rope_size, False, first_chunk, True))
    if p.v:
        found.append(CacheTensor(p.v, config.traits.value_size, True, 0, False))
    return found


def make_tma_descriptors(p: AttentionParams, config: Sm90Config) -> tuple[TmaDescriptor, ...]:
    if not config.can_use_tma:
        return ()
    return tuple(
        copies.make_tma_descriptor(tensor.pages, tensor.size, p.kv_heads, config) for tensor in cache_tensors(p, config)
    )


def _pipeline(is_value: bool, config: Sm90Config) -> Pipeline:
    return config.memory.values if is_value else config.memory.keys


def _copy_group(
    args: ProducerArgs,
    work: WorkTile,
    cursor: Cursor,
    group: Int32,
    iteration: Int32,
    is_value: bool,
    config: Sm90Config,
) -> None:
    """Copy `GROUP` keys or values by TMA. One warp calls this."""
    pipe = _pipeline(is_value, config)
    page, offset = (memory.shuffle(word, 4 * group) for word in cursor[:2])
    target = pipeline.buffer(pipe, iteration) + group * (GROUP * CHUNK_BYTES)
    barrier = pipeline.full_barrier(pipe, iteration)
    pipeline.expect_bytes(pipe, iteration, pipe.size * GROUP // config.tile_n)
    for tensor, descriptor in zip(cache_tensors(args.params, config), args.descriptors, strict=True):
        if tensor.is_value == is_value:
            coordinates = offset - 4 * warp_in_warpgroup(), Int32(0) if tensor.is_shared else work.kv_head, page
            chunk_target = target + tensor.chunk * config.tile_n * CHUNK_BYTES
            copies.copy_tma(
                chunk_target, descriptor, coordinates, tensor.size, barrier, args.load_policy.policy, config
            )


def _gather(
    args: ProducerArgs, work: WorkTile, cursor: Cursor, iteration: Int32, is_value: bool, config: Sm90Config
) -> None:
    """Gather a block of K or V row by row, except for a latent that must be dequantized."""
    p, pipe = args.params, _pipeline(is_value, config)
    target = pipeline.buffer(pipe, iteration)
    for tensor in cache_tensors(p, config):
        if tensor.is_value == is_value and not (p.tile_scales and tensor.pages is p.k):
            address = lookups.key_address(tensor.pages, work.kv_head, cursor, config.cache_itemsize)
            copies.copy_cp_async(
                target + tensor.chunk * config.tile_n * CHUNK_BYTES,
                address,
                config.tile_n,
                tensor.size * config.cache_itemsize,
                args.load_policy.policy,
            )
    if p.sparse_batch:
        masks.flag_keys(cursor.page >= 0, iteration, config)


def _fp8_row(p: AttentionParams, work: WorkTile, cursor: Cursor, config: Sm90Config) -> dequantize.Row:
    assert p.tile_scales
    scales = lookups.key_address(p.tile_scales, work.kv_head, cursor, 4)
    return dequantize.with_scales_at(lookups.key_address(p.k, work.kv_head, cursor, 1), scales, config)


def _start_dequantizing(args: ProducerArgs, work: WorkTile, cursor: Any, config: Sm90Config) -> Any:
    """Start the loads of a work tile's first block, if the producer converts it."""
    if not config.dequantizes:
        return ()
    if args.params.caches:
        return fp8_rows.start(fp8_rows.row_of(cursor), args.load_policy.policy, config)
    return dequantize.start(_fp8_row(args.params, work, cursor, config), config)


def _load_dequantized(
    args: ProducerArgs,
    work: WorkTile,
    cursors: tuple[Cursor, Cursor],
    block: dequantize.Block,
    iteration: Int32,
    config: Sm90Config,
) -> dequantize.Block:
    """Do what `_load_block` does, for FP8 latents with tile scales. `cursors` are this block's and the next one's."""
    following = _fp8_row(args.params, work, cursors[1], config)
    target = pipeline.producer_acquire(config.memory.keys, iteration)
    _gather(args, work, cursors[0], iteration, False, config)
    block = dequantize.store(target, block, following, config)
    pipeline.producer_commit_cp_async(config.memory.keys, iteration)
    return block


def _tma_blocks(args: ProducerArgs, source: Source, config: Sm90Config) -> tuple[Int32, Int32]:
    """Return the range of blocks that can come by TMA: the cache's layout allows it, and all their keys are wanted."""
    end = where(args.load_policy.use_tma != 0, quotient(source.high, config.tile_n), 0)
    return memory.uniform(ceil_div(source.low, config.tile_n)), memory.uniform(end)


def _is_in(block: Int32, blocks: tuple[Int32, Int32]) -> Boolean:
    return (block >= blocks[0]) & (block < blocks[1])


@cute.jit
def _load_block(
    args: ProducerArgs,
    work: WorkTile,
    cursor: Cursor,
    use_tma: Boolean,
    iteration: Int32,
    is_value: bool,
    config: Sm90Config,
) -> None:
    """Acquire the next stage of the K or V pipeline, and load a block into it."""
    pipe = _pipeline(is_value, config)
    pipeline.producer_acquire(pipe, iteration)
    if const_expr(not config.can_use_tma):
        _gather(args, work, cursor, iteration, is_value, config)
        pipeline.producer_commit_cp_async(pipe, iteration)
    elif use_tma:
        groups = config.tile_n // GROUP  # the four warps take them in turn
        for first in cutlass.range_constexpr(0, groups - groups % 4, 4):
            _copy_group(args, work, cursor, first + warp_in_warpgroup(), iteration, is_value, config)
        if warp_in_warpgroup() < groups % 4:
            _copy_group(args, work, cursor, groups - groups % 4 + warp_in_warpgroup(), iteration, is_value, config)
        pipeline.producer_commit_tma(pipe, iteration)
    else:
        _gather(args, work, cursor, iteration, is_value, config)
        pipeline.producer_commit_cp_async(pipe, iteration)


def _prefetch(p: AttentionParams, work: WorkTile, cursor: Any, config: Sm90Config) -> None:
    """Prefetch keys with tile scales into L2. They pass through registers, which would wait out the DRAM latency."""
    if p.tile_scales:
        copies.prefetch_row(lookups.key_address(p.k, work.kv_head, cursor, 1), config.traits.key_size)
        copies.prefetch_row(lookups.key_address(p.tile_scales, work.kv_head, cursor, 4), 1)
    elif p.caches:
        compressed_loads.prefetch_row(cursor, config)


def _lookups(p: AttentionParams) -> Any:
    """Return the module that finds the keys, with its `start`, `look_ahead` and `check_page`."""
    return compressed_rows if p.caches else lookups


@cute.jit
def _load_segment(args: ProducerArgs, work: WorkTile, progress: Progress, config: Sm90Config) -> Progress:
    """Load Q, K and V for one segment. V stays one block behind K, which is the order that the consumers need.

    Q follows the first block of K. Compressed keys take longer to look up, so their Q loads meanwhile.
    """
    p, work_index, iteration = args.params, progress.work_tiles, progress.blocks
    if const_expr(config.traits.keys == "compressed"):
        compressed_loads.prefetch_queries(p, work.q_start, work.first_row, config)
        compressed_queries.prefetch_positions(p, work.q_start, thread())
    source, first = _lookups(p).start(p, work, work_index, config)
    by_tma = _tma_blocks(args, source, config) if const_expr(config.can_use_tma) else (Int32(0), Int32(0))
    cursor = _lookups(p).look_ahead(p, source, first, config)
    ahead = _lookups(p).look_ahead(p, source, cursor, config)
    if const_expr(config.traits.keys == "compressed"):
        queries.load(p, args.load_policy, work, work_index, config)
    cursor = _lookups(p).check_page(p, cursor, work_index, config)
    ahead = _lookups(p).check_page(p, ahead, work_index, config)
    _prefetch(p, work, cursor, config)
    _prefetch(p, work, ahead, config)
    previous, in_flight = cursor, _start_dequantizing(args, work, cursor, config)
    for block in cutlass.range(work.block_begin, work.block_end, unroll=1):
        further = _lookups(p).look_ahead(p, source, ahead, config)
        if const_expr(config.traits.keys == "compressed"):
            policy = args.load_policy.policy
            in_flight = compressed_loads.load_block(cursor, ahead, in_flight, iteration, policy, config)
        elif const_expr(config.dequantizes):
            in_flight = _load_dequantized(args, work, (cursor, ahead), in_flight, iteration, config)
        else:
            _load_block(args, work, cursor, _is_in(block, by_tma), iteration, False, config)
        if block == work.block_begin:
            if const_expr(config.traits.keys != "compressed"):
                queries.load(p, args.load_policy, work, work_index, config)
        elif const_expr(not config.latent):
            _load_block(args, work, previous, _is_in(block - 1, by_tma), iteration - 1, True, config)
        further = _lookups(p).check_page(p, further, work_index, config)
        _prefetch(p, work, further, config)
        previous, cursor, ahead, iteration = cursor, ahead, further, iteration + 1
    if const_expr(not config.latent):
        _load_block(args, work, previous, _is_in(work.block_end - 1, by_tma), iteration - 1, True, config)
    return Progress(work_index + 1, iteration)


@cute.jit
def load(args: ProducerArgs, work: WorkTile, progress: Progress, config: Sm90Config) -> Progress:
    """Load a work tile for the consumers, in segments if it is long. `accumulators` says why.

    In the persistent schedule, segments end at fixed keys, so that a row's bits do not depend on its tile's window.
    """
    if const_expr(config.traits.keys == "compressed"):
        work = compressed_queries.cover_positions(args.params, work, config)
    flags, length = work.flags & AFTER_SEGMENT, config.segment_blocks
    first = quotient(work.block_begin, length) * length if const_expr(config.persistent) else work.block_begin
    for start in cutlass.range(
        where(work.block_begin < work.block_end, first, work.block_end), work.block_end, length, unroll=1
    ):
        block = memory.uniform(maximum(start, work.block_begin))
        stop = memory.uniform(minimum(start + length, work.block_end))
        flags |= where(stop < work.block_end, Int32(BEFORE_SEGMENT), work.flags & BEFORE_SEGMENT)
        segment = _segment_of(work, block, stop, flags)
        if const_expr(config.widens):
            progress = fp8_blocks.load_segment(args.params, args.load_policy, segment, progress, config)
        else:
            progress = _load_segment(args, segment, progress, config)
        flags = Int32(AFTER_SEGMENT)
    return progress


def _segment_of(work: WorkTile, block: Int32, stop: Int32, flags: Int32) -> WorkTile:
    return work._replace(block_begin=block, block_end=stop, flags=flags)


def finish(progress: Progress, config: Sm90Config) -> None:
    """Publish an empty work tile, which tells the consumers to exit."""
    pipeline.producer_acquire(config.memory.queries, progress.work_tiles)
    work_tiles.publish(work_tiles.empty_tile(), progress.work_tiles, config)
    pipeline.producer_commit_tma(config.memory.queries, progress.work_tiles)
    cute.arch.inline_ptx("cp.async.wait_all;")  # a thread must not exit before its copies land
