"""Device functions for any Triton kernel. They also work around the gaps in Triton's interpreter."""

import math
from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hal_cuda import platform

INTERPRETED = tl.constexpr(platform.interpreting())
LOG2_E = tl.constexpr(math.log2(math.e))


def _interpreted_steps(*bounds: Any, **hints: int) -> Iterator[tl.tensor]:
    numbers = [int(bound.handle.data.item() if isinstance(bound, tl.tensor) else bound) for bound in bounds]
    return (tl.full((), number, tl.int32) for number in range(*numbers))


# A loop with run-time bounds. Under numpy 2.4 the interpreter has no `range` for them, and `while` is not pipelined.
steps = _interpreted_steps if platform.interpreting() else tl.range


@triton.jit
def read_index(values: tl.tuple, index: tl.tensor, mask: tl.tensor, default: tl.tensor) -> tl.tensor:
    """Read a `Vector` of ints as int32, keeping the sign. Return `default` outside `mask`, or if there is no vector."""
    value = tl.zeros_like(index) + default
    address = values.address + index.to(tl.uint32).to(tl.int64) * values.stride
    if values.kind == 1:
        value = tl.load(address.to(tl.pointer_type(tl.int32)), mask=mask, other=value)
    elif values.kind == 2:
        wide = tl.load(address.to(tl.pointer_type(tl.int64)), mask=mask, other=value)
        value = tl.minimum(tl.maximum(wide, -1), 2**31 - 1).to(tl.int32)
    return value


@triton.jit
def read_float(values: tl.tuple, index: tl.tensor, default: tl.tensor) -> tl.tensor:
    """Read a `Vector` of floats as fp32. Return `default` if there is no vector."""
    value = tl.zeros_like(index).to(tl.float32) + default
    if values.kind != 0:
        address = values.address + index.to(tl.int64) * values.stride
        if values.kind == 3:
            value = tl.load(address.to(tl.pointer_type(tl.float32)))
        else:
            bits = tl.load(address.to(tl.pointer_type(tl.uint16)))
            brain = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
            value = tl.where(values.kind == 4, brain, bits.to(tl.float16, bitcast=True).to(tl.float32))
    return value


@triton.jit
def nan() -> tl.tensor:
    """Return NaN. A global would fail the check in Triton that each still equals its value at compile time."""
    return tl.full((), float("nan"), tl.float32)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))  # a third of the instructions of `tl.sigmoid`
    return root * root


@triton.jit
def divide(n: tl.tensor, by: tl.tuple) -> tl.tensor:
    """Return `n // by` for an `arguments.Divisor`, in three instructions instead of about twenty."""
    return (tl.umulhi(n.to(tl.uint32) * 2, by.magic.to(tl.uint32)) >> by.bits.to(tl.uint32)).to(tl.int32)


@triton.jit
def own_rows(heads: tl.tuple, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the tokens and heads of the `ROWS` rows of this program on grid axis 0. `heads` is a `Divisor`."""
    program = tl.program_id(0)
    tokens = divide(program, heads)  # in two steps, as the row's index may not fit 32 bits
    rest = (program - tokens * heads.value) * ROWS + tl.arange(0, ROWS)
    more = divide(rest, heads)
    return tokens.to(tl.int64) * ROWS + more, (rest - more * heads.value).to(tl.int64)


@triton.jit
def offset(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Return `index * stride` as an int64, in one instruction. Both must fit 32 bits, unsigned."""
    return index.to(tl.uint32).to(tl.int64) * stride.to(tl.uint32).to(tl.int64)


@triton.jit
def add_offset(start: tl.tensor, index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Return `start + offset(index, stride)` in one instruction. In a loop, LLVM may give `offset` a 64-bit product."""
    if INTERPRETED:
        result = start + offset(index, stride)
    else:
        operands = [index.to(tl.uint32), stride.to(tl.uint32), tl.cast(start, tl.int64)]
        result = tl.inline_asm_elementwise("mad.wide.u32 $0, $1, $2, $3;", "=l,r,r,l", operands, tl.int64, True, 1)
    return result


@triton.jit
def spread(rows: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """Return pointers to the first `WIDTH` elements of each of `rows`. `ALIGNED` is `arguments.is_aligned`."""
    if ALIGNED:
        pointers = tl.multiple_of(rows[:, None] + tl.arange(0, WIDTH)[None, :], [1, 16])
    else:
        pointers = rows[:, None] + tl.arange(0, WIDTH).to(tl.int64)[None, :] * stride
    return pointers


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Convert any float to fp32."""
    if x.dtype == tl.bfloat16:  # by hand, as the interpreter's conversion gets subnormals wrong
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:  # noqa: RET505 (Triton compiles what follows a return)
        return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert fp32 to `dtype`, rounding to the nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter would truncate
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        result = (rounded >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor | None = None) -> tl.tensor:
    """Return `total + a @ b` in fp32. fp32 operands are not rounded to TF32."""
    if INTERPRETED:  # it would multiply the bit patterns of bf16, and in fp32 numpy rounds each row differently
        product = tl.dot(widen(a).to(tl.float64), widen(b).to(tl.float64), out_dtype=tl.float64)
        result = (product if total is None else product + total).to(tl.float32)
    else:
        result = tl.dot(a, b, total, input_precision="ieee" if a.dtype == tl.float32 else None)
    return result


@triton.constexpr_function
def padded(size: int) -> int:
    """Return the power of two, at least 16, that holds `size` channels."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def widen_fp8(bits: tl.tensor, dtype: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Convert the bytes of `float8_e4m3fn` to `dtype`, exactly."""
    if NATIVE:
        half = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # in fp16 the same exponent and mantissa mean a number 256 times smaller, subnormals too
        wide = bits.to(tl.uint16)
        half = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256
        half = tl.where((wide & 0x7F) == 0x7F, float("nan"), half).to(tl.float16)
    return half if dtype == tl.float16 else half.to(tl.float32).to(dtype)


@triton.jit
def await_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Wait for the previous kernel and let the next one launch (PDL). This must come before any access to memory."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
