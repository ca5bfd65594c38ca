"""The host function of a CuTe DSL kernel that a `BoundKernel` launches: compiling it, and reading its arguments."""

from typing import Any

from cutlass import AddressSpace, Float32, Int32, Int64, cute
from cutlass.cute.runtime import make_fake_stream

from hal_cuda.common.arguments import leaves
from hal_cuda.compile import driver


def compile_for_sm90(launch: Any, key: object) -> driver.Submit:
    """Compile a host function of a key, a table of arguments, a stream and a grid. This needs no GPU."""
    stream, grid, options = make_fake_stream(), (Int32(1), Int32(1), Int32(1)), "--enable-tvm-ffi --gpu-arch sm_90a"
    compiled: driver.Submit = cute.compile(launch, key, Int64(0), stream, *grid, options=options)
    return compiled


def read_arguments(types: Any, table: Int64) -> tuple[cute.Numeric, ...]:
    """Load the leaves of the arguments from a `BoundKernel`'s table. Passing each from Python takes microseconds."""
    kinds = [{"i32": Int32, "fp32": Float32}.get(name, Int64) for name in leaves(types, [])]
    return tuple(_load(kind, _load(Int64, table + 8 * index)) for index, kind in enumerate(kinds))


def _load(kind: type[cute.Numeric], address: Int64) -> cute.Numeric:
    return kind(cute.make_tensor(cute.make_ptr(kind, address, AddressSpace.generic), 1)[0])
