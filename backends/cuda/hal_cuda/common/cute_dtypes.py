"""Conversion between fp32 and a kernel's 16-bit dtype, or one that is known only at run time."""

from typing import Protocol

import cutlass
import torch
from cutlass import Boolean, Float32, Int32, Int64, cute
from quack.cute_dsl_utils import torch2cute_dtype_map

from hal_cuda.common.arguments import KINDS
from hal_cuda.common.cute_memory import load_or, load_part_or
from hal_cuda.common.ptx import where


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
    return _unpack_fp16(word)


def _unpack_fp16(word: Int32) -> tuple[Float32, Float32]:
    code = "{ .reg .b16 a, b; mov.b32 { a, b }, {$r0}; cvt.f32.f16 {$w0}, a; cvt.f32.f16 {$w1}, b; }"
    low, high = cute.arch.inline_ptx(code, write_only_types=[Float32] * 2, read_only_args=[word])
    return low, high


def read_float(address: Int64, kind: Int32, wanted: Boolean) -> Float32:
    """Load a float of one of the `KINDS`, without a branch. Return 0 if the kind is 0, or unless it is `wanted`."""
    is_fp32, is_bf16, is_fp16 = (kind == KINDS[dtype] for dtype in (torch.float32, torch.bfloat16, torch.float16))
    word, half = load_or(0, wanted & is_fp32, address)[0], load_part_or(0, wanted & (is_bf16 | is_fp16), address, 16)
    return where(is_fp16, _unpack_fp16(half)[0], (word | half << 16).bitcast(Float32))
