"""Attention on an int8 cache.

The kernel dequantizes only in a decode of one query per sequence. Other calls copy their keys to 16 bits, in rounds.
Both keep the stored integers, which 16 bits hold exactly, as rounding a scale or a scaled key would break the error
bounds. So `k_scale` joins the scale of the scores, and `v_scale` multiplies the output.
"""

from collections.abc import Iterator

import torch

import hal
from hal_npu import fused, host, marks, paged, rounds, uploads
from hal_npu.declaring import needs_head_sizes
from hal_reference import CacheSlots

PER_CHANNEL, PER_TOKEN_AND_HEAD = 0, 3  # the values of `key_quant_mode`. Only the second takes its scales in fp32
ADDRESS_BYTES = 96  # of a key in a round


def is_plain_decode(call: hal.AttentionCall) -> bool:
    """Return whether the call is one that the kernel dequantizes in."""
    batch, cache = call.batch, call.cache
    if batch.q_starts is not None or len(call.q) != len(batch) or call.window is not None:
        return False
    keys = batch.most_keys(cache) + 3 * cache.page_size  # the table is rounded up, and has two more columns at most
    fits = not isinstance(cache.k_scale, torch.Tensor) or 8 * len(batch) * cache.kv_heads * keys <= call.workspace_bytes
    return cache.is_paged and cache.page_size in range(32, 513, 32) and fits


def decode(call: hal.AttentionCall) -> None:
    cache, (table, rows) = call.cache, marks.against_host(call)
    queries, v_scale = {"query": call.q.contiguous()}, cache.v_scale
    if isinstance(cache.k_scale, torch.Tensor):  # the host cannot read it, so each token gets a copy in fp32
        shape = len(table), cache.kv_heads, table.shape[1] * cache.page_size
        scales = {"dequant_scale_key": cache.k_scale, "dequant_scale_value": v_scale}
        queries |= {name: _filled(call, shape, scale) for name, scale in scales.items()}
        mode, scales, v_scale = PER_TOKEN_AND_HEAD, {}, None
    else:
        [ones] = uploads.upload(call, _ones, (1, cache.kv_heads, 1, call.q.shape[2]), call.q.dtype)
        mode, scales = PER_CHANNEL, {"dequant_scale_key": ones, "dequant_scale_value": ones}
        call = call._replace(scale=_score_scale(call))
    keys = {"key": cache.k.flatten(2), "value": cache.v.flatten(2), "key_quant_mode": mode, "value_quant_mode": mode}
    fused.store(call, rows, *paged.attend(call, table, queries, keys | scales, cache.kv_heads), v_scale)


def _filled(call: hal.AttentionCall, shape: tuple[int, ...], scale: float | torch.Tensor | None) -> torch.Tensor:
    assert scale is not None
    scales = call.q.new_empty(shape, dtype=torch.float32)
    return scales.copy_(scale.reshape(-1, 1)) if isinstance(scale, torch.Tensor) else scales.fill_(scale)


def _ones(lengths: host.Lengths, shape: tuple[int, ...], dtype: torch.dtype) -> list[torch.Tensor]:
    return [torch.ones(shape, dtype=dtype)]


def _score_scale(call: hal.AttentionCall) -> float | torch.Tensor:
    assert call.cache.k_scale is not None
    return call.scale * call.cache.k_scale


def declines_rounds(call: hal.AttentionCall) -> Iterator[str]:
    yield from rounds.limits(call)
    yield from needs_head_sizes((call.q.shape[2], call.out.shape[2]), is_paged=False)  # as copied
    if call.window is not None:
        yield f"needs no window on an int8 cache, got {call.window}"
    if isinstance(call.cache.k_scale, torch.Tensor):
        yield (
            "needs a float for the k_scale of an int8 cache, unless each sequence has one query, the batch no "
            "q_starts, and the workspace room for 8 bytes a key and head"
        )


def attend_in_rounds(call: hal.AttentionCall) -> None:
    cache = call.cache

    def read(slots: CacheSlots) -> dict[str, torch.Tensor]:
        parts = zip(("key", "value"), cache.paged(), strict=True)
        return {name: slots.gather(part).to(call.q.dtype).contiguous() for name, part in parts}

    bytes_per_key = ADDRESS_BYTES + 3 * cache.kv_heads * (call.q.shape[2] + call.out.shape[2])  # in int8 and in 16 bits
    table, rows = marks.against_host(call, causal=call.causal)
    keys = rounds.Keys(read, cache.kv_heads, bytes_per_key, _score_scale(call))
    fused.store(call, rows, *rounds.attend(call, table, keys), cache.v_scale)
