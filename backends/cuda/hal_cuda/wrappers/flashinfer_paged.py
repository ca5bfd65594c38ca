"""`flashinfer_paged`: `chunked_prefill` and `decode` through FlashInfer's paged prefill, with its `fa2` backend.

That backend runs on every architecture, and loads zeros for the slots past a sequence's end.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import hal
from hal_cuda.compile.binding import Planner
from hal_cuda.libraries import FLASHINFER
from hal_cuda.topk.wrapping import load
from hal_cuda.wrappers import declaring, flashinfer_plans
from hal_cuda.wrappers.guard import Planned

HEAD_SIZES = (64, 128, 256)


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    dtype: torch.dtype
    scale: Any
    causal: bool
    softcap: float | None

    def plan(self, workspace: torch.Tensor, lengths: flashinfer_plans.Lengths, staged: Planned) -> Any:
        library = load("flashinfer", "BatchPrefillWithPagedKVCacheWrapper", advice=FLASHINFER.advice)
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace, kv_layout="NHD", backend="fa2")
        lengths = _with_keyless_queries_apart(lengths) if self.causal else lengths
        wrapper.plan(
            qo_indptr=lengths.q_starts,
            paged_kv_indptr=lengths.page_starts,
            paged_kv_indices=staged.pages,  # on the device already, so the wrapper keeps this tensor and not a copy
            paged_kv_last_page_len=lengths.kv_lens - (lengths.page_starts.diff() - 1).clamp(min=0) * self.page_size,
            num_qo_heads=self.heads,
            num_kv_heads=self.kv_heads,
            head_dim_qk=self.head_size,
            page_size=self.page_size,
            causal=self.causal,
            sm_scale=self.scale,
            logits_soft_cap=self.softcap,
            q_data_type=self.dtype,
        )
        return wrapper

    def run(self, wrapper: Any, call: hal.AttentionCall, rows: slice) -> None:
        pages = call.cache.k.detach(), call.cache.v.detach()
        wrapper.run(call.q.detach()[rows], pages, out=call.out.detach()[rows])


def _with_keyless_queries_apart(lengths: flashinfer_plans.Lengths) -> flashinfer_plans.Lengths:
    """Make the queries that see no key a sequence of their own. Otherwise FlashInfer's causal mask is wrong."""
    q_starts, page_starts, kv_lens = lengths
    keyless = (q_starts.diff() - kv_lens).clamp(min=0)
    if not keyless.any():
        return lengths
    return flashinfer_plans.Lengths(
        torch.cat([torch.stack([q_starts[:-1], q_starts[:-1] + keyless], 1).flatten(), q_starts[-1:]]),
        page_starts.repeat_interleave(2)[:-1],
        torch.stack([torch.zeros_like(kv_lens), kv_lens], 1).flatten(),
    )


def _declines(call: hal.AttentionCall) -> Iterator[str]:
    k, v = call.cache.k, call.cache.v
    yield from declaring.declines(call, call.q, k, v)
    if k.shape[-1] not in HEAD_SIZES or k.shape != v.shape:
        yield f"needs one head size, among {HEAD_SIZES}, got {k.shape[-1]} and {v.shape[-1]}"
    elif k.stride() != v.stride():
        yield f"needs keys and values with the same strides, got {k.stride()} and {v.stride()}"


def _specialize(call: hal.AttentionCall) -> Planner[hal.AttentionCall]:
    (_, heads, size), cache = call.q.shape, call.cache
    layer = Layer(heads, cache.kv_heads, size, cache.page_size, call.q.dtype, call.scale, call.causal, call.softcap)
    return flashinfer_plans.planner(call, layer)


_declare = declaring.kernel(
    FLASHINFER,
    "flashinfer_paged",
    options=(*declaring.OPTIONS, "softcap"),
    declines=_declines,
    needs_host_lengths=True,
)
flashinfer_chunked_prefill = _declare("chunked_prefill")(_specialize)
flashinfer_decode = _declare("decode")(_specialize)
