"""`chunked_prefill` and `decode` as the kernels see them, and which sequences get which schedule.

A sequence with few queries would leave the chip idle, so its keys are split across CTAs (split-KV). One with many is
tiled by its queries. A mixed batch launches both schedules, and each picks its own sequences on the device.
"""

from collections.abc import Iterator
from typing import NamedTuple

import hal
from hal_cuda import platform
from hal_cuda.attention.params import (
    AttentionParams,
    Bias,
    Traits,
    allows_vectors,
    masks,
    needs_biased,
    pages,
    rows,
    scale,
)
from hal_cuda.common.arguments import Int32, divisor, field, vector_of
from hal_cuda.common.sequences import UNBOUNDED, BatchSizes, batch_sizes, describe_sequences, matrix

DECODE_ROWS = 256  # a decode uses split-KV up to this many rows (queries times heads) for each KV head


def _is_biased(call: hal.AttentionCall) -> bool:
    return call.softcap is not None or call.alibi_slopes is not None or needs_biased(call.scale)


def describe(call: hal.AttentionCall) -> AttentionParams:
    cache, window = call.cache, UNBOUNDED if call.window is None else call.window - 1
    return AttentionParams(
        batch=describe_sequences(call),
        kv_heads=Int32(cache.kv_heads),
        group=divisor(call.q.shape[1] // cache.kv_heads),
        q=rows(field(call, "q")),
        k=pages(field(call, "cache.k"), cache.is_paged),
        v=pages(field(call, "cache.v"), cache.is_paged),
        out=rows(field(call, "out")),
        lse=matrix(field(call, "lse")),
        scale=scale(field(call, "scale")),
        k_scale=scale(field(call, "cache.k_scale")),
        v_scale=scale(field(call, "cache.v_scale")),
        sinks=vector_of(field(call, "sinks")),
        window_right=Int32(0 if call.causal else window),
        window_left=Int32(window),
        bias=Bias(call.softcap or 0.0, vector_of(field(call, "alibi_slopes"))) if _is_biased(call) else (),
        masks=masks(field(call, "key_ranges"), field(call, "tree_mask")),
    )


def traits_of(call: hal.AttentionCall) -> Traits:
    cache = call.cache
    return Traits(
        key_size=cache.k.shape[-1],
        value_size=cache.v.shape[-1],
        aligned=allows_vectors([call.q, call.out], [*cache.paged()]),
        biased=_is_biased(call),
        masked=call.key_ranges is not None or call.tree_mask is not None,
        fp8=cache.is_fp8,
        native_fp8=cache.is_fp8 and platform.gpu(call.device).has_fp8,
        int8=cache.is_int8,
    )


class Division(NamedTuple):
    """How a batch is divided between the two schedules."""

    max_short: int  # a sequence with at most this many queries is short, and uses split-KV
    has_long: bool  # whether some sequence may be long
    has_short: bool


def sizes_of(call: hal.AttentionCall) -> BatchSizes:
    """Return a call's sizes. A `chunked_prefill` with a `max_q_len` of 1 counts as a decode.

    One with a larger bound does not, since it would need a kernel compiled for each of a decode's tile heights.
    """
    sizes = batch_sizes(call, is_decode=call.op == "decode")
    return sizes._replace(most_queries=1) if call.batch.max_q_len == 1 and call.op != "decode" else sizes


def divide_batch(call: hal.AttentionCall, sizes: BatchSizes, group: int, short_rows: int) -> Division:
    """Outside a decode, a sequence is short if it has at most `short_rows` rows for each KV head."""
    if sizes.most_queries * group <= DECODE_ROWS:
        return Division(sizes.most_queries, False, True)
    max_short = max(1, short_rows // group)
    if call.batch.q_starts is not None:
        return Division(max_short, True, True)
    return Division(max_short, sizes.q_len > max_short, sizes.q_len <= max_short)


def declines(call: hal.AttentionCall, max_head_size: int) -> Iterator[str]:
    if (size := max(call.cache.k.shape[-1], call.cache.v.shape[-1])) > max_head_size:
        yield f"needs head sizes of at most {max_head_size}, got {size}"
