"""`triton`: `compress_kv` in one launch. `triton_pool` has the device code.

It is specialized on the dtype, the ratio, the overlap and D, and on whether the call is dense. The strides, the bias's
dtype and the batch are run-time values.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import hal
from hal_cuda import platform
from hal_cuda.common.arguments import VECTOR_BYTES, field, int32, is_aligned, power_of_two
from hal_cuda.common.arrays import Array, Matrix, array_of, matrix_of
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.common.sequences import batch_sizes, describe_sequences
from hal_cuda.compile import launch
from hal_cuda.compile.binding import Binder, Plan, Planner, Stage

WARP_BLOCK = 1024  # tokens times channels in one step of a warp: each thread holds 32 values and 32 gates
MIN_CHANNELS = 32  # of a program: a cache line of fp32
MAX_BLOCK_TOKENS = 128
WARPS_PER_SM = 8  # of this kernel that an SM runs at once. A program takes enough rows for the grid to be one wave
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
    return tokens, min(power_of_two(call.out.shape[1]), max(WARP_BLOCK // tokens, MIN_CHANNELS))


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
        int32("count"),
    )
    size, (tokens, channels) = call.out.shape[1], _block(call)
    constants = {"RATIO": call.ratio, "GROUPS": 1 + call.overlap, "SIZE": size, "TOKENS": tokens, "CHANNELS": channels}
    gpu, warps, tiles = platform.gpu(call.device), math.ceil(tokens * channels / WARP_BLOCK), math.ceil(size / channels)
    constants |= {"DENSE": _is_dense(call), "OVERLAP": gpu.overlaps_launches}
    binder = Binder(call.device, arguments)
    kernel = launch.bind(binder, pool_entries, arguments, constants, warps=warps)

    def plan(call: hal.CompressKVCall) -> Callable[[hal.CompressKVCall], None]:
        sizes = batch_sizes(call)
        count = math.ceil(sizes.tokens * tiles * warps / (WARPS_PER_SM * gpu.multiprocessors))
        count = min(count, call.ratio, tokens)  # so that a prompt gives a program one entry at most
        launches = [kernel.at((math.ceil(sizes.tokens / count), tiles, 1), sizes._asdict() | {"count": count})]
        return Plan(binder, Stage(launches, {})).run

    return plan
