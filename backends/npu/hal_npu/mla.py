"""MLA in its absorbed form, dense and sparse. The kernels need the latents and the rope parts in two tensors.

The exception is the sparse kernel for a quantized cache, which needs rows of the latent, the rope part and the scales.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import pad

import hal
from hal_npu import attention, fused, host, marks, paged, platform, unpaged
from hal_npu.declaring import (
    aclnn,
    needs,
    needs_at_most,
    needs_contiguous,
    needs_contiguous_pages,
    needs_half,
    needs_pages,
    parts_of,
)

OPTIONS = ["unpaged", "table_rows", "shard"]
MAX_QUERIES = 16  # of a sequence, in the fused attention on latents
ROW = 656  # the bytes of a quantized token
PER_TILE = 2  # the value of `key_quant_mode` for a scale on each 128 channels


def _limits(call: hal.MLACall) -> Iterator[str]:
    cache = call.cache
    yield from needs("a latent and a rope part", (cache.latent_size, cache.rope_size), [(512, 64)], "of 512 and 64")
    yield from needs_at_most("heads", call.out.shape[1], 128)


def _queries(call: hal.MLACall, any_heads: bool = False) -> dict[str, torch.Tensor]:
    """Return the kernel's query arguments, padded with zero heads to a power of two unless it takes `any_heads`."""
    heads = call.out.shape[1]
    more = 0 if any_heads else fused.mla_heads(heads) - heads
    parts = {"query": call.q_latent, "query_rope": call.q_rope}
    return {name: (pad(part, (0, 0, 0, more)) if more else part).contiguous() for name, part in parts.items()}


def _split_queries(call: hal.MLACall) -> dict[str, torch.Tensor] | None:
    """Return each query as several with a power of two of heads, 12 as 3 of 4, where that can replace the padding.

    One query per sequence needs no mask, which would tell the parts apart.
    """
    heads = call.out.shape[1]
    each = heads & -heads
    if each == 1 or heads // each > MAX_QUERIES or not call.cache.is_paged or host.Source.of(call).most_queries > 1:
        return None
    parts = {"query": call.q_latent, "query_rope": call.q_rope}
    return {name: part.contiguous().view(-1, each, part.shape[2]) for name, part in parts.items()}


def _keys(cache: hal.MLACache, head_axis: int) -> dict[str, torch.Tensor]:
    latent = cache.latent.unsqueeze(head_axis)
    return {"key": latent, "value": latent, "key_rope": cache.rope.unsqueeze(head_axis)}


def _declines_dense(call: hal.MLACall) -> Iterator[str]:
    yield from attention.limits(call)
    yield from _limits(call)
    yield from needs_contiguous_pages(call.cache)


@aclnn("mla_decode", options=[*OPTIONS, "noncausal", "lse"], declines=_declines_dense, needs_host_lengths=True)
def mla_decode(call: hal.MLACall) -> None:
    queries, keys = _split_queries(call) or _queries(call), _keys(call.cache, head_axis=1)
    table, rows = marks.against_host(call, causal=call.causal)
    if call.cache.is_paged:
        out, lse = paged.attend(call, table, queries, keys, kv_heads=1)
    else:
        out, lse = unpaged.attend(call, queries, keys, kv_heads=1)
    fused.store(call, rows, out, lse)


def _declines_sparse(call: hal.MLACall) -> Iterator[str]:
    yield from needs_half(call.out)
    yield from needs_pages(call.cache)
    yield from _limits(call)
    yield from _needs_rows(call) if call.cache.is_quantized else needs_contiguous(**parts_of(call.cache))
    if call.positions is not None and not call.cache.is_paged:  # see `sparse_mla` on the length of the keys
        yield from needs_at_most(
            "positions in a row, the unpaged cache's tokens", call.positions.shape[1], call.cache.pages
        )
    if call.sinks is not None and platform.family() != "A5":
        yield f"needs a chip of the family A5 for sinks, got {platform.family()}"
    elif call.sinks is not None and not platform.takes("npu_sparse_flash_attention", "sinks"):
        yield "needs a newer torch-npu for sinks, such as 2.10.0.post7"


