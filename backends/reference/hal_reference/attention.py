"""`chunked_prefill` and `decode`: attention on the keys and values of a `KVCache`."""

import torch

import hal
from hal_reference.declaring import kernel
from hal_reference.softmax import attend, by_head
from hal_reference.tiles import Attention, CacheSlots

OPTIONS = [
    *["unpaged", "table_rows", "shard", "fp8", "int8", "tensor_scale", "lse"],
    *["noncausal", "window", "softcap", "alibi_slopes", "sinks", "key_ranges", "tree_mask"],
]


@kernel("chunked_prefill", options=OPTIONS)
def chunked_prefill(call: hal.AttentionCall) -> None:
    cache = call.cache

    def read(slots: CacheSlots) -> tuple[torch.Tensor, torch.Tensor]:
        k, v = (by_head(slots.gather(stored)).flatten(0, 1) for stored in cache.paged())
        return k, v

    with torch.inference_mode():
        scale = call.scale if cache.k_scale is None else call.scale * cache.k_scale
    attend(
        Attention(
            call.q, cache, call.batch, scale, call.causal, call.batch_invariant, call.out, call.lse,
            call.workspace_bytes, cache.kv_heads, read,
            bytes_per_key=12 * cache.kv_heads * max(cache.k.shape[-1], cache.v.shape[-1]),  # in fp32, and as stored
            v_scale=cache.v_scale, window=call.window, softcap=call.softcap, alibi_slopes=call.alibi_slopes,
            sinks=call.sinks, key_ranges=call.key_ranges, tree_mask=call.tree_mask,
        )
    )  # fmt: skip


@kernel("decode", options=OPTIONS)
def decode(call: hal.AttentionCall) -> None:
    chunked_prefill(call)
