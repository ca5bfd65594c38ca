"""The tile schedulers, which decide the work tiles of a CTA. There is one CTA per SM, and its producer runs them.

Long queries use the persistent scheduler: a CTA takes the next unclaimed tile from a work queue that is sorted longest
first. A short step has no queue; see `queueless`. Short queries use split-KV: all KV blocks are divided into equal KV
splits, as in `attention.triton.split_kv`, and the combine kernel merges the partial results. `shared_prefixes` and
`ragged_splits` are variants of it.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute

from hal_cuda.attention.cute import combine, compressed_queries, masks, work_tiles
from hal_cuda.attention.cute.config import CuteConfig
from hal_cuda.attention.cute.params import SplitKVParams, WorkQueue
from hal_cuda.attention.cute.sequences import locate, visible
from hal_cuda.attention.cute.warpgroups import sync_producer, warp_in_warpgroup
from hal_cuda.attention.params import AttentionParams, SplitRule
from hal_cuda.attention.records import WORK_TILE_BYTES, WorkTile
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import WARPGROUP_THREADS, lane, thread, warp_scan, warp_sum
from hal_cuda.common.ptx import ceil_div, maximum, minimum, mul_div, quotient, where
from hal_cuda.common.sequences import UNBOUNDED


class Progress(NamedTuple):
    """How many work tiles and KV blocks the producer has loaded. They are the iteration counts of its pipelines."""

    work_tiles: Int32
    blocks: Int32


class Split(NamedTuple):
    """This CTA's KV split, among the blocks of all sequences laid end to end."""

    splits: Int32  # how many are in use
    total: Int32  # the blocks of all splits
    begin: Int32  # this split's first block
    end: Int32

    def overlap(self, seq_begin: Int32, blocks: Int32) -> tuple[Int32, Int32]:
        """Return the range of a sequence's blocks that lie in this split, counted from its first block."""
        return maximum(self.begin - seq_begin, 0), minimum(self.end - seq_begin, blocks)

    def side(self, seq_begin: Int32) -> Int32:
        """Return which of this split's two partial results a sequence uses: 0 if it began in an earlier split."""
        return Int32(seq_begin >= self.begin)


class Placed(NamedTuple):
    """A sequence, and its place among the blocks of all sequences."""

    q_start: Int32
    q_len: Int32
    kv_len: Int32
    table_row: Int32
    first_block: Int32  # the first that it sees, counted within the sequence
    blocks: Int32
    begin: Int32  # where that block lies among those of all sequences
    may_split: Boolean  # if not, it goes whole to the KV split in which it begins


Load = Callable[[WorkTile, Progress], Progress]
"""The producer's function that loads one work tile for the consumers."""


def claim(queue: WorkQueue, waves: Int32, config: CuteConfig) -> Int32:
    """Claim a work tile, and return how many were claimed before it. `waves` goes up by one with each call.

    The producer calls this only once it has loaded the tile before. Claiming sooner would hide the atomic's latency,
    but a CTA with a long tile would then hold the next one back from a CTA that is free.
    """
    before = cute.arch.inline_ptx(
        "{ .reg .pred first; setp.eq.s32 first, {$r1}, 0; @first atom.global.add.s32 {$w0}, [{$r0}], 1; }",
        write_only_types=[Int32],
        read_only_args=[queue.tiles, thread()],
    )
    broadcast = memory.shared(config.scheduler_memory.scratch + 4 * (waves & 1))  # double-buffered: one barrier
    memory.store(broadcast, [before], thread() == 0)
    sync_producer()
    return memory.uniform(memory.load(broadcast)[0])


@cute.jit
def run_persistent(load: Load, queue: WorkQueue, config: CuteConfig) -> Progress:
    """Load work tiles from the queue until it is empty.

    The queue's header holds the number of tiles claimed so far, the total, and the most CTAs that take part.
    """
    progress, index, waves = Progress(Int32(0), Int32(0)), Int32(cute.arch.block_idx()[0]), Int32(0)
    total, ctas = (memory.uniform(memory.load(queue.tiles + offset)[0]) for offset in (4, 8))
    ctas = minimum(ctas, Int32(cute.arch.grid_dim()[0]))
    index = where(index < ctas, index, total)
    while index < total:
        work = work_tiles.load_tile(queue.tiles + memory.mul_wide(index + 1, Int32(WORK_TILE_BYTES)))
        progress = load(work, progress)
        index, waves = ctas + claim(queue, waves, config), waves + 1
    return progress


