"""The combine kernel, which follows a split-KV launch and merges the partial results of the sequences that were split.

It also writes the rows that the attention kernel leaves out: the padding, and the sequences that break a bound.

A KV split can hold a piece of a sequence on each of its two sides, start (0) and end (1), so it has two slots for
partial results. The split that wrote the k-th of a sequence's n partial results combines the k-th n-th of its output,
so every CTA reads about as much as it wrote. A thread takes a vector of four channels of a row. With many splits,
several lanes of a warp divide them up. With few splits of a large tile, a thread takes several vectors at once, as it
would otherwise wait for each in turn.
"""

import math
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from hal_cuda.attention.cute import fill, output, work_tiles
from hal_cuda.attention.cute.config import CuteConfig
from hal_cuda.attention.cute.numerics import NEG_INF, finite
from hal_cuda.attention.cute.params import SplitKVParams
from hal_cuda.attention.cute.sequences import clamp, starts_ascend
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import WorkTile
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import lane
from hal_cuda.common.cute_dtypes import pack
from hal_cuda.common.ptx import ceil_div, exp2, minimum, quotient
from hal_cuda.common.sequences import Sequences

SMALL_BATCH, LARGE_BATCH = 4, 10  # partial results that a thread loads at once
LARGE_TILE = 16384  # floats in a tile's O. From this size on, a thread combines several vectors at once
NEG_INF_BITS = -1 << 23


class SplitRecord(NamedTuple):
    """The sequence, or slice in `ragged_splits`, for which one side of a KV split holds a partial result."""

    q_start: Int32
    q_len: Int32
    first_split: Int32  # the KV split with its first partial result
    splits: Int32  # how many KV splits hold a piece of it; 0 if this side has no split sequence


def record_address(split_kv: SplitKVParams, split: Int32, side: Int32 | int) -> Int64:
    """Return the address of the `SplitRecord` for one side of a KV split."""
    return split_kv.records + Int64(16 * (2 * split + side))


def first_partial_row(split_kv: SplitKVParams, split: Int32, side: Int32) -> Int32:
    """Return the first scratch row of this head tile's partial results, for one side of a KV split."""
    return ((2 * split + side) * cute.arch.grid_dim()[0] + cute.arch.block_idx()[0]) * split_kv.rows


def own_head_tile(p: AttentionParams, config: CuteConfig) -> tuple[Int32, Int32]:
    """Return the first row and the KV head of this CTA's head tile: a KV head, or `tile_m` rows of one."""
    own = Int32(cute.arch.block_idx()[0])
    tile = quotient(own, p.kv_heads)
    return tile * config.tile_m, own - tile * p.kv_heads


def _new_accumulator(vectors: int) -> cute.Tensor:
    """Return an empty accumulator: the row max, the row sum, and then four channels of O for each vector."""
    acc = cute.make_rmem_tensor(2 + 4 * vectors, Float32)
    acc.fill(0.0)
    acc[0] = NEG_INF
    return acc


def _raise_max(acc: cute.Tensor, row_max: Float32) -> None:
    """Rescale the accumulator to a new row max."""
    rescale = exp2(acc[0] - finite(row_max))
    for i in range(1, cute.size(acc)):
        acc[i] *= rescale
    acc[0] = row_max


