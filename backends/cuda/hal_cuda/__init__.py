"""The CUDA backend. Importing it declares the kernels; each imports its compiler on its first call."""

import hal
from hal_cuda import platform
from hal_cuda.attention.merge import merge_attention
from hal_cuda.attention.write import write_kv
from hal_cuda.topk.cooperative import cooperative
from hal_cuda.topk.deep_select import deep_select
from hal_cuda.topk.flashinfer import flashinfer
from hal_cuda.topk.per_row import per_row
from hal_cuda.topk.persistent import persistent
from hal_cuda.topk.torch_sort import torch_sort

HAL_CONTRACT = 1

__all__ = [
    "cooperative",
    "deep_select",
    "flashinfer",
    "hal_backend",
    "merge_attention",
    "per_row",
    "persistent",
    "torch_sort",
    "write_kv",
]


@hal.hookimpl
def hal_backend() -> hal.Platform:
    return platform.describe()
