"""Attention through outside libraries.

A library trusts its lengths and page tables, and leaves some rows undefined. `guard` keeps our contract around it.
`varlen` has what the two FlashAttentions share, and `flashinfer_plans` what FlashInfer's two kernels share.
"""

from hal_cuda.wrappers.flash_attn_2 import flash_attn_2_chunked_prefill, flash_attn_2_decode
from hal_cuda.wrappers.flash_attn_4 import flash_attn_4_chunked_prefill, flash_attn_4_decode
from hal_cuda.wrappers.flashinfer_mla import flashinfer_mla_decode
from hal_cuda.wrappers.flashinfer_paged import flashinfer_chunked_prefill, flashinfer_decode

__all__ = [
    "flash_attn_2_chunked_prefill",
    "flash_attn_2_decode",
    "flash_attn_4_chunked_prefill",
    "flash_attn_4_decode",
    "flashinfer_chunked_prefill",
    "flashinfer_decode",
    "flashinfer_mla_decode",
]
