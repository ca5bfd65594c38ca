"""The arguments of a kernel that is compiled for their types alone.

They are nested tuples of scalars and tensors. An int is an int64 unless it is an `Int32`, and alignment is a constant
that a kernel asks for by name. A `Variable` stands for a value that each launch supplies.
"""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch

VECTOR_BYTES = 16
ELEMENTS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
ELEMENTS |= {torch.uint8: "u8", torch.int8: "i8", torch.int32: "i32", torch.int64: "i64"}
KINDS = {torch.int32: 1, torch.int64: 2, torch.float32: 3, torch.bfloat16: 4, torch.float16: 5}

Word: TypeAlias = Any
"""A 32-bit integer in device code: an `Int32` of the CuTe DSL, or a Triton tensor."""


class Int32(int):
    """An argument that a kernel takes in 32 bits."""


@dataclasses.dataclass(frozen=True)
class Variable:
    """An argument that changes between launches. The others are written once, when a kernel is bound."""

    name: str
    type: str  # Triton's name for it
    is_field: bool = False  # it is the address of the tensor that `name` leads to in the call's record


def int32(name: str) -> Any:
    return Variable(name, "i32")


def int64(name: str) -> Any:
    return Variable(name, "i64")


def pointer_to(name: str, dtype: torch.dtype, is_field: bool = False) -> Any:
    """FP8 travels as bytes, since Triton has no such type before sm89."""
    return Variable(name, "*u8" if dtype == torch.float8_e4m3fn else f"*{ELEMENTS[dtype]}", is_field)


class Field(NamedTuple):
    """A field of a call's record: its path, such as "cache.k", and its value in one call."""

    path: str
    value: Any

    @property
    def pointer(self) -> Any:
        return pointer_to(self.path, self.value.dtype, is_field=True)

    @property
    def address(self) -> Any:
        """An untyped pointer, which is 0 if the field holds no tensor."""
        return Variable(self.path, "i64", is_field=True) if isinstance(self.value, torch.Tensor) else 0


def field(call: object, path: str) -> Field:
    return Field(path, operator.attrgetter(path)(call))


class Vector(NamedTuple):
    """A small tensor of one axis, or none. Its type is a run-time value, so that it causes no compilation."""

    address: int
    stride: int  # in bytes
    kind: Int32  # from KINDS, or 0 if there is none


def vector(values: torch.Tensor | None) -> Vector:
    """Describe a tensor. One with a single element serves every index."""
    if values is None:
        return Vector(0, 0, Int32(0))
    stride = values.stride(0) * values.itemsize if values.numel() > 1 else 0
    return Vector(values.data_ptr(), stride, Int32(KINDS[values.dtype]))


def vector_of(values: Field, broadcast: bool = False) -> Vector:
    """Describe a field, which is absent unless it holds a tensor. With `broadcast`, one element serves every index."""
    if not isinstance(tensor := values.value, torch.Tensor):
        return vector(None)
    stride = 0 if broadcast and tensor.numel() == 1 else tensor.stride(0) * tensor.itemsize
    return Vector(values.address, stride, Int32(KINDS[tensor.dtype]))


def scratch_vector(name: str) -> Vector:
    """Describe a scratch buffer of int32."""
    return Vector(int64(name), 4, Int32(KINDS[torch.int32]))


class Divisor(NamedTuple):
    """A divisor for device code: `n // value` is `(n * magic) >> (31 + bits)` for every n from 0 to 2^31 - 1."""

    value: Int32
    magic: int
    bits: int


def divisor(value: int) -> Divisor:
    bits = (value - 1).bit_length()
    return Divisor(Int32(value), -(-(1 << 31 + bits) // value), bits)


def power_of_two(size: int, least: int = 1) -> int:
    """Return the smallest power of two that is at least `size` and `least`."""
    return max(least, 1 << (size - 1).bit_length())


def is_aligned(*tensors: torch.Tensor) -> bool:
    """Return whether every row along the last axis is contiguous and starts at a multiple of 16 bytes."""
    for tensor in tensors:
        offsets = [tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:-1])]
        if tensor.stride(-1) != 1 or any(offset % VECTOR_BYTES for offset in offsets):
            return False
    return True


_SCALARS: dict[type, str] = {int: "i64", Int32: "i32", float: "fp32"}


def types_of(argument: object) -> Any:
    """Return Triton's name for the type of each leaf, in the same nested tuples."""
    if isinstance(argument, Variable):
        return argument.type
    if isinstance(argument, tuple):
        kind = type(argument) if hasattr(argument, "_fields") else tuple  # a `torch.Size` holds only ints
        return tuple.__new__(kind, [_SCALARS.get(type(part)) or types_of(part) for part in argument])
    if isinstance(argument, torch.Tensor):
        return "*" + ELEMENTS[argument.dtype]
    return "fp32" if isinstance(argument, float) else "i32" if isinstance(argument, Int32) else "i64"


def leaves(tree: tuple[Any, ...], found: list[Any]) -> list[Any]:
    """Append the leaves of nested tuples to `found`, with each tensor as its address, and return that list."""
    for part in tree:
        if type(part) in _SCALARS:
            found.append(part)
        elif isinstance(part, tuple):
            leaves(part, found)
        else:
            found.append(part.data_ptr() if isinstance(part, torch.Tensor) else part)
    return found


def rebuilt(types: Any, values: Iterator[Any]) -> Any:
    """Undo `leaves`: return the values in the nested tuples of `types`."""
    if isinstance(types, tuple):
        return tuple.__new__(type(types), [rebuilt(part, values) for part in types])
    return next(values)
