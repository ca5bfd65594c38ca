"""Writing to the cache by one scatter for each of its parts.

torch has no scatter that skips rows, and dropping them would sync. So a padding row becomes a copy of a real one, and
both store the same bytes in the same slot. If no row is real, they store what slot 0 holds already.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

import hal
from hal_reference.declaring import kernel
from hal_reference.fp8 import FP8, FP8_MAX, to_codes

BYTES_PER_ELEMENT = 32  # the gathered rows, and their copies on the way to FP8
FLOOR = 1e-4  # keeps the scale of zeros above 0


@kernel("write_kv", options=["unpaged", "fp8", "int8"])
def write_kv(call: hal.WriteKVCall) -> None:
    cache = call.cache
    with torch.inference_mode():
        for stored, rows, scale in zip(cache.paged(), (call.k, call.v), (cache.k_scale, cache.v_scale), strict=True):
            for block, scatter in _blocks(call, rows):
                scatter.store(stored, block, scale)


@kernel("write_mla", options=["unpaged", "fp8", "fp8_tiles", "fp8_exponents", "int8", "fp32_scales"])
def write_mla(call: hal.WriteMLACall) -> None:
    with torch.inference_mode():
        latent, rope, scales = call.cache.paged()
        for block, scatter in _blocks(call, call.latent):
            if scales is None:
                scatter.store(latent, block, call.cache.scales)
            elif call.cache.has_exponents:
                tiles = block.unflatten(1, (-1, hal.EXPONENT_TILE))
                scale = _in_format(_divide(_amax(tiles).clamp_(min=FLOOR), FP8_MAX), "ue8m0")
                scatter.store(latent.unflatten(2, tiles.shape[1:]), tiles, scale)
                exponents = scale.view(torch.int32) // (1 << 23)
                scatter.store(scales, torch.nn.functional.pad(exponents, (0, scales.shape[2] - tiles.shape[1])))
            else:
                tiles = block.unflatten(1, (scales.shape[2], -1))
                largest = 127 if call.cache.is_int8 else FP8_MAX
                scale = _in_format(_divide(_amax(tiles), largest).clamp_(min=FLOOR), call.scale_format)
                scatter.store(latent.unflatten(2, tiles.shape[1:]), tiles, scale)
                scatter.store(scales, scale)
        for block, scatter in _blocks(call, call.rope):
            scatter.store(rope, block, call.cache.scales)


@kernel("write_indexer", options=["unpaged", "fp8", "fp32_scales"])
def write_indexer(call: hal.WriteIndexerCall) -> None:
    with torch.inference_mode():
        keys, scales = call.cache.paged()
        for block, scatter in _blocks(call, call.keys):
            scale = None
            if scales is not None:
                scale = _in_format(_divide(_amax(block).clamp_(min=FLOOR), FP8_MAX), call.scale_format)
                scatter.store(scales, scale)
            scatter.store(keys, block, scale)


class _Scatter(NamedTuple):
    """The cache slots that a block of rows is written to."""

    pages: torch.Tensor
    offsets: torch.Tensor
    any_real: torch.Tensor

    def store(self, target: torch.Tensor, rows: torch.Tensor, scale: float | torch.Tensor | None = None) -> None:
        """Write `rows` to `target`. `scale` applies only to a quantized target, and has no channel axis."""
        if scale is not None and target.dtype == torch.int8:
            rows = to_int8(rows, scale)
        elif scale is not None and target.dtype == FP8:
            rows = _scaled(rows, scale)
            target, rows = target.view(torch.uint8), to_codes(rows.clamp_(-FP8_MAX, FP8_MAX))
        target[self.pages, self.offsets] = rows.to(target.dtype).where(self.any_real, target[0, 0])


def _blocks(
    call: hal.WriteKVCall | hal.WriteMLACall | hal.WriteIndexerCall, rows: torch.Tensor
) -> Iterator[tuple[torch.Tensor, _Scatter]]:
    """Yield copies of the rows with their slots, as many at a time as the workspace holds."""
    if not (width := math.prod(rows.shape[1:])):
        return
    page_size, slots = call.cache.page_size, call.slots.long()
    is_real = (slots >= 0) & (slots < call.cache.pages * page_size)
    first_real = is_real.int().argmax(0, keepdim=True)
    any_real = is_real[first_real]
    height = max(1, call.workspace_bytes // (BYTES_PER_ELEMENT * width))
    for sources in torch.arange(len(slots), device=call.device).where(is_real, first_real).split(height):
        targets = slots[sources].masked_fill(~any_real, 0)
        yield rows[sources], _Scatter(targets // page_size, targets % page_size, any_real)


def to_int8(rows: torch.Tensor, scale: float | torch.Tensor) -> torch.Tensor:
    """Return what an int8 cache stores for `rows`. `scale` has no channel axis."""
    return _scaled(rows, scale).nan_to_num_(0).clamp_(-128, 127).round_().to(torch.int8)


def _scaled(rows: torch.Tensor, scale: float | torch.Tensor) -> torch.Tensor:
    return _divide(rows.float(), scale[..., None] if isinstance(scale, torch.Tensor) else scale)


def _divide(values: torch.Tensor, by: float | torch.Tensor) -> torch.Tensor:
    """Divide by a tensor. Given a float, CUDA would multiply by its reciprocal, which rounds differently."""
    return values / (by if isinstance(by, torch.Tensor) else values.new_full((), by))


def _amax(channels: torch.Tensor) -> torch.Tensor:
    return channels.abs().amax(-1).float()


def _in_format(scale: torch.Tensor, scale_format: str) -> torch.Tensor:
    """Round a ue8m0 scale up to a power of two, in its bits: `log2` would round down just above a power of two."""
    if scale_format == "fp32":
        return scale
    octave = 1 << 23
    rounded = ((scale.view(torch.int32) + (octave - 1)) // octave * octave).view(torch.float32)
    return rounded.where(scale.isfinite(), scale)  # a NaN's bits would carry into the sign, and give -0.0
