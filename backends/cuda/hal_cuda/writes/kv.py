"""`triton`: `write_kv` in one launch. `triton_write` has the device code."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

import hal
from hal_cuda import platform
from hal_cuda.jit import launch

ROWS, WIDTH = 8, 128


class Half(NamedTuple):
    """The keys, or the values."""

    new: torch.Tensor
    new_strides: tuple[int, ...]
    cache: torch.Tensor  # as bytes if it is FP8, which Triton has no type for on sm80
    cache_strides: tuple[int, ...]
    size: int
    scales: launch.Vector
    scale: float  # where there are no `scales`


def _half(new: torch.Tensor, cache: torch.Tensor, scale: torch.Tensor | float | None) -> Half:
    if scale is not None:
        cache = cache.view(torch.uint8)
    scales, number = (scale, 1.0) if isinstance(scale, torch.Tensor) else (None, float(scale or 1))
    return Half(new, new.stride(), cache, cache.stride(), new.shape[-1], launch.vector(scales), number)


def _arguments(call: hal.WriteKVCall) -> tuple[object, ...]:
    cache = call.cache
    halves = map(_half, (call.k, call.v), cache.paged(), (cache.k_scale, cache.v_scale))
    return *halves, launch.vector(call.slots), call.slots.shape[0], cache.kv_heads, cache.pages, cache.page_size


def specialization(call: hal.WriteKVCall) -> launch.Specialization:
    from hal_cuda.writes.triton_kv import write_rows

    tensors = call.k, call.v, call.cache.k, call.cache.v
    aligned = launch.is_aligned(*tensors) and all(tensor.shape[-1] % 8 == 0 for tensor in tensors)
    return launch.Specialization.of(write_rows, _arguments(call), {"ROWS": ROWS, "WIDTH": WIDTH, "ALIGNED": aligned})


@hal.kernel(
    "write_kv",
    backend="cuda",
    name="triton",
    options=("unpaged", "fp8"),
    requires=platform.needs_triton,
    specializes=True,
    graph_safe=True,
)
def write_kv(call: hal.WriteKVCall) -> Callable[[hal.WriteKVCall], None]:
    run = launch.launcher(specialization(call), call.device)
    rows, columns = len(call.slots) * call.cache.kv_heads, max(call.k.shape[-1], call.v.shape[-1])
    grid = math.ceil(rows / ROWS), math.ceil(columns / WIDTH), 1
    return lambda call: run(grid, *_arguments(call))
