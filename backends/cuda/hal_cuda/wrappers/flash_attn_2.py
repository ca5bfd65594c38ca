"""`flash_attn_2`: `chunked_prefill` and `decode` through the FlashAttention-2 that vLLM ships, built for sm80."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

import hal
from hal_cuda.compile.binding import Planner
from hal_cuda.libraries import FLASH_ATTN_2
from hal_cuda.topk.wrapping import load
from hal_cuda.wrappers import declaring, varlen
from hal_cuda.wrappers.guard import Varlen

MAX_HEAD_SIZE = 256


@functools.cache
def _forward() -> Any:
    library = load("vllm.vllm_flash_attn", "flash_attn_varlen_func", "FA2_AVAILABLE", advice=FLASH_ATTN_2.advice)
    if not library.FA2_AVAILABLE:
        raise hal.Unsupported(f"vLLM's extension for FlashAttention-2 does not load: {FLASH_ATTN_2.advice}")
    return library.flash_attn_varlen_func


def _declines(call: hal.AttentionCall) -> Iterator[str]:
    cache = call.cache
    yield from declaring.declines(call, call.q, cache.k, cache.v)
    if (size := cache.k.shape[-1]) != cache.v.shape[-1] or size % 8 or size > MAX_HEAD_SIZE:
        yield f"needs one head size, a multiple of 8 up to {MAX_HEAD_SIZE}, got {size} and {cache.v.shape[-1]}"
    if cache.page_size % 16:
        yield f"needs a page size that is a multiple of 16, got {cache.page_size}"


def _attend(call: hal.AttentionCall, staged: Varlen, bounds: varlen.Bounds) -> torch.Tensor | None:
    _, lse = _forward()(
        call.q.detach(),
        call.cache.k.detach(),
        call.cache.v.detach(),
        max_seqlen_q=bounds.queries,
        cu_seqlens_q=staged.q_starts,
        max_seqlen_k=bounds.keys,
        seqused_k=staged.kv_lens,
        block_table=staged.pages,
        softmax_scale=call.scale,
        causal=call.causal,
        softcap=call.softcap or 0.0,
        return_softmax_lse=True,  # it computes the LSE in any case
        out=call.out.detach(),
        fa_version=2,
    )
    return None if call.lse is None else lse.contiguous()


def _specialize(call: hal.AttentionCall) -> Planner[hal.AttentionCall]:
    return varlen.planner(call, _attend)


# It has ALiBi too, but under a causal mask it shifts each row's scores, and with them the LSE.
_declare = declaring.kernel(
    FLASH_ATTN_2,
    "flash_attn_2",
    _forward,
    options=(*declaring.OPTIONS, "lse", "softcap"),
    declines=_declines,
)
flash_attn_2_chunked_prefill = _declare("chunked_prefill")(_specialize)
flash_attn_2_decode = _declare("decode")(_specialize)
