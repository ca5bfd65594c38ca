"""Single instructions that the DSL lacks, or spells at length. Memory is seen as 32-bit words."""

import math
from collections.abc import Sequence

from cutlass import Boolean, Float32, Int32, Uint32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, vector
from cutlass.cutlass_dsl import select_

LOG2_E = math.log2(math.e)  # turns a natural exponent into one for `exp2`


def size(tensor: cute.Tensor, axis: int) -> Int32:
    """Return a tensor's extent as an ordinary value. Straight from `shape` it stays signed, even as a `Uint32`."""
    return Int32(arith.addi(Int32(tensor.shape[axis]).ir_value(), Int32(0).ir_value()))


def where(condition: Boolean, yes: cute.Numeric, no: cute.Numeric | float) -> cute.Numeric:
    """Return `yes` or `no`, in the type of `yes`, without a branch."""
    kind = type(yes)
    return kind(select_(condition, yes, kind(no)))


def minimum(a: cute.Numeric, b: cute.Numeric | int) -> cute.Numeric:
    return where(a < type(a)(b), a, b)


def maximum(a: cute.Numeric, b: cute.Numeric | int) -> cute.Numeric:
    return where(a > type(a)(b), a, b)


def below(a: Int32, b: Int32) -> Boolean:
    """Return `a < b` unsigned, so that a negative `a` is past every bound."""
    return Uint32(a) < Uint32(b)


def quotient(a: Int32, b: Int32 | int) -> Int32:
    """Return `a // b` by unsigned division, which is faster than signed."""
    return Int32(Uint32(a) // Uint32(b))


def ceil_div(a: Int32, b: int) -> Int32:
    """Return `a / b` rounded up. It is unsigned, which makes it a shift if `b` is a power of two."""
    return quotient(a + (b - 1), b)


def mul_div(a: Int32, b: Int32, divisor: Int32) -> Int32:
    """Return `a * b // divisor` without forming `a * b`. Only the result and `a * divisor` must fit 32 bits."""
    each = quotient(b, divisor)
    return a * each + quotient(a * (b - each * divisor), divisor)


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def quantize(x: Float32, scale: Float32, offset: Float32, most: int) -> Int32:
    """Return `x * scale + offset`, clamped to [0, 1] and spread over the integers up to `most`. NaN gives 0.

    A denormal's bits are an integer, so multiplying by one converts without the slow `cvt`.
    """
    return cute.arch.inline_ptx(
        "{ .reg .f32 unit; fma.rn.sat.f32 unit, {$r0}, {$r1}, {$r2};"
        f"mul.rn.f32 unit, unit, 0f{most:08X}; mov.b32 {{$w0}}, unit; }}",
        write_only_types=[Int32],
        read_only_args=[x, scale, offset],
    )


def small_integer(x: Float32) -> Int32:
    """Convert a whole `x` below 2^24 to an integer, through a denormal as in `quantize`.

    For a larger or negative `x`, or NaN, the result is not `below` 2^24.
    """
    return cute.arch.inline_ptx(
        "{ .reg .f32 tiny; fma.rn.f32 tiny, {$r0}, 0f00000001, 0f00000000; mov.b32 {$w0}, tiny; }",
        write_only_types=[Int32],
        read_only_args=[x],
    )


def mask(flags: Sequence[Boolean]) -> Int32:
    """Return the flags as bits, the first lowest, with one predicated instruction each."""
    bits = Int32(0)
    for i, flag in enumerate(flags):
        bits = cute.arch.inline_ptx(
            "{ .reg .pred set; setp.ne.s32 set, {$r1}, 0; mov.b32 {$w0}, {$r0};"
            f"@set add.s32 {{$w0}}, {{$w0}}, {1 << i}; }}",
            write_only_types=[Int32],
            read_only_args=[bits, Int32(flag)],
        )
    return bits


def load_word(pointer: cute.Pointer) -> Int32:
    return cute.arch.load(pointer, Int32)


def load(pointer: cute.Pointer, count: int) -> list[Int32]:
    """Load two or four words in one access, which must be aligned to its size."""
    words = cute.arch.load(pointer, ir.VectorType.get([count], Int32.mlir_type))
    return [Int32(vector.extract(words, [], [i])) for i in range(count)]


def prefetch(pointer: cute.Pointer) -> None:
    """Prefetch from global memory into L2."""
    cute.arch.inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[pointer.toint()])


def store(pointer: cute.Pointer, words: Sequence[Int32 | int]) -> None:
    """Store one, two or four words in one access."""
    values = [Int32(word).ir_value() for word in words]
    packed = vector.from_elements(ir.VectorType.get([len(values)], Int32.mlir_type), values)
    cute.arch.store(pointer, packed if len(values) > 1 else Int32(words[0]))


def store_apart(pointer: cute.Pointer, words: Sequence[Int32]) -> None:
    """Store to shared memory word by word, so that the words need no adjacent registers."""
    for i, word in enumerate(words):
        cute.arch.inline_ptx(
            f"st.volatile.shared.b32 [{{$r0}} + {4 * i}], {{$r1}};", read_only_args=[Int32(pointer.toint()), word]
        )


def add(pointer: cute.Pointer, value: Int32 | int) -> Int32:
    """Add to a word of shared memory atomically, and return its old value."""
    return cute.arch.atomic_add(pointer, Int32(value), sem="relaxed", scope="cta")
