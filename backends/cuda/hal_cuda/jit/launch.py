"""Compiling and launching Triton kernels by the types of their arguments alone.

Triton's own launcher also compiles anew when an int is 1 or a multiple of 16, or a pointer is aligned, which stalls a
server at random. Here an int is an int64 unless marked, and alignment is a constant that a kernel asks for by name.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hal_cuda import platform
from hal_cuda.compiling import units
from hal_cuda.compiling.store import Store
from hal_cuda.jit.cache import TritonUnit

VECTOR_BYTES = 16
ELEMENTS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
ELEMENTS |= {torch.uint8: "u8", torch.int32: "i32", torch.int64: "i64"}
KINDS = {torch.int32: 1, torch.int64: 2, torch.float32: 3, torch.bfloat16: 4, torch.float16: 5}

_interpreter_lock = threading.Lock()  # it keeps the program's id in a global


class Int32(int):
    """An argument that a kernel takes in 32 bits."""


class Vector(NamedTuple):
    """A small tensor of one axis, or none. Its type is a run-time value, so that it causes no compilation."""

    address: int
    stride: int  # in bytes
    kind: Int32  # from KINDS, or 0 if there is none


def vector(values: torch.Tensor | None) -> Vector:
    """A tensor of one element serves every index."""
    if values is None:
        return Vector(0, 0, Int32(0))
    stride = values.stride(0) * values.itemsize if values.numel() > 1 else 0
    return Vector(values.data_ptr(), stride, Int32(KINDS[values.dtype]))


class Divisor(NamedTuple):
    """For `language.divide`: `n // value` is `(n * magic) >> (31 + bits)` for every n from 0 to 2^31 - 1."""

    value: Int32
    magic: int
    bits: int


def divisor(value: int) -> Divisor:
    bits = (value - 1).bit_length()
    return Divisor(Int32(value), -(-(1 << 31 + bits) // value), bits)


def power_of_two(size: int, least: int = 1) -> int:
    """The smallest that holds `size`."""
    return max(least, 1 << (size - 1).bit_length())


def is_aligned(*tensors: torch.Tensor) -> bool:
    """Whether every run along the last axis is contiguous and starts at a multiple of 16 bytes."""
    for tensor in tensors:
        offsets = [tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:-1])]
        if tensor.stride(-1) != 1 or any(offset % VECTOR_BYTES for offset in offsets):
            return False
    return True


class Specialization(NamedTuple):
    """All that a compiled kernel depends on, beside its GPU."""

    function: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int
    registers: int = 0  # the most that a thread may have, or 0 to leave it to the compiler

    @classmethod
    def of(
        cls,
        function: Any,
        arguments: Sequence[object],
        constants: Mapping[str, Any],
        warps: int = 4,
        stages: int = 1,
        registers: int = 0,
    ) -> "Specialization":
        """`function` takes the arguments and then the constants, in this order."""
        return cls(function, tuple(map(types_of, arguments)), tuple(constants.items()), warps, stages, registers)

    def describe(self) -> str:
        constants = (f"{name}={value}" for name, value in self.constants)
        return ", ".join([" ".join(_pointees(self.types)), *constants, f"warps={self.warps}", f"stages={self.stages}"])

    def compile(self, target: object = None) -> Any:
        """For a `GPUTarget`, or else for the current device."""
        import triton

        types = dict(zip(self.function.arg_names, [*self.types, *["constexpr"] * len(self.constants)], strict=True))
        source = triton.compiler.ASTSource(self.function, types, dict(self.constants))
        options = {"num_warps": self.warps, "num_stages": self.stages}
        if ("OVERLAP", True) in self.constants:  # see `language.await_previous_kernel`
            options["launch_pdl"] = True
        if self.registers and not torch.version.hip:
            options["maxnreg"] = self.registers
        return triton.compile(source, target=target, options=options)


_SCALARS: dict[type, str] = {int: "i64", Int32: "i32", float: "fp32"}


def types_of(argument: object) -> Any:
    if isinstance(argument, tuple):
        kind = type(argument) if hasattr(argument, "_fields") else tuple  # a `torch.Size` holds only ints
        return tuple.__new__(kind, [_SCALARS.get(type(part)) or types_of(part) for part in argument])
    if isinstance(argument, torch.Tensor):
        return "*" + ELEMENTS[argument.dtype]
    return "fp32" if isinstance(argument, float) else "i32" if isinstance(argument, Int32) else "i64"


def _pointees(types: Any) -> Iterator[str]:
    for kind in types:
        if isinstance(kind, tuple):
            yield from _pointees(kind)
        elif kind.startswith("*"):
            yield kind[1:]


def launcher(key: Specialization, device: torch.device) -> Callable[..., None]:
    """A function of a grid of three axes and the arguments, which launches on that device's current stream."""
    kind = _Interpreted if platform.interpreting() else TritonUnit
    return units.obtain(kind(key, platform.gpu(device).arch), device)


class _Interpreted(TritonUnit):
    def is_stored(self, disk: Store) -> bool:
        return True

    def load(self, disk: Store, device: torch.device | None) -> units.Launch:
        def interpret(grid: tuple[int, int, int], *arguments: object) -> None:
            with _interpreter_lock:
                self.key.function[grid](*arguments, *(value for _, value in self.key.constants))

        return interpret
