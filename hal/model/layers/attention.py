"""Multi-head and grouped-query attention."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from hal.caches import KVCache
from hal.errors import InvalidInput
from hal.model.fields import Dtype
from hal.model.layers import common
from hal.model.layers.base import Arguments, Layer, Sampler, checked_fields, samplers_of
from hal.model.meta_inputs import MetaInputs
from hal.model.serving import Serving


class Attention(NamedTuple):
    """A multi-head or grouped-query attention layer. A warmup covers each of its options both on and off."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    causal: bool = True
    value_size: int | None = None  # the head size of V, if it is not `head_size`
    paged: bool = True  # False if the layer has no cache and attends to the step's own K and V, as an encoder does
    page_size: int | None = None  # by default the model's
    cache_dtype: Dtype | None = None  # by default the model's; "auto" is the activations' dtype
    key_ranges: bool = False  # whether calls may have `key_ranges`
    tree_mask: bool = False  # whether calls may have a `tree_mask`

    def checked(self, name: str, dtype: torch.dtype, cache_dtype: Dtype | None) -> Self:
        layer = self._replace(**checked_fields(name, self, dtype))
        if layer.heads % layer.kv_heads:
            raise InvalidInput(f"{name}.kv_heads must divide the layer's {layer.heads} heads, got {layer.kv_heads}")
        if layer.softcap is not None and layer.softcap < 0:
            raise InvalidInput(f"{name}.softcap must be at least 0, got {layer.softcap}")
        value_size = None if layer.value_size == layer.head_size else layer.value_size
        return layer._replace(softcap=layer.softcap or None, value_size=value_size)

    def samplers(self, serving: Serving, layers: Sequence[Layer]) -> dict[str, Sampler]:
        if not self.paged:
            return samplers_of(self, chunked_prefill, merge_attention)
        return samplers_of(self, write_kv, find_prefixes, chunked_prefill, decode, merge_attention)


def _cache(layer: Attention, meta: MetaInputs) -> KVCache:
    sizes = layer.kv_heads, layer.head_size, layer.value_size or layer.head_size
    return meta.kv_cache(sizes, meta.spec.cache_dtype_of(layer), layer.page_size, paged=layer.paged)


def write_kv(layer: Attention, meta: MetaInputs) -> Arguments:
    return common.write_kv(_cache(layer, meta), meta)


def find_prefixes(layer: Attention, meta: MetaInputs) -> Arguments:
    return common.find_prefixes(_cache(layer, meta).page_size, meta)


def chunked_prefill(layer: Attention, meta: MetaInputs, decode: bool = False) -> Arguments:
    cache, heads = _cache(layer, meta), meta.heads(layer.heads)
    batch, tokens = meta.batch(cache.page_size if layer.paged else None, decode=decode)
    tree = common.tree_mask(layer.tree_mask, tokens, meta)
    return {
        "q": meta.tensor("q", tokens, heads, layer.head_size),
        "cache": cache,
        "batch": batch,
        "scale": layer.scale,
        **({} if decode else {"causal": layer.causal or meta.either("causal")}),
        "window": meta.maybe("window", layer.window if tree is None else None),
        "softcap": meta.maybe("softcap", layer.softcap),
        "alibi_slopes": meta.maybe(
            "alibi_slopes", meta.floats("alibi_slopes", heads) if layer.alibi and tree is None else None
        ),
        "sinks": meta.maybe("sinks", meta.floats("sinks", heads) if layer.sinks else None),
        "key_ranges": meta.maybe("key_ranges", meta.indices("key_ranges", tokens, 2) if layer.key_ranges else None),
        "tree_mask": tree,
        **meta.attention_outputs(tokens, heads, layer.value_size or layer.head_size),
    }


def decode(layer: Attention, meta: MetaInputs) -> Arguments:
    return chunked_prefill(layer, meta, decode=True)


def merge_attention(layer: Attention, meta: MetaInputs) -> Arguments:
    return common.merge_attention(layer.heads, [layer.value_size or layer.head_size], meta)
