"""Checks of single arguments, shared by the operations."""

import functools
import math
import numbers
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, cast

import torch
from torch._guards import active_fake_mode
from torch.compiler import is_dynamo_compiling, is_exporting

from hal.errors import InvalidInput

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INDICES = (torch.int32, torch.int64)
FP8 = torch.float8_e4m3fn
INT8 = torch.int8
INT32_MAX = 2**31 - 1

Scale: TypeAlias = float | torch.Tensor
Pair: TypeAlias = tuple[torch.Tensor, torch.Tensor]


def is_tracing() -> bool:
    """Return whether torch.compile or torch.export is reading this call, whose sizes may then be symbols."""
    # Only Dynamo's flag belongs to this thread. The others are also set while another thread compiles.
    return is_dynamo_compiling() or (is_exporting() and active_fake_mode() is not None)


def check_tensor(name: str, tensor: object, dtypes: tuple[torch.dtype, ...], device: torch.device | None) -> None:
    """Check that this is a dense tensor, of an allowed dtype and on `device` if that is given."""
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


def check_instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InvalidInput(f"{name} must be a hal.{kind.__name__}, got {type(value).__name__}")


def check_shape(name: str, tensor: torch.Tensor, *axes: int | str) -> None:
    """Check the shape. An axis that is given by its name may have any size."""
    if len(shape := tensor.shape) == len(axes):
        for index, axis in enumerate(axes):
            if type(axis) is not str and axis != shape[index]:
                break
        else:
            return
    raise InvalidInput(f"{name} must have shape [{', '.join(map(str, axes))}], got {list(shape)}")


def check_writable(name: str, tensor: torch.Tensor) -> None:
    """Check that no two elements share memory. A traced call is checked when it runs, as its strides are symbols."""
    if not is_tracing() and not tensor.is_contiguous() and overlaps(tensor.shape, tensor.stride()):
        raise InvalidInput(f"{name} must not overlap itself, got strides {tensor.stride()} for {list(tensor.shape)}")


def check_outputs(out: Any, wanted: Sequence[tuple[tuple[int, ...], torch.dtype]], device: torch.device) -> None:
    """Check that `out`, if given, has the shape and dtype of the one result, or is a pair with those of the two."""
    if out is None:
        return
    if len(wanted) == 2 and not (isinstance(out, list | tuple) and len(out) == 2):
        raise InvalidInput(f"out must be a pair of tensors, like the result, got {type(out).__name__}")
    named = {"out": out} if len(wanted) == 1 else {"out[0]": out[0], "out[1]": out[1]}
    for (name, tensor), (shape, dtype) in zip(named.items(), wanted, strict=True):
        check_tensor(name, tensor, (dtype,), device)
        check_shape(name, tensor, *shape)
        check_writable(name, tensor)


def check_scale(
    name: str, scale: object, device: torch.device, per_head: int | None = None, positive: bool = False
) -> None:
    """Check that this is a float or a 0-d fp32 tensor, or has a value for each of `per_head` heads if that is given."""
    if isinstance(scale, torch.Tensor):
        check_tensor(name, scale, (torch.float32,), device)
        if scale.shape not in ((), (1,), (per_head,)):
            allowed = "[]" if per_head is None else f"[] or [{per_head}]"
            raise InvalidInput(f"{name} must have shape {allowed}, got {list(scale.shape)}")
    elif real(name, scale) <= 0 and positive:
        raise InvalidInput(f"{name} must be above 0, got {scale}")


def overlaps(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def integer(name: str, value: object, least: int, most: float = INT32_MAX) -> int:
    """Return `value` as a plain int. A tensor is refused, as reading it would sync."""
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral, torch.SymInt)):
        raise InvalidInput(f"{name} must be an int, got {type(value).__name__}")
    number = cast(int, value) if isinstance(value, (int, torch.SymInt)) else int(value)  # `int` would fix a symbol
    if number < least:
        raise InvalidInput(f"{name} must be at least {least}, got {value}")
    if number > most:
        raise InvalidInput(f"{name} must be at most {most}, got {value}")
    return number


def real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not -math.inf < float(value) < math.inf:
        raise InvalidInput(f"{name} must be a finite float, got {value!r}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidInput(f"{name} must be True or False, got {value!r}")
    return value


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InvalidInput(f"{name} must be a path, got {value!r}")
    try:
        return Path(value).expanduser()
    except RuntimeError:
        raise InvalidInput(f"{name} starts with a home folder that does not exist: {str(value)!r}") from None


def reject(name: str, values: torch.Tensor, wrong: torch.Tensor, allowed: str, unit: str | None = None) -> None:
    """Report the first of `values` that is `wrong`. This syncs."""
    if wrong.any():
        index = int(wrong.nonzero()[0])
        subject = f"{name} of {unit} {index}" if unit else f"{name}[{index}]"
        raise InvalidInput(f"{subject} must be {allowed}, got {int(values[index])}")


def key_of(value: Any) -> object:
    """Return an argument's part of the dispatch key: all that validation and the choice of a kernel may depend on."""
    if type(value) is float:
        return float, value
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.data_ptr() & 127
    if isinstance(value, (list, tuple)):
        return tuple(map(key_of, value))
    if hasattr(value, "dispatch_key"):
        return value.dispatch_key()
    return type(value), value  # 1.0 and True equal 1, but are not valid in its place


def states_of(tensors: list[torch.Tensor]) -> list[tuple[torch.Size, tuple[int, ...], torch.dtype, int]]:
    """Return all that `.data =`, `set_` or `transpose_` can change about each tensor. No version counter shows it."""
    return [(tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr()) for tensor in tensors]


def layout_of(value: Any) -> object:
    """Return `key_of(value)` without the sizes that change from step to step."""
    if isinstance(value, torch.Tensor):
        return value.shape[1:], value.stride(), value.dtype, value.device, value.data_ptr() & 127
    if isinstance(value, (list, tuple)):
        return tuple(map(layout_of, value))
    return value.layout_key() if hasattr(value, "layout_key") else value


@functools.lru_cache(1024)
def interned(key: Hashable) -> Hashable:
    """Return a stand-in for a long key that is quick to look up: it keeps its hash, and equal keys share one."""
    return frozenset([key])
