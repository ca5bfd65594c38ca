"""Latent attention in its absorbed form: all heads share a token's row for a key, and its latent for a value."""

import torch

import hal
from hal_reference.declaring import kernel
from hal_reference.fp8 import castable
from hal_reference.softmax import attend
from hal_reference.tiles import Attention, CacheSlots

OPTIONS = ["unpaged", "table_rows", "shard", "fp8", "fp8_tiles", "fp8_exponents", "int8", "tensor_scale", "lse"]


@kernel("mla_decode", options=[*OPTIONS, "noncausal", "ragged", "fp8_q", "tree_mask"])
def mla_decode(call: hal.MLACall) -> None:
    cache = call.cache

    def read(slots: CacheSlots) -> tuple[torch.Tensor, torch.Tensor]:
        rows = read_mla_rows(cache, slots)
        return rows, rows[..., : cache.latent_size]

    with torch.inference_mode():
        q = torch.cat([castable(part).to(call.out.dtype) for part in (call.q_latent, call.q_rope)], -1)
    attend(
        Attention(
            q, cache, call.batch, call.scale, call.causal, call.batch_invariant, call.out, call.lse,
            call.workspace_bytes, kv_heads=1, read=read, bytes_per_key=mla_row_bytes(cache), sinks=call.sinks,
            positions=call.positions, tree_mask=call.tree_mask,
        )
    )  # fmt: skip


@kernel("sparse_mla", options=[*OPTIONS, "sinks"])
def sparse_mla(call: hal.MLACall) -> None:
    mla_decode(call)


def read_mla_rows(cache: hal.MLACache, slots: CacheSlots) -> torch.Tensor:
    """Return each slot's latent and rope part, dequantized, as fp32 `[..., Dc + Dr]`. A hidden slot gives zeros."""
    *stored, tile_scales = cache.paged()
    sizes = [cache.latent_size, cache.rope_size]
    rows = slots.page.new_empty(*slots.page.shape, sum(sizes), dtype=torch.float32)
    for part, source in zip(rows.split(sizes, -1), stored, strict=True):
        if not part.numel():
            continue
        part.copy_(slots.gather(source))
        if source.itemsize == 1 and tile_scales is not None:
            scales = slots.gather(tile_scales)
            if cache.has_exponents:  # a byte is the exponent field of an fp32
                scales = (scales[..., : cache.latent_size // hal.EXPONENT_TILE].int() * (1 << 23)).view(torch.float32)
            part.unflatten(-1, (scales.shape[-1], -1)).mul_(scales[..., None])
        elif source.itemsize == 1:
            part.mul_(cache.scales)
    return rows.masked_fill_(slots.hidden[..., None], 0)


def mla_row_bytes(cache: hal.MLACache) -> int:
    """Return the temporary bytes that `read_mla_rows` needs for one key: its fp32 row, and the copies before it."""
    return (12 if cache.is_fp8 else 8) * (cache.latent_size + cache.rope_size)
