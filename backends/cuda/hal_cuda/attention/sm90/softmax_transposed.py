"""The online softmax of transposed scores, `[keys, rows]`, and the layout of transposed accumulators.

A row's scores are spread over the whole warpgroup. The row max seldom changes (see `softmax`), so the warpgroup only
votes on whether one must, and reduces the new maxima when it does. P goes to the PV GEMM through shared memory.
"""

import functools
from collections.abc import Callable, Sequence

from cutlass import Boolean, Float32, Int32, cute

from hal_cuda.attention.cute.numerics import finite
from hal_cuda.attention.cute.warpgroups import any_in_warpgroup, sync_consumer, warp_in_warpgroup
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.attention.sm90.softmax import HEADROOM, Accumulator
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import lane
from hal_cuda.common.cute_dtypes import pack
from hal_cuda.common.ptx import exp2, where
from hal_cuda.common.sm90.layout import CHUNK_BYTES

Factors = Sequence[Float32]
"""For each of a thread's rows, the factor that turns a score into a base-2 exponent. It is above 0."""


def own_rows(consumer: Int32, config: Sm90Config) -> list[Int32]:
    """Return the rows of the tile in which this thread has elements."""
    first = consumer * config.consumer_rows + 2 * memory.lane_in_quad()
    return [first + (8 * (c // 2) + c % 2) for c in range(config.consumer_rows // 4)]


def elements(fragment: cute.Tensor, c: int, config: Sm90Config) -> list[int]:
    """Return the fragment's indices for the c-th of this thread's rows: two in each 64 keys or channels."""
    starts = range(0, cute.size(fragment), config.consumer_rows // 2)
    return [start + 4 * (c // 2) + c % 2 + h for start in starts for h in (0, 2)]


def _reduce_across_warpgroup(
    values: Sequence[Float32], op: Callable[..., Float32], consumer: Int32, config: Sm90Config
) -> list[Float32]:
    """Reduce one value for each of this thread's rows. A barrier must pass before the next call."""
    addresses = [memory.shared(config.memory.row_values) + 16 * row for row in own_rows(consumer, config)]
    for address, value in zip(addresses, values, strict=True):
        for distance in (4, 8, 16):
            value = op(value, cute.arch.shuffle_sync_bfly(value, distance))
        memory.store(address + 4 * warp_in_warpgroup(), [value], lane() < 4)
    sync_consumer(consumer)
    by_warp = [[word.bitcast(Float32) for word in memory.load(address, 4)] for address in addresses]
    return [op(op(a, b), op(c, d)) for a, b, c, d in by_warp]


def _local_max(scores: cute.Tensor, factors: Factors, config: Sm90Config) -> list[Float32]:
    """Return the largest of this thread's scaled scores in each of its rows."""
    return [
        functools.reduce(cute.arch.fmax, [scores[i] for i in elements(scores, c, config)]) * factor
        for c, factor in enumerate(factors)
    ]


def exceeds_headroom(
    scores: cute.Tensor, factors: Factors, acc: Accumulator, consumer: Int32, config: Sm90Config
) -> Boolean:
    """Return whether any score in the warpgroup is more than `HEADROOM` above its row max."""
    exceeds = Boolean(False)
    for c, block_max in enumerate(_local_max(scores, factors, config)):
        exceeds |= block_max > acc.row_max[c] + HEADROOM
    return any_in_warpgroup(exceeds, consumer)


def raise_row_max(scores: cute.Tensor, factors: Factors, acc: Accumulator, consumer: Int32, config: Sm90Config) -> None:
    maxima = _reduce_across_warpgroup(_local_max(scores, factors, config), cute.arch.fmax, consumer, config)
    for c, block_max in enumerate(maxima):
        row_max = where(block_max > acc.row_max[c] + HEADROOM, block_max - config.boost, acc.row_max[c])
        rescale = exp2(acc.row_max[c] - finite(row_max))
        acc.row_max[c], acc.row_sum[c] = row_max, acc.row_sum[c] * rescale
        for i in elements(acc.acc_o, c, config):
            acc.acc_o[i] *= rescale


def store_probs(scores: cute.Tensor, factors: Factors, acc: Accumulator, consumer: Int32, config: Sm90Config) -> Int32:
    """Compute P, add it to the row sums, and store it to shared memory as `[rows, keys]`. Return its address."""
    for c, factor in enumerate(factors):
        for i in elements(scores, c, config):
            scores[i] = exp2(scores[i] * factor - finite(acc.row_max[c]))
            acc.row_sum[c] += scores[i]
    rows, piece = config.consumer_rows, 2 * warp_in_warpgroup() + ((lane() >> 3) & 1)
    tile = memory.shared(config.memory.probs + consumer * (rows * CHUNK_BYTES))
    own = tile + memory.swizzled(8 * (lane() >> 4) + (lane() & 7), piece)
    for start in range(0, cute.size(scores), 8):  # 16 rows of this warp's 16 keys
        chunk, row = divmod(2 * start, rows)
        words = [pack(scores[i], scores[i + 1], config.of_operands) for i in range(start, start + 8, 2)]
        memory.store_fragment(own + (chunk * config.tile_m + row) * CHUNK_BYTES, words, transposed=True)
    cute.arch.fence_view_async_shared()
    sync_consumer(consumer)
    return tile


def reduce_row_sum(acc: Accumulator, consumer: Int32, config: Sm90Config) -> None:
    own = [acc.row_sum[c] for c in range(cute.size(acc.row_sum))]
    for c, row_sum in enumerate(_reduce_across_warpgroup(own, lambda a, b: a + b, consumer, config)):
        acc.row_sum[c] = row_sum
