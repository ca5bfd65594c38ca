"""What happens to a work tile's accumulator between the main loop and the epilogue.

Tensor cores truncate each product to the precision of their accumulator, so over a long range of keys the small
probabilities would drop out. The producer therefore divides a long work tile into segments. Each starts from zero, and
its accumulator is added to that of the earlier segments in fp32. In between, this carry waits in local memory, as the
main loop has no spare registers.
"""

from collections.abc import Sequence

from cutlass import Float32, Int32, Int64, const_expr, cute

from hal_cuda.attention.cute import work_tiles
from hal_cuda.attention.cute.numerics import NEG_INF, finite
from hal_cuda.attention.cute.sequences import divide
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import AFTER_SEGMENT, BEFORE_SEGMENT, WorkTile
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.attention.sm90.softmax import Accumulator
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.ptx import exp2, where
from hal_cuda.common.sm90.layout import CHUNK

Layout = Sequence[Sequence[int]]
"""For each of a thread's rows, the indices of its elements in `Accumulator.acc_o`."""


def merge_row_stats(acc: Accumulator, row: int, row_max: Float32, row_sum: Float32) -> tuple[Float32, Float32]:
    """Merge another row max and row sum into a row's. Return the rescale factors for its own O and the other O."""
    new_max = cute.arch.fmax(acc.row_max[row], row_max)
    own, other = exp2(acc.row_max[row] - finite(new_max)), exp2(row_max - finite(new_max))
    acc.row_max[row], acc.row_sum[row] = new_max, acc.row_sum[row] * own + row_sum * other
    return own, other


def _add_carry(carry: Int64, acc: Accumulator, layout: Layout) -> None:
    for row, indices in enumerate(layout):
        row_max, row_sum = memory.load_local(carry, 2)
        own, other = merge_row_stats(acc, row, row_max, row_sum)
        for start in range(0, len(indices), 2):
            for i, value in zip(indices[start : start + 2], memory.load_local(carry + 8 + 4 * start, 2), strict=True):
                acc.acc_o[i] = acc.acc_o[i] * own + value * other
        carry += 8 + 4 * len(indices)


def _store_carry(carry: Int64, acc: Accumulator, layout: Layout) -> None:
    values = [
        v for row, own in enumerate(layout) for v in (acc.row_max[row], acc.row_sum[row], *(acc.acc_o[i] for i in own))
    ]
    for start in range(0, len(values), 2):
        memory.store_local(carry + 4 * start, values[start : start + 2])


def new_carry(config: Sm90Config) -> Int64:
    """Reserve local memory for a thread's accumulator: each row's max, sum and O."""
    if config.transposed:
        return memory.reserve_local(config.consumer_rows // 4 * (2 + 2 * config.value_chunks))
    chunks = config.value_chunks - config.value_chunks // 2 if config.latent else config.value_chunks
    return memory.reserve_local(2 * (2 + chunks * CHUNK // 4))


def _remove_boost(acc: Accumulator, layout: Layout, config: Sm90Config) -> None:
    """Undo the scaling by `2 ** config.boost` that the main loop applied to P."""
    if config.boost:
        for row, indices in enumerate(layout):
            acc.row_max[row], acc.row_sum[row] = acc.row_max[row] + config.boost, acc.row_sum[row] * 2.0**-config.boost
            for i in indices:
                acc.acc_o[i] *= 2.0**-config.boost


def _mark_if_faulty(work_index: Int32, acc: Accumulator, config: Sm90Config) -> None:
    """Set the row sums of a faulty work tile to NaN. That makes its output and LSE NaN, also after a combine."""
    is_faulty = work_tiles.is_faulty(work_index, config)
    for row in range(cute.size(acc.row_sum)):
        acc.row_sum[row] = where(is_faulty, Float32(float("nan")), acc.row_sum[row])


def _clear_other_members(
    p: AttentionParams, work: WorkTile, rows: Sequence[Int32], acc: Accumulator, layout: Layout
) -> None:
    """Empty the rows that a member's segment of a pack does not count for. They may hold anything, NaN included."""
    for c, (row, indices) in enumerate(zip(rows, layout, strict=True)):
        counts = (work.only_queries >> (divide(row, p.group) & 31)) & 1 != 0
        acc.row_max[c], acc.row_sum[c] = where(counts, acc.row_max[c], NEG_INF), where(counts, acc.row_sum[c], 0)
        for i in indices:
            acc.acc_o[i] = where(counts, acc.acc_o[i], 0)


@cute.jit
def close_segment(
    p: AttentionParams,
    work: WorkTile,
    work_index: Int32,
    carry: Int64,
    rows: Sequence[Int32],
    acc: Accumulator,
    layout: Layout,
    config: Sm90Config,
) -> None:
    """Add the carry of the earlier segments, and store the total if another segment follows.

    `rows` are this thread's rows of the tile. The row sums must already be reduced across threads.
    """
    _remove_boost(acc, layout, config)
    _mark_if_faulty(work_index, acc, config)
    if const_expr(config.packs):  # noqa: SIM102 - only the outer one is decided while compiling
        if work.only_queries != 0:
            _clear_other_members(p, work, rows, acc, layout)
    if work.flags & AFTER_SEGMENT != 0:
        _add_carry(carry, acc, layout)
    if work.flags & BEFORE_SEGMENT != 0:
        _store_carry(carry, acc, layout)
