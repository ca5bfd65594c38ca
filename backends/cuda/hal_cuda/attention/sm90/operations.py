"""`hopper`: the attention operations for sm90, and the calls that they leave to the Triton kernels."""

from collections.abc import Iterator

import torch

import hal
from hal_cuda.attention import compressed, mla, paged
from hal_cuda.attention.params import MAX_SOFTCAP, Traits, needs_biased
from hal_cuda.attention.sm90.compressed import Compressed, declines_lookups
from hal_cuda.attention.sm90.mla_planners import Decode, Sparse
from hal_cuda.attention.sm90.paged_planner import Paged
from hal_cuda.attention.sm90.schedules import Persistent
from hal_cuda.attention.triton import mla_prefill
from hal_cuda.common.declaring import hopper_kernel
from hal_cuda.common.sm90.layout import CHUNK
from hal_cuda.compile.binding import Planner

OPTIONS = ("unpaged", "table_rows", "shard", "fp8", "lse")
PAGED_OPTIONS = (*OPTIONS, "noncausal", "window", "softcap", "sinks", "key_ranges", "tree_mask")
MAX_HEAD_SIZE = 256


def _declines_traits(
    traits: Traits, dtype: torch.dtype, scale: float | torch.Tensor, has_fp8_rows: bool = False
) -> Iterator[str]:
    if dtype.itemsize != 2:
        yield f"needs bf16 or fp16 queries, got {dtype}"
    sizes = traits.key_size, traits.rope_size, traits.value_size
    if not traits.aligned or any(size % (16 if has_fp8_rows else 8) for size in sizes):
        yield "needs rows of channels that are contiguous, and start and end at multiples of 16 bytes"
    if not isinstance(scale, torch.Tensor) and needs_biased(scale):
        yield f"needs a scale above 0, got {scale}"


def _declines_paged(call: hal.AttentionCall) -> Iterator[str]:
    yield from paged.declines(call, MAX_HEAD_SIZE)
    yield from _declines_traits(paged.traits_of(call), call.q.dtype, call.scale, call.cache.is_fp8)
    if (call.softcap or 0) > MAX_SOFTCAP:
        yield f"needs a softcap of at most {MAX_SOFTCAP}, got {call.softcap}"


def _declines_latents(call: hal.MLACall) -> Iterator[str]:
    cache, dtype = call.cache, call.out.dtype
    yield from _declines_traits(mla.traits_of(call), dtype, call.scale, cache.rope.itemsize == 1)
    yield from mla.declines_ragged_trees(call)
    if not 2 * CHUNK <= cache.latent_size <= mla.MAX_LATENT_SIZE or cache.rope_size > CHUNK:
        allowed = f"a latent of {2 * CHUNK} to {mla.MAX_LATENT_SIZE} and a rope part of at most {CHUNK}"
        yield f"needs {allowed}, got {cache.latent_size} and {cache.rope_size}"
    if cache.tile_scales is None and cache.rope.dtype != cache.latent.dtype:
        yield f"needs a rope part of the latent's dtype, {cache.latent.dtype}, got {cache.rope.dtype}"
    if cache.tile_scales is not None and cache.rope.dtype != dtype:
        yield f"needs a rope part of the queries' dtype, {dtype}, got {cache.rope.dtype}"
    if cache.tile_scales is not None and (cache.tile_scales.stride(-1) != 1 or max(cache.tile_scales.stride()) >> 32):
        yield "needs each token's scales side by side"


def _declines_compressed(call: hal.CompressedAttentionCall) -> Iterator[str]:
    yield from compressed.declines(call, multiple=CHUNK)
    yield from declines_lookups(call)
    yield from _declines_traits(compressed.traits_of(call), call.q.dtype, call.scale)
    if call.q.shape[2] < 2 * CHUNK:
        yield f"needs rows of at least {2 * CHUNK} channels, got {call.q.shape[2]}"
    if call.cache.rope.dtype != call.q.dtype:
        yield f"needs a rope part of the queries' dtype, {call.q.dtype}, got {call.cache.rope.dtype}"


def _declines_prefill(call: hal.MLAPrefillCall) -> Iterator[str]:
    yield from mla_prefill.declines(call)
    yield from _declines_traits(mla_prefill.traits_of(call), call.q.dtype, call.scale)


@hopper_kernel("chunked_prefill", options=PAGED_OPTIONS, declines=_declines_paged)
def hopper_chunked_prefill(call: hal.AttentionCall) -> Planner[hal.AttentionCall]:
    return Paged(call).plan


@hopper_kernel("decode", options=PAGED_OPTIONS, declines=_declines_paged)
def hopper_decode(call: hal.AttentionCall) -> Planner[hal.AttentionCall]:
    return Paged(call).plan


@hopper_kernel(
    "mla_decode",
    options=(*OPTIONS, "fp8_tiles", "noncausal", "ragged", "fp8_q", "tree_mask"),
    declines=_declines_latents,
)
def hopper_mla_decode(call: hal.MLACall) -> Planner[hal.MLACall]:
    return Decode(call).plan


@hopper_kernel("sparse_mla", options=(*OPTIONS, "fp8_tiles", "sinks"), declines=_declines_latents)
def hopper_sparse_mla(call: hal.MLACall) -> Planner[hal.MLACall]:
    return Sparse(call).plan


@hopper_kernel(
    "mla_prefill",
    options=(*OPTIONS, "fp8_tiles", "layer", "noncausal"),
    declines=_declines_prefill,
    batch_invariant=False,
)
def hopper_mla_prefill(call: hal.MLAPrefillCall) -> Planner[hal.MLAPrefillCall]:
    return mla_prefill.MLAPrefill(call, Persistent).plan


@hopper_kernel("compressed_attention", options=compressed.OPTIONS, declines=_declines_compressed)
def hopper_compressed_attention(call: hal.CompressedAttentionCall) -> Planner[hal.CompressedAttentionCall]:
    return Compressed(call).plan
