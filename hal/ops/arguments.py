"""Checks of single arguments, shared by the operations. They are on the hot path, so success comes first."""

import numbers
from typing import Any, TypeAlias

import torch

from hal.errors import InvalidInput

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INDICES = (torch.int32, torch.int64)
INT32_MAX = 2**31 - 1

Layout: TypeAlias = tuple[torch.Size, tuple[int, ...], torch.dtype, int]
"""A tensor's shape, strides, dtype and misalignment: its share of a call's signature."""


def layout(name: str, tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device | None) -> Layout:
    """Check that `tensor` is one, of an allowed dtype and on `device` if that is given, and describe it."""
    if not isinstance(tensor, torch.Tensor):
        raise InvalidInput(f"{name} must be a tensor, got {type(tensor).__name__}")
    dtype = tensor.dtype
    if dtype not in dtypes:
        raise InvalidInput(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {dtype}")
    if device is not None and tensor.device != device:
        raise InvalidInput(f"{name} must be on {device} like the other tensors, got {tensor.device}")
    try:
        return tensor.shape, tensor.stride(), dtype, tensor.data_ptr() & 127
    except RuntimeError as error:
        raise InvalidInput(f"{name} must be a dense tensor with storage: {error}") from None


def output_layout(
    name: str, tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Layout:
    """As `layout`, for a tensor that the call writes."""
    described = layout(name, tensor, (dtype,), device)
    if described[0] != shape:
        raise InvalidInput(f"{name} must have shape {list(shape)}, got {list(described[0])}")
    if not tensor.is_contiguous() and _overlaps(shape, described[1]):
        raise InvalidInput(f"{name} must not overlap itself, got strides {described[1]} for shape {list(shape)}")
    return described


def _overlaps(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def integer(name: str, value: Any, least: int) -> int:
    """`value` as a plain int that fits 32 bits. A tensor is refused, as reading it would sync."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise InvalidInput(f"{name} must be an int, got {type(value).__name__}")
        value = int(value)
    if not least <= value <= INT32_MAX:
        raise InvalidInput(f"{name} must be at least {least} and below 2^31, got {value}")
    return value  # type: ignore[no-any-return]