def _channel_offsets(acc: cute.Tensor, config: CuteConfig) -> range:
    """Return how many channels lie between a thread's first vector and each of its vectors."""
    return range(0, config.traits.value_size, config.traits.value_size // (cute.size(acc) // 4))


def _add_partials(
    acc: cute.Tensor,
    split_kv: SplitKVParams,
    record: SplitRecord,
    place: tuple[Int32, Int32],
    splits: list[Int32],
    config: CuteConfig,
) -> None:
    """Add the partial results of `splits` at one (row, channel). All loads start before the first is used."""
    (row, channel), loaded, row_max = place, [], acc[0]
    for split in splits:
        address = output.partial_address(
            split_kv.partials, first_partial_row(split_kv, record.first_split + split, Int32(split == 0)) + row, config
        )
        words = memory.load_or(NEG_INF_BITS, split < record.splits, address + 4 * config.traits.value_width, 2)
        for offset in _channel_offsets(acc, config):
            words = [*words, *memory.load_or(0, split < record.splits, address + Int64(4 * channel) + 4 * offset, 4)]
        loaded.append([word.bitcast(Float32) for word in words])
    for values in loaded:
        row_max = cute.arch.fmax(row_max, values[0])
    _raise_max(acc, row_max)
    for values in loaded:
        rescale = exp2(values[0] - finite(row_max))
        values[1] = cute.arch.fmax(values[1], 0.0, nan=True)  # an absent split's row sum was loaded as -inf
        for i in range(1, cute.size(acc)):
            acc[i] += values[i] * rescale


def _add_from_lane(acc: cute.Tensor, distance: Int32) -> None:
    """Add the accumulator of the lane whose index differs by the bit `distance`."""
    _raise_max(acc, cute.arch.fmax(acc[0], cute.arch.shuffle_sync_bfly(acc[0], distance)))
    for i in range(1, cute.size(acc)):
        acc[i] += cute.arch.shuffle_sync_bfly(acc[i], distance)


def _steps(first: Int32, step: Int32, count: int) -> list[Int32]:
    return [first + i * step for i in range(count)]


def _write(
    p: AttentionParams, row: work_tiles.Row, channel: Int32, acc: cute.Tensor, v_scale: Float32, config: CuteConfig
) -> None:
    factor = output.finalize_row(p, row, acc[0], acc[1], channel == 0) * v_scale
    for vector, offset in enumerate(_channel_offsets(acc, config)):
        words = [pack(acc[i] * factor, acc[i + 1] * factor, config) for i in (4 * vector + 2, 4 * vector + 4)]
        memory.store(work_tiles.address_of(p.out, row) + Int64(2 * channel) + 2 * offset, words, row.is_real)


def _vectors_at_once(has_few_splits: bool, config: CuteConfig) -> int:
    is_large = config.tile_m * config.traits.value_size >= LARGE_TILE
    return math.gcd(config.traits.value_size // 4, 4) if has_few_splits and is_large else 1


@cute.jit
def _combine(
    p: AttentionParams, split_kv: SplitKVParams, record: SplitRecord, has_few_splits: bool, config: CuteConfig
) -> None:
    """Combine this CTA's portion of a split sequence, and write it to the output."""
    at_once = _vectors_at_once(has_few_splits, config)
    row, head = own_head_tile(p, config)
    work: WorkTile = work_tiles.empty_tile()._replace(
        q_len=record.q_len, q_start=record.q_start, first_row=row, kv_head=head
    )
    columns, v_scale = config.traits.value_size // (4 * at_once), output.value_scale(p, head, config)
    vectors = clamp(record.q_len * p.group.value - row, config.tile_m) * columns
    each = 8 * ceil_div(quotient(vectors + record.splits - 1, record.splits), 8)
    begin = (cute.arch.block_idx()[1] - record.first_split) * each
    end = minimum(begin + each, vectors)

    halvings = Int32(0)
    if const_expr(not has_few_splits):
        for batches in cutlass.range_constexpr(3):
            halvings += Int32(record.splits > LARGE_BATCH << batches)
    lanes_per_vector, width = Int32(1) << halvings, Int32(32) >> halvings
    own_split, warp = lane() >> 5 - halvings, 4 * cute.arch.block_idx()[2] + memory.uniform_warp()
    for start in cutlass.range(begin + warp * width, end, 4 * cute.arch.grid_dim()[2] * width, unroll=1):
        own = start + (lane() & width - 1)
        index = quotient(minimum(own, end - 1), columns)
        channel, acc = 4 * (minimum(own, end - 1) - index * columns), _new_accumulator(at_once)
        if const_expr(has_few_splits):
            _add_partials(acc, split_kv, record, (index, channel), _steps(Int32(0), Int32(1), SMALL_BATCH), config)
        else:
            for split in cutlass.range(0, record.splits, LARGE_BATCH * lanes_per_vector, unroll=1):
                _add_partials(
                    acc,
                    split_kv,
                    record,
                    (index, channel),
                    _steps(split + own_split, lanes_per_vector, LARGE_BATCH),
                    config,
                )
            for halving in cutlass.range(halvings, unroll=1):
                _add_from_lane(acc, width << halving)
        target = work_tiles.row_of(p, work, index)._replace(is_real=(own < end) & (own_split == 0))
        _write(p, target, channel, acc, v_scale, config)
        cute.arch.sync_warp()


def _real_batch(p: AttentionParams) -> Sequences:
    return p.sparse_batch or p.batch


@cute.jit
def run(p: AttentionParams, split_kv: SplitKVParams, config: CuteConfig) -> None:
    """Run the combine kernel. Its grid is head tiles, KV splits, and the CTAs for one of each.

    The attention kernel has already waited for the kernels before it, so the rows that it leaves out can be written
    before the PDL wait.
    """
    in_order = Boolean(True)
    if _real_batch(p).q_starts.kind != 0:
        in_order = starts_ascend(_real_batch(p))
        fill.zero_padding(p, in_order, config)
    if const_expr(not config.traits.has_gaps):
        fill.mark_broken(p, (), config)
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    if in_order:
        split = Int32(cute.arch.block_idx()[1])
        record = SplitRecord(*memory.load(record_address(split_kv, split, 0), 4))
        last = SplitRecord(*memory.load(record_address(split_kv, split, 1), 4))
        for _ in cutlass.range(2, unroll=1):
            if record.splits > SMALL_BATCH:
                _combine(p, split_kv, record, False, config)
            elif record.splits > 0:
                _combine(p, split_kv, record, True, config)
            record = last
    else:
        fill.mark_all(p, config)
