"""`key_ranges` and `tree_mask`. This is the CuTe version of `attention.triton.masks`."""

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from hal_cuda.attention.cute import work_tiles
from hal_cuda.attention.cute.sequences import keys_before, position_of, read_index
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import WorkTile
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import lane
from hal_cuda.common.ptx import below, maximum, minimum, where
from hal_cuda.common.sequences import UNBOUNDED


def _read_range(p: AttentionParams, token: Int32) -> tuple[Int32, Int32]:
    """Return the start and the end of a query's keys. Without `key_ranges`, it has all keys."""
    assert p.masks
    starts, ends = p.masks.starts, p.masks.starts._replace(address=p.masks.starts.address + p.masks.to_end)
    start, end = read_index(starts, token, Boolean(True)), read_index(ends, token, Boolean(True), UNBOUNDED)
    return keys_before(p.batch.shard, maximum(start, 0)), keys_before(p.batch.shard, maximum(end, 0))


def _token_of(p: AttentionParams, work: WorkTile, row: Int32) -> Int32:
    """Return the token of a tile's row. A row past the sequence's last takes that one's, so that it is safe to read."""
    return minimum(work_tiles.row_of(p, work, row).token, work.q_start + work.q_len - 1)


def within_range(p: AttentionParams, work: WorkTile, row: Int32, keys: tuple[Int32, Int32]) -> tuple[Int32, Int32]:
    """Narrow a range of `keys` to the range of one of a tile's rows. The end may then lie before the start."""
    if not p.masks:
        return keys
    start, end = _read_range(p, _token_of(p, work, row))
    return maximum(keys[0], start), minimum(keys[1], end)


@cute.jit
def within_ranges(p: AttentionParams, first_token: Int32, count: Int32, low: Int32, high: Int32) -> tuple[Int32, Int32]:
    """Narrow a range of keys to those from the least start to the greatest end of `count` consecutive queries."""
    if p.masks.starts.kind != 0:  # type: ignore[union-attr]
        least, greatest = Int32(UNBOUNDED), Int32(0)
        for query in cutlass.range(count, unroll=4):
            start, end = _read_range(p, first_token + query)
            least, greatest = minimum(least, start), maximum(greatest, end)
        high = minimum(high, greatest)
        low = minimum(maximum(low, least), high)
    return low, high


def _ranges_across_warp(
    p: AttentionParams, work: WorkTile, first_row: Int32 | int, rows: int
) -> list[tuple[Int32, Int32]]:
    return [_read_range(p, _token_of(p, work, first_row + row + lane())) for row in range(0, rows, 32)]


def least_start(p: AttentionParams, work: WorkTile, rows: int) -> Int32:
    """Return the least start among a tile's first `rows` rows, rounded up to 32. The whole warp must call this."""
    least = Int32(UNBOUNDED)
    for start, _ in _ranges_across_warp(p, work, 0, rows):
        least = minimum(least, start)
    return cute.arch.warp_redux_sync(least, "min")


def visible_to_all(
    p: AttentionParams, work: WorkTile, first_row: Int32 | int, rows: int, keys: tuple[Int32, Int32]
) -> tuple[Int32, Int32]:
    """Narrow a range of `keys` to those that neither mask hides from any of the rows. The whole warp must call this."""
    if not p.masks:
        return keys
    (low, high), (first_node, end_of_tree) = keys, tree_keys(p, work)
    for start, end in _ranges_across_warp(p, work, first_row, rows):
        low, high = maximum(low, start), minimum(high, end)
    high = where(first_node < end_of_tree, minimum(high, first_node), high)
    return cute.arch.warp_redux_sync(low, "max"), cute.arch.warp_redux_sync(high, "min")


def _tree(p: AttentionParams, work: WorkTile) -> tuple[Int32, Int32]:
    """Return the position of the tree's first node, and how many nodes it has."""
    assert p.masks
    return work.kv_len - work.q_len, minimum(work.q_len, p.masks.tree_width)


def tree_keys(p: AttentionParams, work: WorkTile) -> tuple[Int32, Int32]:
    """Return the range of keys that are nodes of the tree."""
    root, count = _tree(p, work)
    return keys_before(p.batch.shard, maximum(root, 0)), keys_before(p.batch.shard, maximum(root + count, 0))


def is_hidden_by_tree(p: AttentionParams, work: WorkTile, row: Int32, key: Int32) -> Boolean:
    assert p.masks
    (root, count), tree = _tree(p, work), p.masks.tree
    node = position_of(p.batch.shard, key) - root
    address = tree.address + Int64(_token_of(p, work, row)) * tree.row + Int64(node) * tree.column
    return memory.load_part_or(1, below(node, count), address, 8) == 0
