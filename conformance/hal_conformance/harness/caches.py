"""The tensors and scales of a `hal.KVCache`, in the layouts and formats that engines use."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import torch

from hal_conformance.harness.views import View, padded, sparse_rows, swapped

FP8 = torch.float8_e4m3fn
INT8_STEP = 1 / 32  # spreads unit Gaussian values over the range of int8

ScaleForm: TypeAlias = Literal["float", "tensor", "per-head"]


def both(view: View) -> dict[str, View]:
    return {"cache.k": view, "cache.v": view}


LAYOUTS: Mapping[str, Mapping[str, View]] = {
    "head-major": both(swapped(1, 2)),
    "interleaved-pages": {"cache.k": padded(0, 0, step=2, axis=0), "cache.v": padded(1, 0, step=2, axis=0)},
    "interleaved-heads": {"cache.k": padded(0, 0, step=2, axis=2), "cache.v": padded(1, 0, step=2, axis=2)},
    "unlike-strides": {"cache.k": padded(0, 16), "cache.v": swapped(0, 2)},
    "misaligned-cache": {"cache.k": padded(1, 2), "cache.v": padded(3, 0)},
    "channel-stride": {"cache.k": padded(0, 0, step=2), "cache.v": swapped(1, 3)},
}


def sparse(every: int) -> dict[str, View]:
    """Return the views of a huge contiguous cache in which only one page in `every` is ever touched."""
    return both(sparse_rows(every))


def in_int8_steps(values: torch.Tensor) -> torch.Tensor:
    """Return the nearest multiples of `INT8_STEP` as int8. NaN, which marks unused cells, becomes the largest."""
    return (values / INT8_STEP).nan_to_num(127).clamp(-128, 127).round().to(torch.int8)


def scales(form: ScaleForm | tuple[float, float] | None, kv_heads: int, step: float = 1.0) -> dict[str, object]:
    """Return a quantized cache's scales, times `step`. They all differ, and the default ones are not powers of two."""
    if form is None:
        return {}
    k, v = form if isinstance(form, tuple) else (0.7, 1.3)
    factors = {"tensor": torch.tensor(1.0), "per-head": 1 + torch.arange(kv_heads) / 3}.get(str(form), 1.0)
    return {"cache.k_scale": step * k * factors, "cache.v_scale": step * v / factors}
