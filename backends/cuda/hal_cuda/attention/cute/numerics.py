"""Scalar arithmetic of the base-2 softmax, and conversion to the 16-bit dtype."""

import math

import cutlass
from cutlass import Float32, Int32, cute
from quack.cute_dsl_utils import torch2cute_dtype_map

from hal_cuda.attention.cute.config import CuteConfig
from hal_cuda.common.ptx import where

LOG2_E = math.log2(math.e)
NEG_INF = -math.inf


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def finite(row_max: Float32) -> Float32:
    """Return what to subtract from the scores: the row max, or 0 if that is -inf, which would give NaN."""
    return where(row_max == NEG_INF, Float32(0), row_max)


def magnitude(scale: Float32) -> Float32:
    """Return the absolute value of a scale of the scores, but never 0, which would turn a masked -inf into NaN."""
    return cute.arch.fmax(cute.math.absf(scale), 2.0**-126, nan=True)


def element(config: CuteConfig) -> type[cute.Numeric]:
    """Return the DSL's type for the config's dtype."""
    kind: type[cute.Numeric] = torch2cute_dtype_map[config.dtype]
    return kind


def pack(low: Float32, high: Float32, config: CuteConfig) -> Int32:
    """Round two floats to the config's dtype, and pack them into one word."""
    kind = "bf16x2" if element(config) == cutlass.BFloat16 else "f16x2"
    code = f"cvt.rn.{kind}.f32 {{$w0}}, {{$r1}}, {{$r0}};"
    return cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[low, high])


def unpack(word: Int32, config: CuteConfig) -> tuple[Float32, Float32]:
    """Undo `pack`."""
    if element(config) == cutlass.BFloat16:
        return (word << 16).bitcast(Float32), (word & -(1 << 16)).bitcast(Float32)
    code = "{ .reg .b16 a, b; mov.b32 { a, b }, {$r0}; cvt.f32.f16 {$w0}, a; cvt.f32.f16 {$w1}, b; }"
    low, high = cute.arch.inline_ptx(code, write_only_types=[Float32] * 2, read_only_args=[word])
    return low, high
