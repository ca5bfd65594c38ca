"""The oracle of `write_mla` and `write_indexer`, on the CPU. It spells out each rounding, so there is no tolerance."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from hal_conformance.harness.caches import FP8
from hal_conformance.write_kv.oracle import quantize, quantize_to_int8

MOST, FLOOR = np.float32(448), np.float32(1e-4)


class Stored(NamedTuple):
    """What each new row becomes in one part of the cache."""

    values: torch.Tensor
    free: torch.Tensor  # the elements that the contract leaves unspecified


def oracle(cache: Mapping[str, Any], new: Mapping[str, torch.Tensor], scale_format: str) -> dict[str, Stored]:
    """Return what the call stores in each tensor of the cache. `cache` and `new` are keyed by those tensors' names.

    The first entry of `new` is the latents or the keys.
    """
    stored, scales = {}, cache.get("scales")
    for name, rows in new.items():
        nowhere = torch.zeros(rows.shape, dtype=torch.bool)
        if cache[name].itemsize > 1:
            stored[name] = Stored(rows.to(cache[name].dtype), nowhere)
        elif torch.as_tensor(scales).ndim == 0:
            stored[name] = Stored(quantize(rows, cache["scales"]), nowhere)
        elif cache["scales"].dtype == torch.uint8:
            stored[name], stored["scales"] = _with_exponents(rows)
        else:
            stored[name], stored["scales"] = _with_own_scales(rows, name == "keys", cache[name].dtype, scale_format)
    return stored


def _with_own_scales(
    rows: torch.Tensor, are_keys: bool, dtype: torch.dtype, scale_format: str
) -> tuple[Stored, Stored]:
    groups = rows.float().reshape(-1, rows.shape[1] if are_keys else 128)
    free = ~groups.isfinite().all(1, keepdim=True)
    largest = np.abs(groups.masked_fill(free, 0).numpy()).max(1)
    most, rounded = (MOST, quantize) if dtype == FP8 else (np.float32(127), quantize_to_int8)
    scales = np.maximum(largest, FLOOR) / most if are_keys else np.maximum(largest / most, FLOOR)
    if scale_format == "ue8m0":
        powers = 2.0 ** np.arange(-30, 128)
        scales = powers[np.searchsorted(powers, scales)].astype(np.float32)
    values = rounded(groups, torch.from_numpy(scales)).view(rows.shape)
    shape = len(rows), 1 if are_keys else rows.shape[1] // 128
    return Stored(values, free.expand_as(groups).reshape(rows.shape)), Stored(
        torch.from_numpy(scales).view(shape), free.view(shape)
    )


def _with_exponents(rows: torch.Tensor) -> tuple[Stored, Stored]:
    """Each 64 channels are scaled as an indexer's key is."""
    values, scales = _with_own_scales(rows.reshape(-1, 64), True, FP8, "ue8m0")
    exponents = (127 + scales.values.double().log2()).round().to(torch.uint8)
    padding = 0, -(rows.shape[1] // 64) % 8
    padded = (torch.nn.functional.pad(part.view(len(rows), -1), padding) for part in (exponents, scales.free))
    return Stored(*(part.reshape(rows.shape) for part in values)), Stored(*padded)


def unpack(packed: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return copies of the tensors in vLLM's packed uint8 `[pages, page_size, width]`, or Ascend's int8 rows."""
    pages, page_size, width = packed.shape
    if width == 584:
        values, exponents = (part.reshape(pages, page_size, -1) for part in packed.flatten(1).split(576 * page_size, 1))
        latent, rope = (part.contiguous() for part in values.split(448, 2))
        return {"latent": latent.view(FP8), "rope": rope.view(torch.bfloat16), "scales": exponents.clone()}
    if packed.dtype == torch.int8:
        spans = {
            "latent": (0, 512, torch.int8),
            "rope": (512, 640, torch.bfloat16),
            "scales": (640, 656, torch.float32),
        }
    elif width == 656:
        spans = {"latent": (0, 512, FP8), "scales": (512, 528, torch.float32), "rope": (528, 656, torch.bfloat16)}
    else:  # a page holds all its keys, and then their scales
        packed = packed.flatten(1)
        spans = {"keys": (0, 128 * page_size, FP8), "scales": (128 * page_size, 132 * page_size, torch.float32)}
    return {
        name: packed[..., first:end].contiguous().view(dtype).view(pages, page_size, -1)
        for name, (first, end, dtype) in spans.items()
    }