def _needs_rows(call: hal.MLACall) -> Iterator[str]:
    cache = call.cache
    yield from needs("queries and rope parts", {call.out.dtype, cache.rope.dtype}, [{torch.bfloat16}], "in bf16")
    if not (cache.is_paged and cache.has_scales_last and cache.latent.stride()[:2] == (cache.page_size * ROW, ROW)):
        yield f"needs a quantized cache in contiguous pages of {ROW}-byte rows, as from_packed(scales_last=True) takes"
    if cache.is_fp8 and platform.family() != "A5":
        yield f"needs a chip of the family A5 for FP8, got {platform.family()}"
    if call.sinks is not None:
        yield "needs no sinks on a quantized cache"


@aclnn("sparse_mla", options=[*OPTIONS, "sinks", "fp8_tiles", "int8"], declines=_declines_sparse)
def sparse_mla(call: hal.MLACall) -> None:
    assert call.positions is not None
    batch, cache, heads, k = call.batch, call.cache, call.out.shape[1], call.positions.shape[1]
    layout = marks.on_device(call, reads_all_keys=False)
    positions = call.positions if batch.shard is None else batch.shard.to_local(call.positions)
    is_valid = (positions >= 0) & (positions < layout.kv_lens.index_select(0, layout.sequence_of_row)[:, None])
    is_broken = marks.sparse_rows(layout, positions, is_valid, cache.page_size)
    if cache.is_paged:
        # The kernel reads no more of a row's positions than the sequence has keys, and so would drop repeated ones.
        more = -(-k // cache.page_size) - layout.table_or_starts.shape[1]
        table = pad(layout.table_or_starts, (0, more)) if more > 0 else layout.table_or_starts
        q_ends, kv_lens = layout.q_ends, layout.kv_lens.clamp(min=k)
    else:  # all queries are one sequence, whose keys are the whole cache
        positions = positions + layout.table_or_starts.index_select(0, layout.sequence_of_row)[:, None]
        table, q_ends, kv_lens = None, layout.q_ends[-1:], layout.q_ends.new_full((1,), cache.pages)
    positions = _valid_first(positions, is_valid)
    out = (_sparse_quantized if cache.is_quantized else _sparse)(
        call,
        sparse_indices=positions[:, None],
        scale_value=call.scale,
        block_table=table,
        actual_seq_lengths_query=q_ends,
        actual_seq_lengths_kv=kv_lens,
        sparse_block_size=1,
        layout_query="TND",
        layout_kv="PA_BSND" if call.cache.is_paged else "TND",
        sparse_mode=0,  # no causal mask
        attention_mode=2,  # absorbed
    )
    is_empty = positions[:, :1, None] < 0  # the kernel may leave such a row as it is
    call.out.copy_(out[:, :heads].masked_fill_(is_empty, 0).masked_fill_(is_broken[:, None, None], math.nan))


def _sparse(call: hal.MLACall, **arguments: Any) -> torch.Tensor:
    arguments |= _queries(call, any_heads=platform.family() == "A5") | _keys(call.cache, head_axis=-2)
    if call.sinks is not None:
        arguments["sinks"] = call.sinks.float().contiguous()
    out: torch.Tensor = torch.ops.npu.npu_sparse_flash_attention(**arguments)[0]
    return out


def _sparse_quantized(call: hal.MLACall, **arguments: Any) -> torch.Tensor:
    latent, query = call.cache.latent, torch.cat(list(_queries(call).values()), 2)
    rows = latent.as_strided((*latent.shape[:2], 1, ROW), (*latent.stride()[:2], ROW, 1))
    out: torch.Tensor = torch.ops.npu.npu_kv_quant_sparse_flash_attention(
        query, rows, rows, key_quant_mode=PER_TILE, value_quant_mode=PER_TILE, **arguments
    )
    return out


def _valid_first(positions: torch.Tensor, is_valid: torch.Tensor) -> torch.Tensor:
    """Return contiguous int32 rows that hold the valid positions in their order, and then -1."""
    tokens, k = positions.shape
    counts = is_valid.cumsum(1, dtype=torch.int32)  # int64 would be scanned on the slow AI CPU
    columns = (counts - 1).masked_fill_(~is_valid, k).long()  # an extra column takes the invalid ones
    packed = positions.new_full((tokens, k + 1), -1, dtype=torch.int32).scatter_(1, columns, positions.int())
    return packed[:, :k].contiguous()
