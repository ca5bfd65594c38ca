"""Loads and stores by raw address: an `Int32` is one in shared memory, and an `Int64` one in global memory."""

from collections.abc import Sequence

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from hal_cuda.common.cute_block import lane, thread


def shared(offset: Int32 | int) -> Int32:
    """Return the address of a byte offset in dynamic shared memory."""
    return Int32(cute.arch.get_dyn_smem(Int32, alignment=1024).toint()) + offset


def mul_wide(index: Int32, stride: Int32 | Int64) -> Int64:
    """Return the 64-bit product in one instruction. Both factors must fit 32 bits, unsigned."""
    return cute.arch.inline_ptx(
        "mul.wide.u32 {$w0}, {$r0}, {$r1};", write_only_types=[Int64], read_only_args=[Uint32(index), Uint32(stride)]
    )


def _operands(kind: str, count: int, first: int = 0) -> str:
    names = ", ".join(f"{{${kind}{first + i}}}" for i in range(count))
    return names if count == 1 else f"{{ {names} }}"


def _access(address: Int32 | Int64, words: int) -> str:
    return ("shared" if isinstance(address, Int32) else "global") + (f".v{words}" if words > 1 else "") + ".b32"


def _as_list(results: Int32 | tuple[Int32, ...]) -> list[Int32]:
    return list(results) if isinstance(results, tuple) else [results]


def load(address: Int32 | Int64, words: int = 1) -> list[Int32]:
    code = f"ld.{_access(address, words)} {_operands('w', words)}, [{{$r0}}];"
    return _as_list(cute.arch.inline_ptx(code, write_only_types=[Int32] * words, read_only_args=[address]))


def load_or(default: Int32 | int, wanted: Boolean, address: Int64, words: int = 1) -> list[Int32]:
    """Load if `wanted`, or else return `default`. It has no branch, so nothing waits until the words are used."""
    code = "".join(f"mov.b32 {{$w{i}}}, {{$r2}};" for i in range(words))
    code += f"@wanted ld.{_access(address, words)} {_operands('w', words)}, [from];"
    start = ".reg .pred wanted; .reg .b64 from; mov.b64 from, {$r0}; setp.ne.b32 wanted, {$r1}, 0;"
    arguments = [address, Int32(wanted), Int32(default)]
    return _as_list(
        cute.arch.inline_ptx(f"{{ {start}{code} }}", write_only_types=[Int32] * words, read_only_args=arguments)
    )


def load_part_or(default: int, wanted: Boolean, address: Int64, bits: int) -> Int32:
    """Do what `load_or` does, for 8 or 16 unsigned bits."""
    start = ".reg .pred wanted; .reg .b64 from; mov.b64 from, {$r0}; setp.ne.b32 wanted, {$r1}, 0;"
    code = f"{{ {start} mov.b32 {{$w0}}, {default}; @wanted ld.global.u{bits} {{$w0}}, [from]; }}"
    return cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[address, Int32(wanted)])


def run_if(wanted: Boolean | None, code: str, *operands: cute.Numeric) -> None:
    """Run PTX under a predicate. The DSL's own `predicate` writes bad PTX for one that turns out to be a constant."""
    if wanted is not None:
        code = f"{{ .reg .pred wanted; setp.ne.b32 wanted, {{$r{len(operands)}}}, 0; @wanted {code} }}"
        operands = *operands, Int32(wanted)
    cute.arch.inline_ptx(code, read_only_args=list(operands))


def store(address: Int32 | Int64, words: Sequence[cute.Numeric], wanted: Boolean | None = None) -> None:
    values = [Int32(word) if isinstance(word, int) else word.bitcast(Int32) for word in words]
    code = f"st.{_access(address, len(words))} [{{$r0}}], {_operands('r', len(words), 1)};"
    run_if(wanted, code, address, *values)


def reserve_local(floats: int) -> Int64:
    """Return the address of this thread's own array in local memory. A tensor of the DSL would stay in registers."""
    code = f"{{ .local .align 8 .b8 array[{4 * floats}]; mov.u64 {{$w0}}, array; }}"
    return cute.arch.inline_ptx(code, write_only_types=[Int64])


def load_local(address: Int64, floats: int) -> list[Float32]:
    code = f"ld.local.v{floats}.f32 {_operands('w', floats)}, [{{$r0}}];"
    return list(cute.arch.inline_ptx(code, write_only_types=[Float32] * floats, read_only_args=[address]))


def store_local(address: Int64, values: Sequence[Float32]) -> None:
    code = f"st.local.v{len(values)}.f32 [{{$r0}}], {_operands('r', len(values), 1)};"
    cute.arch.inline_ptx(code, read_only_args=[address, *values])


def store_half(address: Int64, word: Int32, wanted: Boolean) -> None:
    """Store the low 16 bits of `word`."""
    run_if(wanted, "st.global.b16 [{$r0}], {$r1};", address, word)


def store_fragment(address: Int32, words: Sequence[Int32], transposed: bool = False) -> None:
    """Store four 8x8 matrices with `stmatrix`. Each lane gives the address of one row."""
    code = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 [{{$r0}}], {_operands('r', 4, 1)};"
    cute.arch.inline_ptx(code, read_only_args=[address, *words])


def load_fragment(address: Int32, transposed: bool = False) -> list[Int32]:
    """Load four 8x8 matrices, such as an A fragment, with `ldmatrix`. Each lane gives the address of one row."""
    code = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {_operands('w', 4)}, [{{$r0}}];"
    return list(cute.arch.inline_ptx(code, write_only_types=[Int32] * 4, read_only_args=[address]))


def swizzled(row: Int32, piece: Int32 | int) -> Int32:
    """Return the byte offset of one of a row's eight 16-byte pieces, under the 128-byte swizzle."""
    return row * 128 + ((row & 7) ^ piece) * 16


def shuffle(value: Int32 | Int64, source: Int32 | int) -> Int32 | Int64:
    return cute.arch.shuffle_sync(value, source)


def uniform(value: Int32) -> Int32:
    """Return lane 0's value. What is computed from it can stay in uniform registers, as WGMMA and TMA want."""
    return cute.arch.make_warp_uniform(value)


def uniform_warp() -> Int32:
    """Return this warp's index in its CTA, in a uniform register."""
    return uniform(thread()) >> 5


def lane_in_quad() -> Int32:
    """Return this thread's index among the four that hold one row of an MMA accumulator."""
    return lane() & 3
