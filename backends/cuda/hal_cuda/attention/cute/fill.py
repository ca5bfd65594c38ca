"""Writing the rows that no work tile covers: zeros in the padding, and NaN where the batch breaks a bound.

The first warpgroup of every CTA in the grid calls these functions.
"""

import math

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from hal_cuda.attention.cute import output, work_tiles
from hal_cuda.attention.cute.config import CuteConfig
from hal_cuda.attention.cute.numerics import NEG_INF
from hal_cuda.attention.cute.sequences import inspect, is_selected, query_start
from hal_cuda.attention.params import AttentionParams, Selection
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import lane
from hal_cuda.common.cute_dtypes import pack
from hal_cuda.common.ptx import quotient, where
from hal_cuda.common.sequences import Absent


def _fill_row(p: AttentionParams, token: Int32, head: Int32, value: Float32, config: CuteConfig) -> None:
    """Fill one output row with a whole warp. A value of 0 gets an LSE of -inf, and NaN gets NaN."""
    row, word = work_tiles.Row(token, head, token, lane() == 0), pack(value, value, config)
    output.write_lse(p, row, value + NEG_INF, row.is_real)
    for start in range(0, config.traits.value_size, 256):
        channel = start + 8 * lane()
        memory.store(
            work_tiles.address_of(p.out, row) + Int64(2 * channel), [word] * 4, channel < config.traits.value_size
        )


@cute.jit
def _fill_rows(
    p: AttentionParams, q_start: Int32, q_len: Int32, value: Float32, portion: tuple[Int32, Int32], config: CuteConfig
) -> None:
    """Fill the rows of `q_len` queries. `portion` is (i, n) for the i-th of n CTAs that divide the work."""
    heads = p.kv_heads * p.group.value
    for row in cutlass.range(4 * portion[0] + memory.uniform_warp(), q_len * heads, 4 * portion[1], unroll=1):
        token = quotient(row, heads)
        _fill_row(p, q_start + token, row - token * heads, value, config)


def _own_cta() -> tuple[Int32, Int32]:
    """Return this CTA's index in the whole grid, and the grid's size."""
    (x, y, z), (width, height, depth) = cute.arch.block_idx(), cute.arch.grid_dim()
    return Int32((z * height + y) * width + x), Int32(width * height * depth)


def zero_padding(p: AttentionParams, wanted: Boolean, config: CuteConfig) -> None:
    """Zero the rows past the last query, if `wanted`."""
    first = query_start(p.batch, p.batch.size)
    _fill_rows(p, first, where(wanted, p.batch.tokens - first, 0), Float32(0), _own_cta(), config)


def mark_all(p: AttentionParams, config: CuteConfig) -> None:
    """Write NaN to every row, as a `q_starts` that is out of order requires."""
    _fill_rows(p, Int32(0), p.batch.tokens, Float32(math.nan), _own_cta(), config)


@cute.jit
def mark_broken(p: AttentionParams, selection: Selection | Absent, config: CuteConfig) -> None:
    """Write NaN to the rows of each selected sequence that breaks a bound. The CTAs take the sequences round-robin."""
    cta, ctas = _own_cta()
    for b in cutlass.range(cta, p.batch.size, ctas, unroll=1):
        q_start, q_len, _kv_len, _table_row, broken = inspect(p.batch, b)
        is_marked = broken & is_selected(p.batch, selection, b)
        _fill_rows(p, q_start, where(is_marked, q_len, 0), Float32(math.nan), (Int32(0), Int32(1)), config)