def block_range(
    p: AttentionParams, rule: SplitRule, q_start: Int32, q_len: Int32, kv_len: Int32, config: CuteConfig
) -> tuple[Int32, Int32]:
    """Return a sequence's first KV block and its block count, which is 0 unless it has queries and `rule` names it.

    A sequence without keys counts as one block, so that some CTA writes its output.
    """
    low, high = visible(p, kv_len - q_len, kv_len - 1, kv_len)
    if p.masks:
        low, high = masks.within_ranges(p, q_start, where(q_len <= rule.max_queries, q_len, 0), low, high)
    block = quotient(low, config.tile_n)
    blocks = where(high > low, ceil_div(high, config.tile_n) - block, 1)
    return block, where((q_len > 0) & (q_len <= rule.max_queries) & (kv_len >= rule.min_keys), blocks, 0)


def _locate(p: AttentionParams, b: Int32, config: CuteConfig) -> tuple[Int32, Int32, Int32, Int32]:
    return compressed_queries.locate(p, b) if p.caches else locate(p.batch, b)


def _cost(p: AttentionParams, split_kv: SplitKVParams, b: Int32, config: CuteConfig) -> Int32:
    """Return the number of KV blocks that sequence `b` adds to the split-KV work."""
    q_start, q_len, kv_len, _ = _locate(p, b, config)
    return block_range(p, split_kv.rule, q_start, q_len, kv_len, config)[1]


def _boundary(split: Int32, splits: Int32, total: Int32) -> Int32:
    """Return the first block of a KV split. The splits from `splits` on are empty, and begin at `total`."""
    return mul_div(minimum(split, splits), total, splits)


@cute.jit
def find_split(
    cost_of: Callable[..., Int32], p: AttentionParams, split_kv: SplitKVParams, config: CuteConfig
) -> tuple[Split, Int32, Int32]:
    """Find this CTA's KV split among the blocks of all sequences, laid end to end. `cost_of` counts a sequence's.

    Returns the split, its first sequence, and the block where that sequence begins.
    """
    each, scratch = ceil_div(p.batch.size, WARPGROUP_THREADS), memory.shared(config.scheduler_memory.scratch)
    b, own = thread() * each, Int32(0)
    for step in cutlass.range(each, unroll=1):
        own += cost_of(p, split_kv, b + step, config)
    upto = warp_scan(own)
    memory.store(scratch + 4 * warp_in_warpgroup(), [upto], lane() == 31)
    sync_producer()
    by_warp = where(lane() < 4, memory.load(scratch + 4 * (lane() & 3))[0], 0)
    total, seq_begin = warp_sum(by_warp), warp_sum(where(lane() < warp_in_warpgroup(), by_warp, 0)) + upto - own

    split, splits = Int32(cute.arch.block_idx()[1]), minimum(Int32(cute.arch.grid_dim()[1]), maximum(total, 1))
    begin, end = _boundary(split, splits, total), _boundary(split + 1, splits, total)
    for step in cutlass.range(each, unroll=1):
        cost = own if each == 1 else cost_of(p, split_kv, b + step, config)
        memory.store(scratch + 16, [b + step, seq_begin], (seq_begin <= begin) & (begin < seq_begin + cost))
        seq_begin += cost
    sync_producer()
    b, seq_begin = memory.load(scratch + 16, 2)
    return Split(splits, total, begin, end), memory.uniform(b), memory.uniform(seq_begin)


@cute.jit
def _splits_of(start: Int32, stop: Int32, splits: Int32, total: Int32) -> tuple[Int32, Int32]:
    """Return the first KV split that overlaps the blocks `[start, stop)`, and how many splits do."""
    upto, inside = Int32(0), Int32(0)
    for split in cutlass.range(0, splits, 32, unroll=1):
        boundary = _boundary(split + lane(), splits, total)
        upto, inside = upto + Int32(boundary <= start), inside + Int32((boundary > start) & (boundary < stop))
    return warp_sum(upto) - 1, warp_sum(inside) + 1


