"""Checks of single arguments, shared by the operations."""

import numbers

import torch

from hal.errors import InvalidInput

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INDICES = (torch.int32, torch.int64)
INT32_MAX = 2**31 - 1


def check_tensor(name: str, tensor: object, dtypes: tuple[torch.dtype, ...], device: torch.device | None) -> None:
    """That it is a dense tensor, of an allowed dtype and on `device` if that is given."""
    if not isinstance(tensor, torch.Tensor):
        raise InvalidInput(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise InvalidInput(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise InvalidInput(f"{name} must be on {device} like the other tensors, got {tensor.device}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InvalidInput(
            f"{name} must be a dense tensor, got {'a nested one' if tensor.is_nested else tensor.layout}"
        )


def check_output(
    name: str, tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    """As `check_tensor`, for a tensor that the call writes."""
    check_tensor(name, tensor, (dtype,), device)
    if tensor.shape != shape:
        raise InvalidInput(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if not tensor.is_contiguous() and _overlaps(shape, tensor.stride()):
        raise InvalidInput(f"{name} must not overlap itself, got strides {tensor.stride()} for shape {list(shape)}")


def _overlaps(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def integer(name: str, value: object, least: int, most: float = INT32_MAX) -> int:
    """`value` as a plain int. A tensor is refused, as reading it would sync."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidInput(f"{name} must be an int, got {type(value).__name__}")
    number = value if isinstance(value, int) else int(value)  # `int` would fix a size that torch.compile keeps symbolic
    if number < least:
        raise InvalidInput(f"{name} must be at least {least}, got {value}")
    if number > most:
        raise InvalidInput(f"{name} must be at most {most}, got {value}")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidInput(f"{name} must be True or False, got {value!r}")
    return value


def reject(name: str, values: torch.Tensor, wrong: torch.Tensor, allowed: str) -> None:
    """Report the first of `values` that is `wrong`. This syncs."""
    if wrong.any():
        index = int(wrong.nonzero()[0])
        raise InvalidInput(f"{name}[{index}] must be {allowed}, got {int(values[index])}")
