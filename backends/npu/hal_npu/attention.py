"""`chunked_prefill` and `decode`: one launch of the fused attention serves any mix of prompts and decodes."""

from collections.abc import Iterator

import torch

import hal
from hal_npu import fused, int8, marks, paged, unpaged
from hal_npu.declaring import (
    aclnn,
    needs,
    needs_at_most,
    needs_contiguous_pages,
    needs_disjoint_keys,
    needs_half,
    needs_head_sizes,
    needs_pages,
    needs_unsharded_or_one_query,
)

OPTIONS = ["unpaged", "table_rows", "shard", "noncausal", "window", "sinks", "lse", "int8"]


def limits(call: hal.AttentionCall | hal.MLACall) -> Iterator[str]:
    """Yield the reasons why the fused attention cannot run this call directly on the engine's cache."""
    yield from needs_half(call.out)
    yield from needs_pages(call.cache)
    yield from needs_disjoint_keys(call.batch)
    launched = fused.MAX_SEQUENCES if call.cache.is_paged else fused.MAX_SEQUENCES // 2  # a gap counts as a sequence
    yield from needs_at_most("sequences", len(call.batch), launched - 1)  # one is for a graph's padding
    # Gaps between pages count too.
    span = max(max(part.numel(), len(part) * part.stride(0)) for part in call.cache.stored().values())
    yield from needs_at_most("elements in a cache tensor", span, 2**31 - 1)
    if call.causal:
        yield from needs_unsharded_or_one_query(call.batch, len(call.out), decode=call.is_decode)


def _declines(call: hal.AttentionCall) -> Iterator[str]:
    cache, heads = call.cache, call.q.shape[1]
    yield from needs_at_most("heads for each of the cache's", heads // cache.kv_heads, 64)
    if not cache.is_int8:
        yield from _declines_in_place(call)
    elif not _reads_in_place(call):
        yield from int8.declines_rounds(call)


def _reads_in_place(call: hal.AttentionCall) -> bool:
    """Return whether the kernel can read an int8 cache where it lies."""
    return int8.is_plain_decode(call) and not _is_head_major(call.cache) and not any(_declines_in_place(call))


def _declines_in_place(call: hal.AttentionCall) -> Iterator[str]:
    cache, heads = call.cache, call.q.shape[1]
    sizes = cache.k.shape[-1], cache.v.shape[-1]
    yield from limits(call)
    yield from needs_head_sizes(sizes, cache.is_paged)
    yield from needs_at_most("heads", heads, 256)
    if call.window is not None and call.batch.is_sharded:
        yield "needs a batch that is not sharded for a window"
    if sizes[0] == 256 and (cache.page_size > 512 or _is_head_major(cache)):
        yield "needs a token-major cache, in pages of at most 512, for heads of 256"
    if not _is_head_major(cache):
        yield from needs_contiguous_pages(cache)
    elif not cache.is_paged:
        yield from needs("values", sizes[1], [128], "of 128 in a head-major cache that is not paged")
    elif heads == cache.kv_heads:
        yield f"needs fewer heads in a head-major cache than the queries' {heads}"


def _is_head_major(cache: hal.KVCache) -> bool:
    return not cache.k.is_contiguous() and all(part.transpose(-3, -2).is_contiguous() for part in (cache.k, cache.v))


@aclnn("chunked_prefill", options=OPTIONS, declines=_declines, needs_host_lengths=True)
def chunked_prefill(call: hal.AttentionCall) -> None:
    if not call.cache.is_int8:
        _attend(call)
    elif _reads_in_place(call):
        int8.decode(call)
    else:
        int8.attend_in_rounds(call)


def _attend(call: hal.AttentionCall) -> None:
    cache, is_head_major = call.cache, _is_head_major(call.cache)

    def view(part: torch.Tensor) -> torch.Tensor:
        """View the cache as the kernel wants it: with four axes if it is head-major, and otherwise with three."""
        return part.transpose(-3, -2) if is_head_major else part.flatten(2)

    queries, keys = {"query": call.q.contiguous()}, {"key": view(cache.k), "value": view(cache.v)}
    table, rows = marks.against_host(call, call.window, call.causal)
    if cache.is_paged:
        out, lse = paged.attend(call, table, queries, keys, cache.kv_heads, call.window)
    else:
        out, lse = unpaged.attend(call, queries, keys, cache.kv_heads, call.window, is_head_major)
    fused.store(call, rows, out, lse)


@aclnn("decode", options=OPTIONS, declines=_declines, needs_host_lengths=True)
def decode(call: hal.AttentionCall) -> None:
    chunked_prefill(call)
