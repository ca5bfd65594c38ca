"""The `triton` kernel of `recurrent_kda`, in one launch. The device code is in `triton_recurrent.py`.

A model needs two compiled kernels: one for dense calls (see `_is_dense`), and one for any strides. They are specialized
on the dtypes of `q`, `raw_g` and the state, on K rounded up to a power of two, on how many heads share q and k, and on
whether a head has one gate. All else is a run-time value: the counts, V, the strides, the gate's formula, which
optional arguments are given, and the dtypes of the other tensors.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

import hal
from hal_cuda import platform
from hal_cuda.common.arguments import Divisor, Int32, Vector, divisor, is_aligned, power_of_two, vector
from hal_cuda.common.arrays import Array, Matrix, array, matrix
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.compile import launch
from hal_cuda.compile.specialization import Specialization

ROWS = 8  # rows of the state, along V, per program
MIN_WIDTH, CHANNELS_PER_WARP, MAX_WARPS = 64, 128, 8
PREFETCHING_PROGRAMS_PER_SM = 4  # only the first programs prefetch: more would compete with the previous kernel


class Inputs(NamedTuple):
    q: Array
    k: Array
    v: Array
    raw_g: Array
    raw_beta: Matrix


class Gate(NamedTuple):
    A_log: Vector
    dt_bias: Matrix
    lower_bound: float  # 0 if there is none, which selects the softplus gate


class Sequences(NamedTuple):
    starts: Vector
    accepted: Vector
    slots: Matrix


class Sizes(NamedTuple):
    tokens: Int32
    sequences: Int32
    steps: Int32
    key_size: Int32
    value_size: Int32
    prefetching_programs: Int32
    slots: int
    heads: Divisor
    tiles: Divisor


def _sizes(call: hal.RecurrentKDACall, gpu: platform.Gpu) -> Sizes:
    slots, heads, value_size, key_size = call.state.shape
    counts = (
        len(call.q),
        *call.state_indices.shape,
        key_size,
        value_size,
        PREFETCHING_PROGRAMS_PER_SM * gpu.multiprocessors,
    )
    return Sizes._make([*map(Int32, counts), slots, divisor(heads), divisor(math.ceil(value_size / ROWS))])


def _tensors(call: hal.RecurrentKDACall) -> tuple[object, ...]:
    inputs = Inputs(array(call.q), array(call.k), array(call.v), array(call.raw_g), matrix(call.raw_beta))
    gate = Gate(vector(call.A_log), matrix(call.dt_bias), call.lower_bound or 0.0)
    starts, accepted = vector(call.cu_seqlens), vector(call.num_accepted_tokens)
    return inputs, gate, Sequences(starts, accepted, matrix(call.state_indices)), array(call.state), array(call.out)


def _is_dense(call: hal.RecurrentKDACall, width: int) -> bool:
    """Return whether the fast kernel, with vector loads along K and no masks, can take the call.

    K must be a power of two from 64, and V a multiple of 8. Each head's state and all last axes must be contiguous.
    `q`, `k` and the state must be aligned to 16 bytes. So must a gate for each channel, with a `dt_bias` in fp32.
    """
    state, bias = call.state, call.dt_bias
    is_dense_gate = is_aligned(call.raw_g) and (bias is None or (bias.dtype == torch.float32 and is_aligned(bias)))
    return (
        state.shape[3] == state.stride(2) == width
        and state.shape[2] % ROWS == 0
        and call.v.stride(2) == call.out.stride(2) == 1
        and is_aligned(call.q, call.k, state)
        and (is_dense_gate or "head_gate" in call.options())
    )


def specialization(call: hal.RecurrentKDACall, gpu: platform.Gpu) -> Specialization:
    from hal_cuda.delta.triton_recurrent import kda_step

    width = power_of_two(call.q.shape[2], MIN_WIDTH)
    constants = {
        "ROWS": ROWS,
        "WIDTH": width,
        "DENSE": _is_dense(call, width),
        "GROUP": call.v.shape[1] // call.q.shape[1],
    }
    constants |= {"HEAD_GATE": "head_gate" in call.options(), "OVERLAP": gpu.overlaps_launches}
    warps = min(math.ceil(width / CHANNELS_PER_WARP), MAX_WARPS)
    return Specialization.of(kda_step, (*_tensors(call), _sizes(call, gpu)), constants, warps)


@triton_kernel(
    "recurrent_kda", options=("dt_bias", "lower_bound", "grouped", "head_gate", "cu_seqlens", "num_accepted_tokens")
)
def recurrent_kda(call: hal.RecurrentKDACall) -> Callable[[hal.RecurrentKDACall], None]:
    gpu = platform.gpu(call.device)
    run, sizes = launch.launcher(specialization(call, gpu), call.device), _sizes(call, gpu)
    grid = sizes.sequences * sizes.heads.value * sizes.tiles.value, 1, 1
    return lambda call: run(grid, *_tensors(call), sizes)
