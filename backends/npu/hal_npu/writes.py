"""The cache writes. One kernel fills two tensors at once, and another serves a cache that has only one."""

from collections.abc import Iterator

import torch

import hal
from hal_npu.declaring import aclnn, needs_at_most, needs_contiguous, needs_contiguous_pages, parts_of
from hal_reference import to_int8

Call = hal.WriteKVCall | hal.WriteMLACall | hal.WriteIndexerCall

BYTES_PER_ELEMENT = 12  # of a row on its way to int8: two copies in fp32, and the results


def _declines(call: Call) -> Iterator[str]:
    cache = call.cache
    if isinstance(cache, hal.KVCache) or (isinstance(cache, hal.MLACache) and cache.rope_size):  # the paired write
        yield from needs_contiguous_pages(cache)
        yield from needs_at_most("rows, the cache's slots", len(call.slots), cache.pages * cache.page_size)
    else:
        yield from needs_contiguous(**parts_of(cache))


@aclnn("write_kv", options=["unpaged", "int8"], declines=_declines)
def write_kv(call: hal.WriteKVCall) -> None:
    cache = call.cache
    if cache.k_scale is None or cache.v_scale is None:
        _write_pair(call, call.k, call.v, *cache.paged())
        return
    height = max(1, call.workspace_bytes // (BYTES_PER_ELEMENT * max(call.k[0].numel(), call.v[0].numel())))
    for first in range(0, len(call.slots), height):
        rows = slice(first, min(first + height, len(call.slots)))
        k, v = to_int8(call.k[rows], cache.k_scale), to_int8(call.v[rows], cache.v_scale)
        _write_pair(call._replace(slots=call.slots[rows]), k, v, *cache.paged())


@aclnn("write_mla", options=["unpaged"], declines=_declines)
def write_mla(call: hal.WriteMLACall) -> None:
    latent, rope, _ = call.cache.paged()
    if call.cache.rope_size:
        _write_pair(call, call.latent[:, None], call.rope[:, None], latent[:, :, None], rope[:, :, None])
    else:
        _write_one(call, call.latent, latent)


@aclnn("write_indexer", options=["unpaged"], declines=_declines)
def write_indexer(call: hal.WriteIndexerCall) -> None:
    _write_one(call, call.keys, call.cache.keys)


def _write_pair(call: Call, k: torch.Tensor, v: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor) -> None:
    """Write to two tensors. The kernel skips a slot of -1, but would write past the cache's end."""
    slots = call.slots.clamp(min=-1).masked_fill_(call.slots > _last_slot(call), -1).contiguous()
    parts = map(_as_halves, (k[: len(slots)].contiguous(), v[: len(slots)].contiguous(), k_cache, v_cache))
    torch.ops.npu.npu_scatter_pa_kv_cache(*parts, slots, cache_mode="Norm")  # not its blocked format


def _as_halves(part: torch.Tensor) -> torch.Tensor:
    """View fp32 as twice as many bf16, since the paired write of an A2 or A3 takes no fp32. It only moves the bits."""
    return part[..., None].view(torch.bfloat16).flatten(-2) if part.dtype == torch.float32 else part


def _write_one(call: Call, rows: torch.Tensor, cache: torch.Tensor) -> None:
    """Write to one tensor. The kernel skips no row, so padding repeats a real row, or else what slot 0 holds."""
    cache, is_real = cache.view(-1, cache.shape[-1]), (call.slots >= 0) & (call.slots <= _last_slot(call))
    sources = torch.arange(len(is_real), device=call.device).where(is_real, is_real.int().argmax(0, keepdim=True))
    any_real = is_real[sources, None]
    slots, rows = call.slots[sources, None].where(any_real, 0), rows[sources].where(any_real, cache[0])
    torch.ops.npu.npu_scatter_nd_update_(cache, slots.contiguous(), rows.contiguous())


def _last_slot(call: Call) -> int:
    return min(call.cache.pages * call.cache.page_size - 1, torch.iinfo(call.slots.dtype).max)
