"""The epilogue, which writes a consumer's accumulator to the output, or to scratch memory as a partial result.

The four threads of a quad exchange columns until each has 16 contiguous bytes, so no shared memory is needed.
`staged_output` has another way, for short work tiles.
"""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from hal_cuda.attention.cute import output, work_tiles
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import BEFORE_SEGMENT, WorkTile
from hal_cuda.attention.sm90 import accumulators, mma, staged_output
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.attention.sm90.softmax import Accumulator, elements
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_dtypes import pack
from hal_cuda.common.ptx import where
from hal_cuda.common.sm90 import pipeline


class Origin(NamedTuple):
    """Where a consumer's accumulator starts in the tile."""

    row: Int32 | int
    channel: int


def _exchange(words: list[cute.Numeric], lane_step: int, word_step: int) -> None:
    """Transpose 2x2 blocks of words across lanes: word `i + word_step` swaps with word `i` of lane `+ lane_step`."""
    is_upper = memory.lane_in_quad() & lane_step != 0
    for low in (i for i in range(4) if not i & word_step):
        got = cute.arch.shuffle_sync_bfly(where(is_upper, words[low], words[low + word_step]), lane_step)
        words[low], words[low + word_step] = (
            where(is_upper, got, words[low]),
            where(is_upper, words[low + word_step], got),
        )


def is_inside(is_real: Boolean, start: int, step: int, own: Int32, config: Sm90Config) -> Boolean:
    """Return whether the row is real and has the channel `start + own`, where `own` is below `step`."""
    return is_real if start + step <= config.traits.value_size else is_real & (start + own < config.traits.value_size)


def _store_partial(
    p: AttentionParams, scratch: Int64, work: WorkTile, origin: Origin, acc: Accumulator, config: Sm90Config
) -> None:
    own = 8 * (memory.lane_in_quad() & 1) + 4 * (memory.lane_in_quad() >> 1)
    for row, index in enumerate(mma.own_rows(origin.row)):
        address = output.partial_address(scratch, work.partial_row + index, config)
        is_real = work_tiles.row_of(p, work, index).is_real
        values, own_address = [acc.acc_o[i] for i in elements(acc.acc_o, row)], address + Int64(4 * own)
        for start in range(0, len(values), 4):
            words, channel = values[start : start + 4], origin.channel + 4 * start
            _exchange(words, 1, 2)
            memory.store(own_address + 4 * channel, words, is_inside(is_real, channel, 16, own, config))
        if origin.channel == 0:
            stats = [acc.row_max[row], acc.row_sum[row]]
            memory.store(address + 4 * config.traits.value_width, stats, is_real & (memory.lane_in_quad() == 0))


def _add_earlier_round(
    p: AttentionParams, scratch: Int64, work: WorkTile, first_row: Int32, acc: Accumulator, config: Sm90Config
) -> None:
    """Add the partial results of the earlier MLA rounds.

    This comes after the main loop, so that the WGMMA accumulator does not begin with a large total.
    """
    own = 2 * memory.lane_in_quad()
    for row, index in enumerate(mma.own_rows(first_row)):
        address = output.partial_address(scratch, work.resume_row - 1 + index, config)
        is_real = work_tiles.row_of(p, work, index).is_real
        row_max, row_sum = (
            word.bitcast(Float32) for word in memory.load_or(0, is_real, address + 4 * config.traits.value_width, 2)
        )
        factor, other_factor = accumulators.merge_row_stats(acc, row, row_max, row_sum)
        for j, i in enumerate(elements(acc.acc_o, row)[::2]):
            words = memory.load_or(0, is_inside(is_real, 8 * j, 8, own, config), address + Int64(4 * own) + 32 * j, 2)
            for e, word in enumerate(words):
                acc.acc_o[i + e] = acc.acc_o[i + e] * factor + word.bitcast(Float32) * other_factor


def _store_output(p: AttentionParams, work: WorkTile, origin: Origin, acc: Accumulator, config: Sm90Config) -> None:
    own, v_scale = 8 * memory.lane_in_quad(), output.value_scale(p, work.kv_head, config)
    for half, index in enumerate(mma.own_rows(origin.row)):
        row = work_tiles.row_of(p, work, index)
        factor = v_scale * output.finalize_row(
            p, row, acc.row_max[half], acc.row_sum[half], own == 0 if origin.channel == 0 else None
        )
        values = [acc.acc_o[i] * factor for i in elements(acc.acc_o, half)]
        address = work_tiles.address_of(p.out, row) + Int64(2 * own)
        for start in range(0, len(values), 8):
            words = [pack(values[i], values[i + 1], config) for i in range(start, start + 8, 2)]
            _exchange(words, 1, 1)
            _exchange(words, 2, 2)
            channel = origin.channel + 4 * start
            memory.store(address + 2 * channel, words, is_inside(row.is_real, channel, 32, own, config))


def reconverge_warp() -> None:
    """Synchronize the warp after the stores. Otherwise ptxas uses no uniform registers in the next work tile."""
    cute.arch.sync_warp()


def _layout(acc: Accumulator) -> accumulators.Layout:
    return [elements(acc.acc_o, row) for row in (0, 1)]


@cute.jit
def run(
    p: AttentionParams,
    scratch: Int64,
    carry: Int64,
    work_index: Int32,
    origin: Origin,
    acc: Accumulator,
    config: Sm90Config,
    last_block: Int32 | None = None,
) -> None:
    """Close the segment. After the last segment of a work tile, write its output or its partial results.

    With `config.stages_output`, the consumers still hold the KV block of the iteration `last_block`. This releases it.
    """
    work = work_tiles.fetch(work_index, config)
    if const_expr(config.stages_output):  # noqa: SIM102 - only the outer one is decided while compiling
        if (work.flags & BEFORE_SEGMENT != 0) | (work.partial_row >= 0):
            pipeline.consumer_release(config.memory.keys, last_block)
    accumulators.close_segment(p, work, work_index, carry, mma.own_rows(origin.row), acc, _layout(acc), config)
    if work.flags & BEFORE_SEGMENT == 0:
        if const_expr(config.traits.keys == "expanded"):  # noqa: SIM102 - only the outer one is decided while compiling
            if work.resume_row != 0:
                _add_earlier_round(p, scratch, work, origin.row, acc, config)
        if work.partial_row >= 0:
            _store_partial(p, scratch, work, origin, acc, config)
        elif const_expr(config.stages_output):
            staged_output.store(p, work, origin.channel, acc, last_block, config)
        else:
            _store_output(p, work, origin, acc, config)
    reconverge_warp()
