"""The part of the epilogue that does not depend on the accumulator's layout: the sink, the LSE and the final scale."""

import cutlass
from cutlass import AddressSpace, Boolean, Float32, Int32, Int64, cute

from hal_cuda.attention.cute import work_tiles
from hal_cuda.attention.cute.config import CuteConfig
from hal_cuda.attention.cute.numerics import NEG_INF, finite
from hal_cuda.attention.cute.sequences import query_start
from hal_cuda.attention.params import AttentionParams, Scale
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.arguments import Vector
from hal_cuda.common.ptx import LOG2_E, exp2, where


def partial_address(scratch: Int64, index: Int32, config: CuteConfig) -> Int64:
    """Return the address of a scratch row of partial results: O, then the row max and the row sum."""
    return scratch + memory.mul_wide(index, Int32(4 * config.traits.partial_width))


@cute.jit
def _read_float(values: Vector, index: Int32, wanted: Boolean) -> Float32:
    """Read one element of a `Vector` as fp32. Return -inf if there is no vector, or if it is not `wanted`."""
    value = Float32(NEG_INF)
    if wanted & (values.kind != 0):
        address = values.address + Int64(index) * values.stride
        if values.kind == 3:
            value = _read(Float32, address)
        elif values.kind == 4:
            value = _read(cutlass.BFloat16, address)
        else:
            value = _read(cutlass.Float16, address)
    return value


def _read(kind: type[cute.Numeric], address: Int64) -> Float32:
    return Float32(cute.make_tensor(cute.make_ptr(kind, address, AddressSpace.gmem), 1)[0])


def read_scale(scale: Scale, kv_head: Int32) -> Float32:
    return scale.number * where(scale.heads.kind != 0, _read_float(scale.heads, kv_head, Boolean(True)), 1)


def value_scale(p: AttentionParams, kv_head: Int32, config: CuteConfig) -> Float32 | float:
    """Return the scale of a head's values, which partial results do not include."""
    return read_scale(p.v_scale, kv_head) if config.scaled else 1.0


def read_sink(p: AttentionParams, head: Int32, wanted: Boolean) -> Float32:
    """Return a head's attention sink in base 2, or -inf if it has none or it is not `wanted`."""
    return _read_float(p.sinks, head, wanted) * LOG2_E


def _sink(p: AttentionParams, row: work_tiles.Row) -> Float32:
    """Return a row's attention sink. The padding has none."""
    wanted = row.is_real
    if p.sparse_batch:
        wanted &= row.token < query_start(p.sparse_batch, p.sparse_batch.size)
    return read_sink(p, row.head, wanted)


def write_lse(p: AttentionParams, row: work_tiles.Row, lse: Float32, wanted: Boolean) -> None:
    address = p.lse.address + Int64(row.token) * p.lse.row + Int64(row.head) * p.lse.column
    memory.store(address, [lse], row.is_real & wanted & (p.lse.address != 0))


def finalize_row(
    p: AttentionParams,
    row: work_tiles.Row,
    row_max: Float32,
    row_sum: Float32,
    writes_lse: Boolean | None,
    sink: Float32 | None = None,
) -> Float32:
    """Add a row's sink, which is read unless it is given, and write its LSE. Return the factor for its `acc_o`."""
    sink = _sink(p, row) if sink is None else sink
    new_max = finite(cute.arch.fmax(row_max, sink))
    root = exp2(0.5 * (row_max - new_max))  # exp2 gives no subnormals, and under a large sink the whole result is one
    row_sum = row_sum * (root * root) + exp2(sink - new_max)
    if writes_lse is not None:
        write_lse(p, row, (new_max + cute.math.log2(row_sum, fastmath=True)) * (1 / LOG2_E), writes_lse)
    return where(row_sum == 0, Float32(0), root * root * cute.arch.rcp_approx(row_sum))
