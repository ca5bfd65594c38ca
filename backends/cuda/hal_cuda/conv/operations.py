"""The `triton` kernels of `chunked_conv` and `recurrent_conv`, each one launch. `triton_conv` has the device code.

They are specialized on the dtypes of `x` and the state, on W, on whether the call is dense, and on whether the state
has rows for drafts. All else is a run-time value: the counts, the strides, the activation, which optional arguments
are given, and the other dtypes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import hal
from hal_cuda import platform
from hal_cuda.common import state_slots
from hal_cuda.common.arguments import Divisor, Int32, Vector, divisor, field, int32, is_aligned, vector_of
from hal_cuda.common.arrays import Array, Matrix, array_of, matrix_of
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.compile import launch
from hal_cuda.compile.binding import Binder, Plan, Planner, Stage

# The channels of a program, which is one warp. A prefill has fewer, which leaves it registers for more tokens.
PREFILL_CHANNELS, DECODE_CHANNELS = 128, 256
PREFILL_TOKENS, DECODE_TOKENS = 16, 4  # the most that a warp loads at a time
LONGEST_SPAN = 32  # a span reads W - 1 rows that another has read too
WARPS_PER_SM = 32  # spans are shortened until there are this many


class Tensors(NamedTuple):
    x: Array
    state: Array
    out: Array
    weight: Matrix
    bias: Vector
    has_silu: Int32
    channels: Int32
    tiles: Divisor  # of channels


class Convolution:
    """Plans the calls of one layout. `own` are the arguments that only `function` has."""

    def __init__(self, call: Any, function: Any, own: tuple[Any, ...], tokens: int, tile: int) -> None:
        (channels, width), self.gpu = call.weight.shape, platform.gpu(call.device)
        self.tiles = math.ceil(channels / tile)
        x, state, out = (array_of(field(call, name)) for name in ("x", "state", "out"))
        parameters = matrix_of(field(call, "weight")), vector_of(field(call, "bias")), Int32(call.activation == "silu")
        tensors = Tensors(x, state, out, *parameters, Int32(channels), divisor(self.tiles))
        arguments = tensors, state_slots.slots_of(call), *own
        constants = {"WIDTH": width, "CHANNELS": tile, "TOKENS": tokens, "DENSE": _is_dense(call)}
        constants["OVERLAP"] = self.gpu.overlaps_launches
        self._binder = Binder(call.device, arguments)
        self._kernel = launch.bind(self._binder, function, arguments, constants, warps=1)

    def plan(self, call: Any, spans: int, **sizes: int) -> Callable[[Any], None]:
        launches = [self._kernel.at((spans * self.tiles, 1, 1), state_slots.counts(call) | sizes)]
        return Plan(self._binder, Stage(launches, {})).run


def _is_dense(call: Any) -> bool:
    """Return whether the fast kernel, with vector loads, can take the call."""
    (channels, width), is_packed = call.weight.shape, call.weight.data_ptr() % 16 == 0
    is_packed = is_packed and call.weight.stride() == (width, 1)
    return bool(channels % 8 == 0 and is_packed and is_aligned(call.x, call.state, call.out))


@triton_kernel("chunked_conv", options=("bias", "activation", "initial_indices", "checkpoints"), any_size=True)
def chunked_conv(call: hal.ChunkedConvCall) -> Planner[hal.ChunkedConvCall]:
    from hal_cuda.conv.triton_conv import conv_prefill

    convolution = Convolution(call, conv_prefill, (int32("length"),), PREFILL_TOKENS, PREFILL_CHANNELS)
    shortest = call.weight.shape[1] - 1  # so that only a sequence's first span reads its history

    def plan(call: hal.ChunkedConvCall) -> Callable[[hal.ChunkedConvCall], None]:
        share = len(call.x) * convolution.tiles // (WARPS_PER_SM * convolution.gpu.multiprocessors)
        length = math.ceil(max(shortest, min(share, LONGEST_SPAN)) / PREFILL_TOKENS) * PREFILL_TOKENS
        spans = len(call.state_indices) + state_slots.later_spans(len(call.x), length)
        return convolution.plan(call, spans, length=length)

    return plan


@triton_kernel("recurrent_conv", options=("bias", "activation", "cu_seqlens", "num_accepted_tokens"), any_size=True)
def recurrent_conv(call: hal.RecurrentConvCall) -> Planner[hal.RecurrentConvCall]:
    from hal_cuda.conv.triton_conv import conv_step

    own = vector_of(field(call, "num_accepted_tokens")), Int32(call.steps)
    convolution = Convolution(call, conv_step, own, 1 if call.steps == 1 else DECODE_TOKENS, DECODE_CHANNELS)
    return lambda call: convolution.plan(call, len(call.state_indices))
