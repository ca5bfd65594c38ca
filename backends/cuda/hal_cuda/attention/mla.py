"""`mla_decode` and `sparse_mla` as the kernels see them: MLA in its absorbed form.

Both are a split-KV decode with one KV head. A key is the latent and the rope part, and the value is the latent again,
read once. In a sparse call each query is a sequence of its own, with its positions for a page table.
"""

from collections.abc import Iterator

import hal
from hal_cuda import platform
from hal_cuda.attention.params import (
    NO_SCALE,
    AttentionParams,
    Pages,
    Scale,
    Traits,
    allows_vectors,
    masks,
    needs_biased,
    pages,
    rows,
    scale,
)
from hal_cuda.common.arguments import Field, Int32, divisor, field, int32, vector, vector_of
from hal_cuda.common.sequences import UNBOUNDED, Absent, Sequences, describe_sequences, matrix

MAX_LATENT_SIZE, MAX_ROPE_SIZE = 512, 128


def describe_cache(call: hal.MLACall | hal.MLAPrefillCall) -> tuple[Pages, Pages | Absent, Pages | Absent, Scale]:
    """Return the latents, the rope parts, the scales for each token, and the one scale for all tokens."""
    cache, scales = call.cache, field(call, "cache.scales")
    latent = pages(field(call, "cache.latent"), cache.is_paged)
    rope = pages(field(call, "cache.rope"), cache.is_paged) if cache.rope_size else ()
    if cache.tile_scales is None:
        return latent, rope, (), scale(scales)
    return latent, rope, pages(scales, cache.is_paged), NO_SCALE


def _one_sequence_each(positions: Field) -> Sequences:
    tokens, none = int32("tokens"), vector(None)
    return Sequences(
        size=tokens,
        tokens=tokens,
        q_len=Int32(1),
        q_starts=none,
        kv_lens=none,
        table_rows=none,
        row_count=tokens,
        table=matrix(positions),
        wide_table=Int32(positions.value.itemsize == 8),
        capacity=Int32(positions.value.shape[1]),
        pages=Int32(0),
        page_size=divisor(1),
        shard=(),
    )


def describe(call: hal.MLACall) -> AttentionParams:
    batch, is_sparse = describe_sequences(call), call.positions is not None
    latent, rope, tile_scales, cache_scale = describe_cache(call)
    return AttentionParams(
        batch=_one_sequence_each(field(call, "positions")) if is_sparse else batch,
        kv_heads=Int32(1),
        group=divisor(call.out.shape[1]),
        q=rows(field(call, "q_latent")),
        k=latent,
        v=(),
        out=rows(field(call, "out")),
        lse=matrix(field(call, "lse")),
        scale=scale(field(call, "scale")),
        k_scale=cache_scale,
        v_scale=cache_scale,
        sinks=vector_of(field(call, "sinks")),
        window_right=Int32(0 if call.causal else UNBOUNDED),
        q_rope=rows(field(call, "q_rope")) if rope else (),
        k_rope=rope,
        tile_scales=tile_scales,
        sparse_batch=batch if is_sparse else (),
        masks=masks(Field("key_ranges", None), field(call, "tree_mask")),
    )


def traits_of(call: hal.MLACall) -> Traits:
    cache = call.cache
    latent, rope, _ = cache.paged()
    aligned = allows_vectors([call.q_latent, call.out], [latent])
    return Traits(
        keys="cached" if call.positions is None else "sparse",
        key_size=cache.latent_size,
        rope_size=cache.rope_size,
        value_size=cache.latent_size,
        aligned=aligned and (not cache.rope_size or allows_vectors([call.q_rope], [rope])),
        biased=needs_biased(call.scale),
        masked=call.tree_mask is not None,
        fp8=cache.is_fp8,
        native_fp8=cache.is_fp8 and platform.gpu(call.device).has_fp8,
        fp8_q=call.fp8_q,
        int8=cache.is_int8,
        unscaled_rope=cache.tile_scales is None and rope.dtype != latent.dtype,
    )


def declines_sizes(call: hal.MLACall | hal.MLAPrefillCall) -> Iterator[str]:
    if call.cache.latent_size > MAX_LATENT_SIZE:
        yield f"needs a latent of at most {MAX_LATENT_SIZE}, got {call.cache.latent_size}"
    if call.cache.rope_size > MAX_ROPE_SIZE:
        yield f"needs a rope part of at most {MAX_ROPE_SIZE}, got {call.cache.rope_size}"


def declines_ragged_trees(call: hal.MLACall) -> Iterator[str]:
    """A ragged batch is divided into short runs, and a run does not know where its sequence's tree starts."""
    if call.ragged and call.tree_mask is not None:
        yield "needs at most T // B queries in each sequence with a tree_mask"
