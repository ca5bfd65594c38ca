"""`triton`: `compress_kv` in one launch. `triton_pool` has the device code.

It is specialized on the dtype, the ratio, the overlap and D, and on whether the call is dense. The strides, the bias's
dtype and the batch are run-time values.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import hal
from hal_cuda import platform
from hal_cuda.common.arguments import VECTOR_BYTES, field, is_aligned, power_of_two
from hal_cuda.common.arrays import Array, Matrix, array_of, matrix_of
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.common.sequences import batch_sizes, describe_sequences
from hal_cuda.compile import launch
from hal_cuda.compile.binding import Binder, Plan, Planner, Stage

WARPS = 4
BLOCK = 4096  # tokens times channels in one step of a program: each thread holds 32 values and 32 gates
MAX_BLOCK_TOKENS = 64  # which leaves 64 channels, two cache lines of fp32
MAX_CHANNEL_TILES = 65535  # the limit of a grid's second axis


class Source(NamedTuple):
    """`kv` or `gates`, with their rows in the history."""

    new: Array  # [T, E]
    old: Array  # [pages, page_size, E]


class Tensors(NamedTuple):
    kv: Source
    gates: Source
    bias: Matrix
    out: Array


def _source(call: hal.CompressKVCall, new: str, old: str) -> Source:
    stored = field(call, f"history.{old}")
    *places, _, channel = stored.value.stride()
    return Source(array_of(field(call, new)), Array(stored.pointer, (places[0], places[-1], channel)))


def _is_dense(call: hal.CompressKVCall) -> bool:
    """Return whether every row, and with `overlap` each half of one, can be read in vectors."""
    tensors = [call.kv, call.gates, call.out, call.history.k[..., 0, :], call.history.v[..., 0, :]]
    whole_vectors = call.out.shape[1] % (VECTOR_BYTES // 2) == 0  # in any dtype
    return whole_vectors and is_aligned(*tensors, *([] if call.bias is None else [call.bias]))


def _block(call: hal.CompressKVCall) -> tuple[int, int]:
    """Return the tokens and the channels of one step."""
    tokens = min(power_of_two(call.ratio * (1 + call.overlap)), MAX_BLOCK_TOKENS)
    return tokens, min(power_of_two(call.out.shape[1]), BLOCK // tokens)


def _declines(call: hal.CompressKVCall) -> list[str]:
    size, most = call.out.shape[1], MAX_CHANNEL_TILES * _block(call)[1]
    return [f"needs entries of at most {most} channels, got {size}"] if size > most else []


@triton_kernel("compress_kv", options=("unpaged", "table_rows", "bias", "overlap"), declines=_declines, any_size=True)
def compress_kv(call: hal.CompressKVCall) -> Planner[hal.CompressKVCall]:
    from hal_cuda.pooling.triton_pool import pool_entries

    sources = _source(call, "kv", "k"), _source(call, "gates", "v")
    arguments = (
        Tensors(*sources, matrix_of(field(call, "bias")), array_of(field(call, "out"))),
        describe_sequences(call),
    )
    size, (tokens, channels) = call.out.shape[1], _block(call)
    constants = {"RATIO": call.ratio, "GROUPS": 1 + call.overlap, "SIZE": size, "TOKENS": tokens, "CHANNELS": channels}
    constants |= {"DENSE": _is_dense(call), "OVERLAP": platform.gpu(call.device).overlaps_launches}
    binder = Binder(call.device, arguments)
    kernel = launch.bind(binder, pool_entries, arguments, constants, warps=WARPS)

    def plan(call: hal.CompressKVCall) -> Callable[[hal.CompressKVCall], None]:
        sizes = batch_sizes(call)
        grid = sizes.tokens // call.ratio + sizes.sequences, math.ceil(size / channels), 1
        return Plan(binder, Stage([kernel.at(grid, sizes._asdict())], {})).run

    return plan
