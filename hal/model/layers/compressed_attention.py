"""DeepSeek-V4's attention."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from hal.caches import MLACache
from hal.caches.mla import EXPONENT_TILE
from hal.errors import InvalidInput
from hal.model.fields import Dtype, cache_dtype_of
from hal.model.layers import common
from hal.model.layers.base import Arguments, Layer, Sampler, checked_fields, samplers_of
from hal.model.meta_inputs import MetaInputs
from hal.model.serving import Serving
from hal.validation import FP8


class CompressedAttention(NamedTuple):
    """DeepSeek-V4's attention to a window and to compressed entries. Its FP8 caches have exponent bytes for scales."""

    heads: int
    latent_size: int
    rope_size: int
    scale: float
    window: int
    ratio: int | None = None  # the tokens of an entry, or None if the layer has only its window
    topk: int | None = None  # the entries that an `Indexer` selects for a query, or None if it sees them all
    page_size: int | None = None  # of the window's cache; by default the model's
    entry_page_size: int | None = None  # the entries in a page; by default the model's page size
    cache_dtype: Dtype | None = None  # by default the model's; "auto" is the activations' dtype

    def checked(self, name: str, dtype: torch.dtype, cache_dtype: Dtype | None) -> Self:
        layer = self._replace(**checked_fields(name, self, dtype, rope_size=0))
        if layer.topk and not layer.ratio:
            raise InvalidInput(f"{name}.topk must be None in a layer without a ratio, got {layer.topk}")
        stated = cache_dtype if self.cache_dtype is None else self.cache_dtype
        stored = cache_dtype_of("the cache_dtype of compressed attention", stated, dtype, (FP8,))
        if stored == FP8 and (str(stated).lower() == "fp8_per_tensor" or layer.latent_size % EXPONENT_TILE):
            got = f"{stated} and a latent size of {layer.latent_size}"
            raise InvalidInput(f"{name} needs a scale for each {EXPONENT_TILE} channels of an FP8 cache, got {got}")
        return layer

    def samplers(self, serving: Serving, layers: Sequence[Layer]) -> dict[str, Sampler]:
        return samplers_of(self, write_mla, compressed_attention)


def _cache(layer: CompressedAttention, meta: MetaInputs, *, entries: bool) -> MLACache:
    """Return the cache of the layer's entries, or that of its window."""
    sizes, dtype = (layer.latent_size, layer.rope_size), meta.spec.cache_dtype_of(layer)
    if entries:
        return meta.compressed_cache("compressed", sizes, dtype, layer.entry_page_size, layer.ratio or 1)
    return meta.compressed_cache("cache", sizes, dtype, layer.page_size, 1)


def write_mla(layer: CompressedAttention, meta: MetaInputs) -> Arguments:
    entries = layer.ratio is not None and meta.either("entries")
    cache = _cache(layer, meta, entries=entries)
    return common.write_mla(cache, meta, common.pooled_dtype(meta) if entries and cache.is_fp8 else None)


def compressed_attention(layer: CompressedAttention, meta: MetaInputs) -> Arguments:
    cache, size = _cache(layer, meta, entries=False), layer.latent_size + layer.rope_size
    batch, tokens = meta.batch(cache.page_size, decode=False, usually_uniform=True)
    arguments = {"q": meta.tensor("q", tokens, layer.heads, size), "cache": cache, "batch": batch}
    if layer.ratio:
        compressed = _cache(layer, meta, entries=True)
        entries, _ = meta.batch(compressed.page_size, decode=False, usually_uniform=True, ratio=layer.ratio)
        positions = meta.positions(tokens, layer.topk, layer.ratio) if layer.topk else None
        arguments |= {"compressed": compressed, "compressed_batch": entries, "positions": positions}
    return arguments | {
        "scale": layer.scale,
        "window": layer.window,
        "sinks": meta.maybe("sinks", meta.floats("sinks", layer.heads)),
        **meta.attention_outputs(tokens, layer.heads, size),
    }
