"""`chunked_prefill` and `decode`: one launch of the fused attention serves any mix of prompts and decodes."""

from collections.abc import Iterator

import torch

import hal
from hal_npu import fused
from hal_npu.declaring import aclnn, needs, needs_at_most, needs_contiguous

OPTIONS = ["table_rows", "shard", "noncausal", "window", "sinks", "lse"]
HEAD_SIZES = [(64, 64), (128, 128)]  # which others CANN takes depends on its version


def _declines(call: hal.AttentionCall) -> Iterator[str]:
    cache, heads = call.cache, call.q.shape[1]
    yield from fused.paged_limits(call)
    yield from needs("head sizes", (cache.k.shape[-1], cache.v.shape[-1]), HEAD_SIZES, "of 64 or 128, both alike")
    yield from needs_at_most("heads", heads, 256)
    yield from needs_at_most("heads for each of the cache's", heads // cache.kv_heads, 64)
    if call.window is not None and call.batch.is_sharded:
        yield "needs a batch that is not sharded for a window"
    if not _is_head_major(cache):
        yield from needs_contiguous(**{"cache.k": cache.k, "cache.v": cache.v})
    elif heads == cache.kv_heads:
        yield f"needs fewer heads in a head-major cache than the queries' {heads}"


def _is_head_major(cache: hal.KVCache) -> bool:
    return not cache.k.is_contiguous() and all(part.transpose(1, 2).is_contiguous() for part in cache.paged())


@aclnn("chunked_prefill", options=OPTIONS, declines=_declines, needs_host_lengths=True)
def chunked_prefill(call: hal.AttentionCall) -> None:
    is_head_major = _is_head_major(call.cache)

    def view(part: torch.Tensor) -> torch.Tensor:
        """To the kernel, four axes mean that the heads come before the tokens."""
        return part.transpose(1, 2) if is_head_major else part.flatten(2)

    keys = {"key": view(call.cache.k), "value": view(call.cache.v)}
    out, lse = fused.attend_paged(call, {"query": call.q.contiguous()}, keys, call.cache.kv_heads, call.window)
    fused.store(call, out, lse, call.sinks)


@aclnn("decode", options=OPTIONS, declines=_declines, needs_host_lengths=True)
def decode(call: hal.AttentionCall) -> None:
    chunked_prefill(call)
