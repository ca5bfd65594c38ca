"""What the three writers share: a call as parts of a cache, and its one launch. `triton_rows` has the device code."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from hal import FP8_TILE
from hal_cuda import platform
from hal_cuda.common.arguments import Divisor, Field, Int32, Vector, divisor, field, int64, is_aligned, vector_of
from hal_cuda.compile import launch
from hal_cuda.compile.binding import Binder, Plan, Stage

ROWS, WARPS = 8, 2


class Part(NamedTuple):
    """New rows, and the tensor of the cache that they go to."""

    new: torch.Tensor
    new_strides: tuple[int, ...]  # by token, head and channel
    cache: torch.Tensor
    cache_strides: tuple[int, ...]  # by page, token, head and channel
    size: int
    scales: Vector
    scale: float  # where there are no `scales`

    @classmethod
    def of(cls, call: Any, name: str, scale: Field | None = None) -> "Part":
        """Describe the call's field of that name, and the part of its cache. Both may lack the axis of heads."""
        new, stored = field(call, name), field(call, f"cache.{name}")
        new_strides, strides = new.value.stride(), stored.value.stride()
        strides = strides if call.cache.is_paged else (strides[0], *strides)
        if new.value.ndim == 2:
            new_strides, strides = ((*own[:-1], 0, own[-1]) for own in (new_strides, strides))
        scale = scale or Field("", None)
        number = 1.0 if isinstance(scale.value, torch.Tensor) else float(scale.value or 1)
        return cls(
            new.pointer,
            new_strides,
            stored.pointer,
            strides,
            new.value.shape[-1],
            vector_of(scale, broadcast=True),
            number,
        )


class Sizes(NamedTuple):
    tokens: int
    heads: Divisor
    slots: int  # of the cache
    page_size: Divisor


class OwnScales(NamedTuple):
    """Scales that are written too: `max(max(largest magnitude, least_value) / 448, least_scale)`. int8 has 127."""

    cache: torch.Tensor
    strides: tuple[int, ...]  # by page, token and scale
    per_row: int  # one, or one for each tile. Exponent bytes count with their padding
    least_value: float
    least_scale: float
    powers_of_two: Int32


def own_scales(call: Any, least_value: float, least_scale: float) -> OwnScales:
    scales = field(call, "cache.scales")
    strides = scales.value.stride() if call.cache.is_paged else (scales.value.stride(0), *scales.value.stride())
    strides, per_row = (strides, scales.value.shape[-1]) if len(strides) == 3 else ((*strides, 0), 1)
    return OwnScales(scales.pointer, strides, per_row, least_value, least_scale, Int32(call.scale_format == "ue8m0"))


class Writer:
    """Plans the writes of one layout, to the parts of the cache that `scales` names with their scale, if any."""

    def __init__(
        self, call: Any, scales: Mapping[str, Field | None], heads: int = 1, own: OwnScales | None = None
    ) -> None:
        from hal_cuda.writes.triton_rows import write_rows, write_rows_and_scales

        parts, cache = tuple(Part.of(call, name, scale) for name, scale in scales.items()), call.cache
        sizes = Sizes(int64("tokens"), divisor(heads), cache.pages * cache.page_size, divisor(cache.page_size))
        arguments = parts, vector_of(field(call, "slots")), sizes, *([own] if own else [])
        aligned = is_aligned(*[getattr(owner, name) for name in scales for owner in (call, cache)])
        aligned = aligned and all(part.size % 8 == 0 for part in parts)
        gpu = platform.gpu(call.device)
        constants = {"ROWS": ROWS, "ALIGNED": aligned, "NATIVE": gpu.has_fp8, "OVERLAP": gpu.overlaps_launches}
        self._binder = Binder(call.device, arguments)
        function = write_rows_and_scales if own else write_rows
        self._kernel = launch.bind(self._binder, function, arguments, constants, warps=WARPS)
        self._heads, self._column_tiles = heads, math.ceil(max(part.size for part in parts) / FP8_TILE)

    def plan(self, call: Any) -> Callable[[Any], None]:
        tokens = call.slots.shape[0]
        grid = math.ceil(tokens * self._heads / ROWS), self._column_tiles, 1
        return Plan(self._binder, Stage([self._kernel.at(grid, {"tokens": tokens})], {})).run
