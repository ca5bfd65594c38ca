"""`key_ranges` and `tree_mask`. Whether a call has either is compiled in, and which it has is a run-time value.

The ranges bound the loop over keys: a tile visits only the keys from its queries' least start to their greatest end.
A block needs a mask only where the tile's ranges differ, or where it holds nodes of the tree.
"""

import triton
import triton.language as tl

from hal_cuda.common import sequences
from hal_cuda.common.arguments import Vector
from hal_cuda.common.triton_language import read_index, steps
from hal_cuda.common.triton_sequences import keys_before, position_of

UNBOUNDED = tl.constexpr(sequences.UNBOUNDED)


@triton.jit
def read_ranges(p: tl.tuple, tokens: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the starts and ends of the queries' keys. A query that is not `wanted`, or has no range, gets all keys."""
    ranges = p.masks.starts
    starts = read_index(ranges, tokens, wanted, 0)
    ends = read_index(Vector(ranges.address + p.masks.to_end, ranges.stride, ranges.kind), tokens, wanted, UNBOUNDED)
    return keys_before(p.batch.shard, tl.maximum(starts, 0)), keys_before(p.batch.shard, tl.maximum(ends, 0))


@triton.jit
def within_ranges(
    p: tl.tuple, keys: tl.tuple, first_token: tl.tensor, count: tl.tensor, most: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Narrow a range of `keys` to those from the least start to the greatest end of `count` consecutive queries.

    The arguments may be vectors. No count is above `most`, and `STEP` queries of each are read at a time.
    """
    low, high = keys
    if len(p.masks) > 0 and p.masks.starts.kind != 0:
        least, greatest = tl.zeros_like(low) + UNBOUNDED, tl.zeros_like(high)
        for start in steps(0, most, STEP):
            queries = start + tl.arange(0, STEP)
            wanted = queries < tl.expand_dims(count, -1)
            starts, ends = read_ranges(p, tl.expand_dims(first_token, -1) + queries, wanted)
            least = tl.minimum(least, tl.min(tl.where(wanted, starts, UNBOUNDED), -1))
            greatest = tl.maximum(greatest, tl.max(tl.where(wanted, ends, 0), -1))
        high = tl.minimum(high, greatest)
        low = tl.minimum(tl.maximum(low, least), high)
    return low, high


@triton.jit
def tile_masks(p: tl.tuple, tokens: tl.tensor, real: tl.tensor, q_len: tl.tensor, kv_len: tl.tensor) -> tl.tuple:
    """Return each row's start and end, the position of the tree's first node, and how many nodes it has."""
    masks: tl.tuple = ()
    if len(p.masks) > 0:
        starts, ends = read_ranges(p, tokens, real)
        masks = starts, ends, kv_len - q_len, tl.minimum(p.masks.tree_width, q_len)
    return masks


@triton.jit
def apply_tree(p: tl.tuple, masks: tl.tuple, tile: tl.tuple, first_key: tl.tensor, scores: tl.tensor) -> tl.tensor:
    """Apply the tree mask to the scores of the block that starts at `first_key`."""
    root, count = masks[2], masks[3]
    low, high = keys_before(p.batch.shard, tl.maximum(root, 0)), keys_before(p.batch.shard, tl.maximum(root + count, 0))
    if (low < high) & (first_key < high) & (first_key > low - scores.shape[1]):
        nodes = (position_of(p.batch.shard, first_key + tl.arange(0, scores.shape[1])) - root).to(tl.int64)
        rows = p.masks.tree.address + tile[0].to(tl.int64) * p.masks.tree.row
        pointers = (rows[:, None] + nodes[None, :] * p.masks.tree.column).to(tl.pointer_type(tl.uint8))
        wanted = tile[3][:, None] & ((nodes >= 0) & (nodes < count))[None, :]
        scores = tl.where(tl.load(pointers, mask=wanted, other=1) != 0, scores, -float("inf"))
    return scores
