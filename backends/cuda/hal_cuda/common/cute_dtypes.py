"""Conversion between fp32 and a kernel's 16-bit dtype."""

from typing import Protocol

import cutlass
import torch
from cutlass import Float32, Int32, cute
from quack.cute_dsl_utils import torch2cute_dtype_map


class Typed(Protocol):
    """A kernel's config."""

    @property
    def dtype(self) -> torch.dtype: ...


def element(config: Typed) -> type[cute.Numeric]:
    """Return the DSL's type for the config's dtype."""
    kind: type[cute.Numeric] = torch2cute_dtype_map[config.dtype]
    return kind


def pack(low: Float32, high: Float32, config: Typed) -> Int32:
    """Round two floats to the config's dtype, and pack them into one word."""
    kind = "bf16x2" if element(config) == cutlass.BFloat16 else "f16x2"
    code = f"cvt.rn.{kind}.f32 {{$w0}}, {{$r1}}, {{$r0}};"
    return cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[low, high])


def unpack(word: Int32, config: Typed) -> tuple[Float32, Float32]:
    """Undo `pack`."""
    if element(config) == cutlass.BFloat16:
        return (word << 16).bitcast(Float32), (word & -(1 << 16)).bitcast(Float32)
    code = "{ .reg .b16 a, b; mov.b32 { a, b }, {$r0}; cvt.f32.f16 {$w0}, a; cvt.f32.f16 {$w1}, b; }"
    low, high = cute.arch.inline_ptx(code, write_only_types=[Float32] * 2, read_only_args=[word])
    return low, high
