"""`mla_prefill`: the keys are expanded in rounds, and the fused attention runs on each round."""

import functools
from collections.abc import Iterator

import torch

import hal
from hal_npu import fused, marks, rounds
from hal_npu.declaring import aclnn, needs_head_sizes
from hal_reference import CacheSlots, expand_latents, mla_row_bytes, read_mla_rows

BYTES_PER_CHANNEL = 4  # of a head: as expanded, and as key or value


def _declines(call: hal.MLAPrefillCall) -> Iterator[str]:
    yield from rounds.limits(call)
    yield from needs_head_sizes((call.q.shape[2], call.out.shape[2]), is_paged=False)  # as expanded


@aclnn(
    "mla_prefill",
    options=["unpaged", "table_rows", "shard", "fp8", "fp8_tiles", "int8", "layer", "noncausal", "lse"],
    declines=_declines,
    needs_host_lengths=True,
)
def mla_prefill(call: hal.MLAPrefillCall) -> None:
    table, rows = marks.against_host(call, causal=call.causal)
    _, heads, size = call.q.shape
    bytes_per_key = mla_row_bytes(call.cache) + heads * (size + call.out.shape[2]) * BYTES_PER_CHANNEL
    keys = rounds.Keys(functools.partial(_expand, call), heads, bytes_per_key, call.scale)
    fused.store(call, rows, *rounds.attend(call, table, keys))


def _expand(call: hal.MLAPrefillCall, slots: CacheSlots) -> dict[str, torch.Tensor]:
    projection, cache, (_, heads, size) = call.kv_b_proj, call.cache, call.q.shape
    latents, rope = read_mla_rows(cache, slots).to(call.q.dtype).split([cache.latent_size, cache.rope_size], 1)
    expanded = (
        expand_latents(projection, latents)
        if isinstance(projection, torch.Tensor)
        else projection(latents.contiguous())
    )
    nope, value = expanded.reshape(len(latents), heads, -1).split([size - cache.rope_size, call.out.shape[2]], 2)
    return {"key": torch.cat([nope, rope[:, None].expand(-1, heads, -1)], 2), "value": value.contiguous()}
