"""The CUDA backend. Importing it declares the kernels; each imports its compiler on its first call."""

import hal
from hal_cuda import platform
from hal_cuda.attention.merge import merge_attention
from hal_cuda.attention.paged import chunked_prefill, decode
from hal_cuda.attention.write import write_kv
from hal_cuda.reference import torch_chunked_prefill, torch_decode, torch_merge_attention, torch_topk, torch_write_kv
from hal_cuda.topk.cooperative import cooperative
from hal_cuda.topk.deep_select import deep_select
from hal_cuda.topk.flashinfer import flashinfer
from hal_cuda.topk.per_row import per_row
from hal_cuda.topk.persistent import persistent

HAL_CONTRACT = 1

__all__ = [
    "chunked_prefill",
    "cooperative",
    "decode",
    "deep_select",
    "flashinfer",
    "hal_backend",
    "merge_attention",
    "per_row",
    "persistent",
    "torch_chunked_prefill",
    "torch_decode",
    "torch_merge_attention",
    "torch_topk",
    "torch_write_kv",
    "write_kv",
]


@hal.hookimpl
def hal_backend() -> hal.Platform:
    return platform.describe()
