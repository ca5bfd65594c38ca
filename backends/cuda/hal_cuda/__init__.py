"""The CUDA backend. Importing it declares the kernels; each imports its compiler on its first call."""

import hal
from hal_cuda import platform
from hal_cuda.topk.torch_sort import torch_sort

HAL_CONTRACT = 1

__all__ = ["hal_backend", "torch_sort"]


@hal.hookimpl
def hal_backend() -> hal.Platform:
    return platform.describe()