def _store_record(split_kv: SplitKVParams, side: Int32 | int, fields: list[Int32]) -> None:
    """Store the `SplitRecord` for one side of this CTA's KV split."""
    head_tile, split, _ = cute.arch.block_idx()
    memory.store(combine.record_address(split_kv, split, side), fields, (thread() == 0) & (head_tile == 0))


def clear_records(split_kv: SplitKVParams) -> None:
    for side in (0, 1):
        _store_record(split_kv, side, [Int32(0)] * 4)


def record(
    split_kv: SplitKVParams, split: Split, q_start: Int32, q_len: Int32, seq_begin: Int32, blocks: Int32
) -> None:
    """Tell the combine kernel which KV splits hold a partial result of this sequence."""
    overlapping = _splits_of(seq_begin, seq_begin + blocks, split.splits, split.total)
    _store_record(split_kv, split.side(seq_begin), [q_start, q_len, *overlapping])


def partial_row_of(split_kv: SplitKVParams, split: Split, seq_begin: Int32, is_split: Boolean) -> Int32:
    """Return the first scratch row of this CTA's partial result for a sequence, or -1 if the sequence is not split."""
    side = split.side(seq_begin)
    return where(is_split, combine.first_partial_row(split_kv, cute.arch.block_idx()[1], side), -1)


@cute.jit
def _own_split(p: AttentionParams, split_kv: SplitKVParams, config: CuteConfig) -> tuple[Split, Int32, Int32]:
    """Do what `find_split` does. Queries of compressed keys that may not be split go round-robin, with no search."""
    found = Split(Int32(1), Int32(1), Int32(0), Int32(UNBOUNDED)), Int32(cute.arch.block_idx()[1]), Int32(0)
    if cutlass.const_expr(config.traits.keys != "compressed"):  # noqa: SIM114 - this one is decided while compiling
        found = find_split(_cost, p, split_kv, config)
    elif split_kv.rows != 0:
        found = find_split(_cost, p, split_kv, config)
    return found


@cute.jit
def load_overlap(
    load: Load,
    p: AttentionParams,
    split_kv: SplitKVParams,
    split: Split,
    sequence: Placed,
    progress: Progress,
    config: CuteConfig,
) -> Progress:
    """Load the part of a sequence that lies in this CTA's KV split, and write a `SplitRecord` if it is split."""
    q_start, q_len, kv_len, table_row, block, blocks, seq_begin, may_split = sequence
    (row, head), none = combine.own_head_tile(p, config), Int32(0)
    low, high = split.overlap(seq_begin, blocks)
    high = where(may_split, high, where(low == 0, blocks, 0))
    is_split = may_split & (high - low < blocks)
    partial_row = partial_row_of(split_kv, split, seq_begin, is_split)
    if (low < high) & (row < q_len * p.group.value):
        fields = block + low, block + high, kv_len, q_len, q_start, row, head, table_row, partial_row
        progress = load(WorkTile(*fields, none, none, none), progress)
    if is_split:
        record(split_kv, split, q_start, q_len, seq_begin, blocks)
    return progress


@cute.jit
def run_split_kv(load: Load, p: AttentionParams, split_kv: SplitKVParams, config: CuteConfig) -> Progress:
    """Load a work tile for each sequence in this CTA's KV split. The grid is head tiles by KV splits."""
    progress = Progress(Int32(0), Int32(0))
    split, b, seq_begin = _own_split(p, split_kv, config)
    clear_records(split_kv)
    while (split.begin < split.end) & (seq_begin < split.end):
        q_start, q_len, kv_len, table_row = (memory.uniform(value) for value in _locate(p, b, config))
        block, cost = block_range(p, split_kv.rule, q_start, q_len, kv_len, config)
        sequence = Placed(q_start, q_len, kv_len, table_row, block, cost, seq_begin, split_kv.rows != 0)
        progress = load_overlap(load, p, split_kv, split, sequence, progress, config)
        b, seq_begin = b + 1, seq_begin + cost
        if cutlass.const_expr(config.traits.keys == "compressed"):
            b += where(split_kv.rows == 0, Int32(cute.arch.grid_dim()[1]) - 1, 0)
            split = split._replace(end=where(b < p.batch.size, split.end, 0))
    return progress
