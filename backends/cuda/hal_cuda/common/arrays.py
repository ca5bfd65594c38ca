"""Tensors of several axes as the arguments of a Triton kernel."""

from typing import NamedTuple

import torch

from hal_cuda.common.arguments import KINDS, Field, Int32


class Array(NamedTuple):
    start: torch.Tensor
    strides: tuple[int, ...]


def array(tensor: torch.Tensor) -> Array:
    return Array(pointer(tensor), tensor.stride())


def pointer(tensor: torch.Tensor) -> torch.Tensor:
    """FP8 travels as bytes, since Triton has no such type before sm89."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


class Matrix(NamedTuple):
    """Like an `arguments.Vector`, with two axes."""

    start: int
    strides: tuple[int, int]  # in bytes
    kind: Int32


def matrix(tensor: torch.Tensor | None) -> Matrix:
    if tensor is None:
        return Matrix(0, (0, 0), Int32(0))
    strides = tensor.stride(0) * tensor.itemsize, tensor.stride(1) * tensor.itemsize
    return Matrix(tensor.data_ptr(), strides, Int32(KINDS[tensor.dtype]))


def array_of(values: Field) -> Array:
    return Array(values.pointer, values.value.stride())


def matrix_of(values: Field) -> Matrix:
    """Describe a field, which is absent unless it holds a tensor."""
    return matrix(values.value)._replace(start=values.address)
