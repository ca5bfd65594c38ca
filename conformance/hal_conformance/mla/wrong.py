"""Deliberately wrong kernels for `mla_prefill`, `mla_decode` and `sparse_mla`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

import hal_reference
from hal import MLACall, MLAPrefillCall
from hal_conformance.attention.wrong import (
    cut_to_the_table,
    to_tf32,
    unhinted_batch,
    with_clamped_pages,
    with_the_host_s_lengths,
)
from hal_conformance.harness.wrong import declarer

_prefill, _decode, _sparse = declarer("mla_prefill"), declarer("mla_decode"), declarer("sparse_mla")


def _right(call: MLACall | MLAPrefillCall, **changes: Any) -> None:
    getattr(hal_reference, call.op)(call._replace(**changes))


def _with_cache(call: MLACall, **changes: Any) -> None:
    _right(call, cache=dataclasses.replace(call.cache, **changes))


def _with_tile_scales(call: MLACall, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    scales = call.cache.tile_scales
    _with_cache(call, scales=call.cache.scales if scales is None else change(scales))


def _positions(call: MLACall) -> torch.Tensor:
    assert call.positions is not None
    return call.positions


# The cache


@_decode
def reads_the_first_tile_s_scale(call: MLACall) -> None:
    _with_tile_scales(call, lambda scales: scales[..., :1].expand_as(scales))


@_decode
def rounds_scales_to_bf16(call: MLACall) -> None:
    _with_tile_scales(call, lambda scales: scales.bfloat16().float())


@_decode
def takes_scales_for_powers_of_two(call: MLACall) -> None:
    _with_tile_scales(call, lambda scales: scales.log2().floor().exp2())


@_decode
def leaves_fp8_rope_unscaled(call: MLACall) -> None:
    rope = call.cache.rope
    _with_cache(call, rope=rope.float() if rope.itemsize == 1 else rope)


@_decode
def flushes_fp8_subnormals(call: MLACall) -> None:
    latent = call.cache.latent
    if call.cache.is_fp8:
        latent = latent.float().where(latent.float().abs() >= 2**-6, 0).to(latent.dtype)
    _with_cache(call, latent=latent)


@_decode
def reads_fp8_queries_as_e5m2(call: MLACall) -> None:
    parts = {name: getattr(call, name) for name in ("q_latent", "q_rope") if call.fp8_q}
    _right(call, **{name: part.view(torch.float8_e5m2).bfloat16() for name, part in parts.items()})


@_decode
def rounds_the_result_of_fp8_queries(call: MLACall) -> None:
    _right(call)
    if call.fp8_q:
        call.out.copy_(call.out.to(call.q_latent.dtype))


@_decode
def wraps_page_offsets(call: MLACall) -> None:
    table, stride = call.batch.page_table, call.cache.latent.stride(0)
    wrapped = table if table is None else table.long() * stride % 2**32 // stride
    _right(call, batch=unhinted_batch(call.batch, page_table=wrapped))


# Heads, masks and shards


@_decode
def serves_whole_blocks_of_64_heads(call: MLACall) -> None:
    _right(call)
    call.out[:, max(call.out.shape[1] // 64, 1) * 64 :] = 0


@_decode
def drafts_see_each_other(call: MLACall) -> None:
    _right(call, causal=False)


@_decode
def counts_back_from_the_local_length(call: MLACall) -> None:
    shard, lengths = call.batch.shard, call.batch.kv_lens
    _right(
        call, batch=unhinted_batch(call.batch, shard=None, kv_lens=shard.local_lengths(lengths) if shard else lengths)
    )


# Broken bounds


@_decode
def cuts_at_the_table_s_end(call: MLACall) -> None:
    _right(call, batch=cut_to_the_table(call))


@_sparse
def clamps_pages(call: MLACall) -> None:
    _right(call, batch=with_clamped_pages(call))


@_prefill
def trusts_the_host_s_lengths(call: MLAPrefillCall) -> None:
    _right(call, batch=with_the_host_s_lengths(call.batch))


# Sparse positions


@_sparse
def clamps_padding_to_the_first_key(call: MLACall) -> None:
    _right(call, positions=_positions(call).clamp(min=0))


@_sparse
def stops_at_the_first_hole(call: MLACall) -> None:
    _right(call, positions=_positions(call).masked_fill((_positions(call) < 0).cumsum(1) > 0, -1))


@_sparse
def counts_a_repeat_once(call: MLACall) -> None:
    positions = _positions(call).sort().values
    positions[:, 1:][positions.diff() == 0] = -1
    _right(call, positions=positions)


@_sparse
def trusts_positions(call: MLACall) -> None:
    _right(call, batch=unhinted_batch(call.batch, kv_lens=call.batch.kv_lens + 1))


@_sparse
def truncates_positions(call: MLACall) -> None:
    _right(call, positions=_positions(call).int())


@_sparse
def takes_positions_to_be_local(call: MLACall) -> None:
    shard = call.batch.shard
    _right(call, positions=shard.to_global(_positions(call)) if shard else call.positions)


# The expansion


@_prefill
def expands_in_tf32(call: MLAPrefillCall) -> None:
    weight = call.kv_b_proj
    _right(call, kv_b_proj=to_tf32(weight) if isinstance(weight, torch.Tensor) else weight)


@_prefill
def takes_the_weight_to_be_packed(call: MLAPrefillCall) -> None:
    weight = call.kv_b_proj
    _right(call, kv_b_proj=weight.as_strided(weight.shape, (weight.shape[1], 1)) if torch.is_tensor(weight) else weight)


@_prefill
def hands_the_layer_whole_pages(call: MLAPrefillCall) -> None:
    given, unused = call.kv_b_proj, call.cache.latent[0].to(call.q.dtype)
    padded = (lambda latents: given(torch.cat([latents, unused]))[: len(latents)]) if callable(given) else given
    _right(call, kv_b_proj=padded)


@_prefill
def expands_the_whole_context(call: MLAPrefillCall) -> None:
    call.q.new_zeros(int(call.batch.kv_lens.max()), call.kv_b_proj.shape[0])
    _right(call)


@_prefill
def reports_one_chunk_s_lse(call: MLAPrefillCall) -> None:
    _right(call)
    chunk = call.workspace_bytes // (call.kv_b_proj.shape[0] * call.q.itemsize)
    if call.lse is not None:
        call.lse.sub_(math.log(-(-int(call.batch.kv_lens.max()) // chunk)))
