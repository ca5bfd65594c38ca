"""vLLM's cache tensors as hal's caches. These are views: nothing is copied."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

import hal

FP8_WITH_SCALE = ("fp8", "fp8_e4m3")
"""vLLM's names for a cache that stores `x / scale` in E4M3, with the checkpoint's scales."""

CacheT = TypeVar("CacheT", bound=hal.Cache)


def kv_cache(tensor: torch.Tensor, head_size: int, cache_dtype: str, writer: Any) -> hal.KVCache:
    """Wrap `[pages, kv_heads, page_size, Dk + Dv]`. `writer` is the layer that fills it, and has its FP8 scales."""
    scales: tuple[torch.Tensor, ...] = ()
    if cache_dtype in FP8_WITH_SCALE:
        tensor = tensor.view(torch.float8_e4m3fn)  # vLLM allocates bytes
        scales = writer._k_scale.squeeze(), writer._v_scale.squeeze()  # one for the layer, or one for each KV head
    tokens = tensor.transpose(1, 2)
    return hal.KVCache(tokens[..., :head_size], tokens[..., head_size:], *scales)


def mla_cache(
    tensor: torch.Tensor, latent_size: int, rope_size: int, cache_dtype: str, scale: torch.Tensor
) -> hal.MLACache:
    """Wrap `[pages, page_size, Dc + Dr]`, or the 656-byte rows of `fp8_ds_mla`, which hold their own scales."""
    scales = scale.squeeze() if cache_dtype in FP8_WITH_SCALE else None
    return hal.MLACache.from_packed(tensor, scales, latent_size=latent_size, rope_size=rope_size)


def history_cache(tensor: torch.Tensor) -> hal.KVCache:
    """Wrap a compressor's `[pages, page_size, 2 * E]`, whose rows are a token's values and then its gates."""
    values, gates = tensor.unsqueeze(2).chunk(2, -1)
    return hal.KVCache(values, gates)


class CacheView(Generic[CacheT]):
    """Keeps a layer's hal cache between calls, because making the views costs more host time than a launch.

    vLLM binds a layer's cache more than once: first a small one to profile graphs with, and then the real one.
    """

    def __init__(self, wrap: Callable[..., CacheT]) -> None:
        self._wrap = wrap
        self._key: tuple[int, int] | None = None
        self._cache: CacheT | None = None
        self._source: weakref.ref[torch.Tensor] | None = None

    def of(self, tensor: torch.Tensor, *arguments: Any) -> CacheT:
        """Return `wrap(tensor, *arguments)`, which is called again only if the tensor is other memory."""
        key = tensor.data_ptr(), tensor.numel()
        if self._cache is None or key != self._key:
            self._key, self._cache = key, self._wrap(tensor, *arguments)
            self._source = weakref.ref(tensor, self._release)
        return self._cache

    def _release(self, _: object) -> None:
        """Drop the views when vLLM drops its tensor, or they would keep its memory allocated."""
        self._cache = None


def written_rows(slots: torch.Tensor, *rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return `(*rows, slots)` with one length. vLLM may pad either the slots or the rows to the size of a graph."""
    count, given = slots.shape[0], rows[0].shape[0]
    if count < given:
        return (*(tensor[:count] for tensor in rows), slots)
    return (*rows, slots if count == given else slots[:given])
