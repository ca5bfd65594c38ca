"""Reads a kernel's arguments in the host function that the CuTe DSL compiles."""

from typing import Any

from cutlass import AddressSpace, Float32, Int32, Int64, cute

from hal_cuda.common.arguments import leaves


def read_arguments(types: Any, table: Int64) -> tuple[cute.Numeric, ...]:
    """Load the leaves of the arguments from a `BoundKernel`'s table. Passing each from Python takes microseconds."""
    kinds = [{"i32": Int32, "fp32": Float32}.get(name, Int64) for name in leaves(types, [])]
    return tuple(_load(kind, _load(Int64, table + 8 * index)) for index, kind in enumerate(kinds))


def _load(kind: type[cute.Numeric], address: Int64) -> cute.Numeric:
    return kind(cute.make_tensor(cute.make_ptr(kind, address, AddressSpace.generic), 1)[0])
