"""`flash_attn_4`: `chunked_prefill` and `decode` through FlashAttention-4, from its own package or else from vLLM."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

import hal
from hal_cuda import libraries
from hal_cuda.compile.binding import Planner
from hal_cuda.libraries import FLASH_ATTN_4
from hal_cuda.topk.wrapping import load
from hal_cuda.wrappers import declaring, varlen
from hal_cuda.wrappers.guard import Varlen

# A larger page can be a whole tile of keys. TMA then loads the slots past a sequence's end, which may hold NaN.
MAX_PAGE_SIZE = 32
# The head sizes above 64 that it has on every architecture. Others can be wrong: on sm90, 80 without a causal mask.
LARGE_HEADS = ((128, 128), (192, 128), (256, 256))


@functools.cache
def _forward() -> Any:
    """Return the function that vLLM calls too. The public one of `flash-attn-4` takes no `out`."""
    package = "flash_attn" if libraries.version("flash-attn-4") else "vllm.vllm_flash_attn"
    return load(f"{package}.cute.interface", "_flash_attn_fwd", advice=FLASH_ATTN_4.advice)._flash_attn_fwd


def _declines(call: hal.AttentionCall) -> Iterator[str]:
    cache = call.cache
    yield from declaring.declines(call, call.q, cache.k, cache.v)
    sizes = cache.k.shape[-1], cache.v.shape[-1]
    if sizes not in LARGE_HEADS and any(size % 16 or size > 64 for size in sizes):
        yield f"needs head sizes that are multiples of 16 up to 64, or one of {LARGE_HEADS}, got {sizes}"
    if cache.page_size > MAX_PAGE_SIZE:
        yield f"needs a page size of at most {MAX_PAGE_SIZE}, got {cache.page_size}"


def _attend(call: hal.AttentionCall, staged: Varlen, bounds: varlen.Bounds) -> torch.Tensor | None:
    _, lse, *_ = _forward()(
        call.q.detach(),
        call.cache.k.detach(),
        call.cache.v.detach(),
        cu_seqlens_q=staged.q_starts,
        seqused_q=staged.q_lens,  # so that no sequence exceeds `max_seqlen_q`, on which its schedules rely
        seqused_k=staged.kv_lens,
        max_seqlen_q=bounds.queries,
        max_seqlen_k=bounds.keys,
        page_table=staged.pages,
        softmax_scale=call.scale,
        causal=call.causal,
        softcap=call.softcap,
        num_splits=0,  # its own choice
        return_lse=call.lse is not None,
        out=call.out.detach(),
    )
    return None if call.lse is None else lse.contiguous()


def _specialize(call: hal.AttentionCall) -> Planner[hal.AttentionCall]:
    return varlen.planner(call, _attend)


# It has sinks too, but a large one overflows its LSE.
_declare = declaring.kernel(
    FLASH_ATTN_4,
    "flash_attn_4",
    _forward,
    options=(*declaring.OPTIONS, "lse", "softcap"),
    declines=_declines,
)
flash_attn_4_chunked_prefill = _declare("chunked_prefill")(_specialize)
flash_attn_4_decode = _declare("decode")(_specialize)
