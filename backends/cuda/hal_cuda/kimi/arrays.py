"""Tensors as the arguments of a kernel."""

from typing import NamedTuple

import torch

from hal_cuda.jit import launch


class Array(NamedTuple):
    start: torch.Tensor
    strides: tuple[int, ...]


def array(tensor: torch.Tensor) -> Array:
    return Array(tensor, tensor.stride())


class Matrix(NamedTuple):
    """As a `launch.Vector`, with two axes."""

    start: int
    strides: tuple[int, int]  # in bytes
    kind: launch.Int32


def matrix(tensor: torch.Tensor | None) -> Matrix:
    if tensor is None:
        return Matrix(0, (0, 0), launch.Int32(0))
    strides = tensor.stride(0) * tensor.itemsize, tensor.stride(1) * tensor.itemsize
    return Matrix(tensor.data_ptr(), strides, launch.Int32(launch.KINDS[tensor.dtype]))


def power_of_two(size: int, least: int) -> int:
    """The smallest that holds `size`."""
    return max(least, 1 << (size - 1).bit_length())
