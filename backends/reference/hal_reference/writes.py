"""Writing to the cache by one scatter.

torch has no scatter that skips rows, and dropping them would sync. So a padding row becomes a twin of a real one, and
both store the same bytes in the same slot. If no row is real, they store what slot 0 holds already.
"""

import torch

import hal
from hal_reference.declaring import kernel

BYTES_PER_ELEMENT = 32  # the gathered rows, and their copies on the way to FP8


@kernel("write_kv", options=["unpaged", "fp8"])
def write_kv(call: hal.WriteKVCall) -> None:
    cache = call.cache
    with torch.inference_mode():
        slots = call.slots.long()
        is_real = (slots >= 0) & (slots < cache.pages * cache.page_size)
        twin = is_real.int().argmax(0, keepdim=True)
        any_real = is_real[twin]
        sources = torch.arange(len(slots), device=call.device).where(is_real, twin)
        slots = slots[sources].masked_fill(~any_real, 0)
        pages, places = slots // cache.page_size, slots % cache.page_size
        for stored, rows, scale in zip(cache.paged(), (call.k, call.v), (cache.k_scale, cache.v_scale), strict=True):
            target = stored.view(torch.uint8) if cache.is_fp8 else stored
            height = max(1, call.workspace_bytes // (BYTES_PER_ELEMENT * rows[0].numel()))
            for first in range(0, len(slots), height):
                part = slice(first, first + height)
                block = rows[sources[part]]
                if scale is not None:
                    block = _quantize(block, scale, stored.dtype).view(torch.uint8)
                target[pages[part], places[part]] = block.where(any_real, target[0, 0])


def _quantize(rows: torch.Tensor, scale: float | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(scale, torch.Tensor):  # given a float, CUDA multiplies by its reciprocal, which rounds otherwise
        scale = rows.new_full((), scale, dtype=torch.float32)
    most = torch.finfo(dtype).max
    return (rows.float() / scale.reshape(-1, 1)).clamp_(-most, most).to(dtype)


write_mla = write_indexer = None
