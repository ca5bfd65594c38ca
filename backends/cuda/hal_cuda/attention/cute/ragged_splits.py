"""Split-KV for tiles of more than 64 rows. It can divide a sequence's queries among the CTAs, as well as its keys.

In `schedulers.run_split_kv`, the grid's x axis covers all row tiles of the longest chunk. A decode beside that chunk
has one tile, and so gets few of the CTAs. Here x may cover just one tile for each KV head. A sequence with more queries
is cut into slices: runs of as many queries as x covers. Under a causal mask, a slice is like a sequence that ends at
its last query, so it is split and combined like one. If x covers every tile, each sequence is a single slice.
"""

from cutlass import Int32, cute

from hal_cuda.attention.cute import schedulers
from hal_cuda.attention.cute.config import CuteConfig
from hal_cuda.attention.cute.params import SplitKVParams
from hal_cuda.attention.cute.schedulers import Load, Placed, Progress
from hal_cuda.attention.cute.sequences import divide, locate
from hal_cuda.attention.params import AttentionParams
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.ptx import maximum, minimum, quotient, where

MAX_WHOLE_BLOCKS = 2  # a slice with this few KV blocks is not split: its partial results would cost more than a block


def _slice_length(p: AttentionParams, config: CuteConfig) -> Int32:
    return divide(quotient(Int32(cute.arch.grid_dim()[0]), p.kv_heads) * config.tile_m, p.group)


def _slice_cost(blocks: Int32) -> Int32:
    """Return a slice's weight in blocks. An unsplit one pays for its Q and epilogue, so that short ones spread out."""
    return blocks + Int32((blocks > 0) & (blocks <= MAX_WHOLE_BLOCKS))


def _cost(p: AttentionParams, split_kv: SplitKVParams, b: Int32, config: CuteConfig) -> Int32:
    """Return the KV blocks that sequence `b` adds to the work. Each slice gets the blocks of the whole sequence."""
    q_start, q_len, kv_len, _ = locate(p.batch, b)
    _, blocks = schedulers.block_range(p, split_kv.rule, q_start, q_len, kv_len, config)
    length = _slice_length(p, config)
    return _slice_cost(blocks) * quotient(q_len + length - 1, length)


@cute.jit
def run_split_kv(load: Load, p: AttentionParams, split_kv: SplitKVParams, config: CuteConfig) -> Progress:
    """Do what `schedulers.run_split_kv` does, slice by slice. If a sequence has several, the call must be causal."""
    progress, length, offset = Progress(Int32(0), Int32(0)), _slice_length(p, config), Int32(0)
    split, b, slice_begin = schedulers.find_split(_cost, p, split_kv, config)
    schedulers.clear_records(split_kv)
    while (split.begin < split.end) & (slice_begin < split.end):
        q_start, q_len, kv_len, table_row = (memory.uniform(value) for value in locate(p.batch, b))
        block, blocks = schedulers.block_range(p, split_kv.rule, q_start, q_len, kv_len, config)
        cost, may_split = _slice_cost(blocks), (split_kv.rows != 0) & (blocks > MAX_WHOLE_BLOCKS)
        # Skip the slices that lie in earlier splits.
        skipped = memory.uniform(quotient(maximum(split.begin - slice_begin, 0), maximum(cost, 1)))
        offset, slice_begin = offset + skipped * length, slice_begin + skipped * cost
        queries = minimum(q_len - offset, length)  # `offset` is the slice's first query in its sequence
        left = q_len - offset - queries
        keys = maximum(kv_len - left, 0)
        own = Placed(q_start + offset, queries, keys, table_row, block, blocks, slice_begin, may_split)
        progress = schedulers.load_overlap(load, p, split_kv, split, own, progress, config)
        is_last = (left == 0) | (cost == 0)
        b, offset, slice_begin = b + Int32(is_last), where(is_last, Int32(0), offset + length), slice_begin + cost
    return progress
