"""From a call to a compiled kernel and its arguments."""

import functools
from collections.abc import Callable

import torch

import hal
from hal_cuda import platform
from hal_cuda.topk.cute import sizes
from hal_cuda.topk.cute.sizes import Plan, Variant

ABSENT = 0, 0, 0


def bind(call: hal.TopkCall, clustered: bool) -> tuple[Callable[..., None], tuple[object, ...]]:
    """The function switches to the tensors' device and takes torch's current stream by itself."""
    scores, out, starts, ends = call.scores, call.out, call.starts, call.ends
    strided = scores.stride(1) != 1 or out.stride(1) != 1
    function, plan = _prepare(scores.device, scores.dtype, clustered, strided, scores.shape[0], call.max_len, call.k)
    starts_vector = ABSENT if starts is None else _vector(starts)
    ends_vector = ABSENT if ends is None else _vector(ends)
    return function, (scores, out, starts_vector, ends_vector, call.next_n, call.order == "index", plan)


def _vector(values: torch.Tensor) -> tuple[int, int, int]:
    """The fields of `bounds.Indices`."""
    itemsize = values.itemsize
    return values.data_ptr(), values.stride(0) * itemsize, itemsize >> 3


def variant_for(gpu: platform.Gpu, dtype: torch.dtype, clustered: bool, strided: bool, rows: int) -> Variant:
    crowded = rows > gpu.multiprocessors and not clustered and not strided
    return Variant(dtype, gpu.arch, clustered, crowded, strided)


@functools.lru_cache(maxsize=4096)
def _prepare(
    device: torch.device, dtype: torch.dtype, clustered: bool, strided: bool, rows: int, max_len: int, k: int
) -> tuple[Callable[..., None], Plan]:
    from hal_cuda.dsl.cache import load
    from hal_cuda.topk.cute.kernel import compile_variant

    gpu = platform.gpu(device)
    variant = variant_for(gpu, dtype, clustered, strided, rows)
    parts = sizes.parts_for(rows, max_len, gpu.multiprocessors) if clustered else 1
    return load(compile_variant, variant), sizes.plan(variant, parts, max_len, k, gpu.shared_bytes)
