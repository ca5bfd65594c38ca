"""Loads a part's inputs into registers, and computes its norms and gates. Gates are in base 2.

A thread holds 8 channels of 8 consecutive tokens, a run. So it sums the gates along a run by itself, and the 16 lanes
of a run together read a token's whole row.
"""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from hal_cuda.common import cute_memory as memory
from hal_cuda.common.arrays import Array, Matrix
from hal_cuda.common.cute_block import thread
from hal_cuda.common.cute_dtypes import read_float, unpack
from hal_cuda.common.ptx import LOG2_E, exp2, where
from hal_cuda.delta.params import LINEAR_SOFTPLUS, LOWEST_GATE, NORM_EPS, Gate
from hal_cuda.delta.records import Part
from hal_cuda.delta.sm90.config import NARROW, Config
from hal_cuda.delta.sm90.tiles import row_address

RUN = 8  # tokens, and also a thread's channels

Rows = list[list[Int32]]
"""For each token of a thread's run, its channels in four packed words."""


class Work(NamedTuple):
    """One head of one part."""

    part: Part
    local_head: Int32  # `head - first_head`, which indexes the scratch buffers
    head: Int32
    decays: Int64  # the address of its row in that buffer


def first_token() -> Int32:
    return RUN * (thread() >> 4)


def first_channel() -> Int32:
    return RUN * (thread() & 15)


def is_token(work: Work, row: int) -> Boolean:
    return first_token() + row < work.part.count


def _approximate(instruction: str, x: Float32) -> Float32:
    code = f"{instruction}.approx.ftz.f32 {{$w0}}, {{$r0}};"
    return cute.arch.inline_ptx(code, write_only_types=[Float32], read_only_args=[x])


def _sigmoid(x: Float32) -> Float32:
    return _approximate("rcp", 1 + exp2(x * -LOG2_E))


def load_rows(array: Array, work: Work, head: Int32) -> Rows:
    """Start the loads of this thread's rows. Those past the part's tokens are zeros."""
    first = row_address(array, work.part.first + first_token(), head) + Int64(2 * first_channel())
    return [memory.load_or(0, is_token(work, row), first + 2 * row * array.strides[0], 4) for row in range(RUN)]


def store_row(tile: Int32, row: int, words: list[Int32]) -> None:
    """Store one of this thread's rows in a tile of shared memory."""
    memory.store(tile + NARROW * ((thread() >> 3) & 1) + memory.swizzled(first_token() + row, thread() & 7), words)


def widened(words: list[Int32], config: Config) -> list[Float32]:
    return [value for word in words for value in unpack(word, config)]


def inverse_norm(values: list[Float32]) -> Float32:
    total = sum((value * value for value in values[1:]), values[0] * values[0])
    for distance in (1, 2, 4, 8):
        total += cute.arch.shuffle_sync_bfly(total, distance)
    return _approximate("rsqrt", total + NORM_EPS)


def read_cell(table: Matrix, row: Int32, column: Int32, wanted: Boolean) -> Float32:
    """Return 0 unless `wanted`, or if there is no table."""
    return read_float(
        table.start + Int64(row) * table.strides[0] + Int64(column) * table.strides[1], table.kind, wanted
    )


def read_beta(gate: Gate, work: Work, token: Int32) -> Float32:
    exists = token < work.part.count
    return where(exists, _sigmoid(read_cell(gate.raw_beta, work.part.first + token, work.head, exists)), 0)


def read_rate(gate: Gate, work: Work) -> Float32:
    address = gate.A_log.address + Int64(work.head) * gate.A_log.stride
    return exp2(LOG2_E * read_float(address, gate.A_log.kind, Boolean(True)))


def log2_decay(x: Float32, rate: Float32, gate: Gate, is_bounded: bool) -> Float32:
    """Return a gate, from `raw_g + dt_bias` and `exp(A_log)`."""
    if is_bounded:
        exponent = (gate.lower_bound * LOG2_E) * _approximate("rcp", 1 + exp2((rate * -LOG2_E) * x))
    else:
        exponent = -rate * where(x > LINEAR_SOFTPLUS, x * LOG2_E, _approximate("lg2", 1 + exp2(x * LOG2_E)))
    return cute.arch.fmax(exponent, LOWEST_GATE, nan=True)
