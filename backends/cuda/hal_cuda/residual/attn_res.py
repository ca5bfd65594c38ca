"""The `triton` kernel of `attn_res`: one launch of `triton_single_pass`, or else of `triton_multi_pass`.

A model needs three compiled kernels: single-pass for few tokens, single-pass for many, and multi-pass. The single-pass
kernel is specialized on the dtypes, on the hidden size rounded up to a power of two, and on whether there are more
tokens than SMs. The multi-pass kernel is specialized on the prefix's dtype and, from 16 blocks on, on their number
rounded to a power of two. All else is a run-time value: the sizes, the strides, the epsilons, the number of blocks, and
whether there is a delta, a block write or an output norm.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

import hal
from hal_cuda import platform
from hal_cuda.common.arguments import Int32, Vector, is_aligned, power_of_two, vector
from hal_cuda.common.arrays import Array, array
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.compile import launch
from hal_cuda.compile.specialization import Specialization

MAX_SINGLE_PASS_BYTES = 32 << 10  # per row. Two rows are in shared memory at a time
CHANNELS_PER_WARP = 1024
MAX_GROUPED_WARPS = 8  # with more warps, a thread has too few registers for two groups of blocks
MULTI_PASS_TILE, MULTI_PASS_WARPS = 4096, 8


class Rows(NamedTuple):
    prefix: Array
    delta: Array  # if there is no delta, the prefix stands in for it
    blocks: Array
    out: Array


class Weights(NamedTuple):
    norm: torch.Tensor | Vector
    qk: torch.Tensor | Vector
    output: torch.Tensor | Vector


class Scalars(NamedTuple):
    size: Int32
    num_blocks: Int32
    write_index: Int32
    has_delta: Int32
    has_norm: Int32
    inverse_size: float
    eps: float
    output_eps: float


def _rows(call: hal.AttnResCall) -> Rows:
    return Rows(*map(array, (call.prefix, call.prefix if call.delta is None else call.delta, call.blocks, call.out)))


def _single_pass_weights(call: hal.AttnResCall) -> Weights:
    output = call.qk_weight if call.output_norm_weight is None else call.output_norm_weight
    return Weights(call.norm_weight, call.qk_weight, output)


def _multi_pass_weights(call: hal.AttnResCall) -> Weights:
    return Weights(*map(vector, (call.norm_weight, call.qk_weight, call.output_norm_weight)))


def _scalars(call: hal.AttnResCall) -> Scalars:
    size, flags = call.prefix.shape[1], (call.delta is not None, call.output_norm_weight is not None)
    integers = map(Int32, (size, call.num_blocks, call.block_write_idx, *flags))
    return Scalars._make([*integers, 1 / size, call.eps, call.output_norm_eps])


def _fits_single_pass(call: hal.AttnResCall) -> bool:
    """Return whether the fast, single-pass kernel can take the call.

    It needs contiguous rows of at most 32 KiB that are aligned to 16 bytes, with D a multiple of 8. The weights must be
    aligned too, and have one dtype, so that a mix of dtypes compiles no kernel of its own.
    """
    weights = [weight for weight in (call.norm_weight, call.qk_weight, call.output_norm_weight) if weight is not None]
    size, aligned = call.prefix.shape[1], is_aligned(*(part.start for part in _rows(call)), *weights)
    fits = size % 8 == 0 and size * call.prefix.itemsize <= MAX_SINGLE_PASS_BYTES
    return fits and aligned and len({weight.dtype for weight in weights}) == 1


def specialization(call: hal.AttnResCall, gpu: platform.Gpu) -> Specialization:
    from hal_cuda.residual.triton_multi_pass import attn_res_multi_pass
    from hal_cuda.residual.triton_single_pass import attn_res_single_pass

    if not _fits_single_pass(call):
        sources = power_of_two(call.num_blocks + 1, 16)
        constants = {"SOURCES": sources, "WIDTH": max(1, MULTI_PASS_TILE // sources)}
        arguments = _rows(call), _multi_pass_weights(call), _scalars(call)
        return Specialization.of(attn_res_multi_pass, arguments, constants, MULTI_PASS_WARPS)
    tokens, size = call.prefix.shape
    width = power_of_two(size, CHANNELS_PER_WARP)
    warps = max(4, width // CHANNELS_PER_WARP)
    is_few = tokens <= gpu.multiprocessors and not call.batch_invariant  # the two kernels round differently
    group = 2 if is_few and warps <= MAX_GROUPED_WARPS else 1
    constants = {"WIDTH": width, "GROUP": group, "OVERLAP": gpu.overlaps_launches}
    return Specialization.of(
        attn_res_single_pass, (_rows(call), _single_pass_weights(call), _scalars(call)), constants, warps
    )


@triton_kernel("attn_res", options=("delta", "block_write", "output_norm"))
def attn_res(call: hal.AttnResCall) -> Callable[[hal.AttnResCall], None]:
    run = launch.launcher(specialization(call, platform.gpu(call.device)), call.device)
    grid, scalars = (len(call.prefix), 1, 1), _scalars(call)
    weights = _single_pass_weights if _fits_single_pass(call) else _multi_pass_weights
    return lambda call: run(grid, _rows(call), weights(call), scalars)
