"""Multi-head latent attention, dense or sparse."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from hal.caches import MLACache
from hal.caches.mla import FP8_TILE
from hal.errors import InvalidInput
from hal.model.fields import FP8_FORMATS, Dtype
from hal.model.layers import common
from hal.model.layers.base import Arguments, Layer, Sampler, checked_fields, samplers_of
from hal.model.layers.indexer import Indexer
from hal.model.meta_inputs import MetaInputs
from hal.model.serving import Serving
from hal.ops.mla_prefill import Layer as Projection


class MLA(NamedTuple):
    """A multi-head latent attention layer. It is sparse if the model also has an `Indexer`."""

    heads: int
    latent_size: int
    rope_size: int
    nope_size: int
    value_size: int
    scale: float
    page_size: int | None = None  # by default the model's
    cache_dtype: Dtype | None = None  # by default the model's; "auto" is the activations' dtype
    fp8_format: str | None = None  # one of FP8_FORMATS, or None for both; a `cache_dtype` that names one sets it
    tree_mask: bool = False  # whether `mla_decode` may have one
    fp8_q: bool = False  # whether `mla_decode` may get FP8 queries, on an FP8 cache with one scale

    def checked(self, name: str, dtype: torch.dtype, cache_dtype: Dtype | None) -> Self:
        layer = self._replace(**checked_fields(name, self, dtype, rope_size=0))
        cache_name = str(cache_dtype if self.cache_dtype is None else self.cache_dtype).lower()
        fp8_format = layer.fp8_format or (cache_name if cache_name in FP8_FORMATS else None)
        if fp8_format not in (None, *FP8_FORMATS):
            raise InvalidInput(f"{name}.fp8_format must be {' or '.join(FP8_FORMATS)}, got {fp8_format!r}")
        tiled = "int8" if cache_name.removeprefix("torch.") == "int8" else fp8_format
        if tiled in ("int8", "fp8_ds_mla") and layer.latent_size % FP8_TILE:
            raise InvalidInput(f"{tiled} needs a latent size that is a multiple of {FP8_TILE}, got {layer.latent_size}")
        return layer._replace(fp8_format=fp8_format)

    def samplers(self, serving: Serving, layers: Sequence[Layer]) -> dict[str, Sampler]:
        found = samplers_of(self, write_mla, find_prefixes, mla_prefill, mla_decode, merge_attention)
        if topks := [layer.topk for layer in layers if isinstance(layer, Indexer)]:
            found["sparse_mla"] = functools.partial(sparse_mla, self, topks)
        return found


def _cache(layer: MLA, meta: MetaInputs) -> MLACache:
    sizes = layer.latent_size, layer.rope_size
    return meta.mla_cache(sizes, meta.spec.cache_dtype_of(layer), layer.page_size, layer.fp8_format)


def write_mla(layer: MLA, meta: MetaInputs) -> Arguments:
    return common.write_mla(_cache(layer, meta), meta)


def find_prefixes(layer: MLA, meta: MetaInputs) -> Arguments:
    return common.find_prefixes(_cache(layer, meta).page_size, meta)


def mla_prefill(layer: MLA, meta: MetaInputs) -> Arguments:
    cache, heads = _cache(layer, meta), meta.heads(layer.heads)
    batch, tokens = meta.batch(cache.page_size, decode=False)
    shape = heads * (layer.nope_size + layer.value_size), layer.latent_size
    as_layer = Projection(lambda latents: latents.new_empty(len(latents), shape[0]), shape)
    return {
        "q": meta.tensor("q", tokens, heads, layer.nope_size + layer.rope_size),
        "cache": cache,
        "kv_b_proj": as_layer if meta.either("layer") else meta.tensor("kv_b_proj", *shape),
        "batch": batch,
        "scale": layer.scale,
        **meta.attention_outputs(tokens, heads, layer.value_size),
    }


def _absorbed(layer: MLA, meta: MetaInputs, allow_fp8: bool = False) -> Arguments:
    cache, heads = _cache(layer, meta), meta.heads(layer.heads)
    allow_fp8 = allow_fp8 and cache.is_fp8 and cache.tile_scales is None
    dtype = meta.choose("dtype of q", [cache.dtype, meta.spec.dtype]) if allow_fp8 else None
    batch, tokens = meta.batch(cache.page_size, decode=False, usually_uniform=True)
    return {
        "q_latent": meta.tensor("q_latent", tokens, heads, layer.latent_size, dtype=dtype),
        "q_rope": meta.tensor("q_rope", tokens, heads, layer.rope_size, dtype=dtype),
        "cache": cache,
        "batch": batch,
        "scale": layer.scale,
        **meta.attention_outputs(tokens, heads, layer.latent_size, torch.bfloat16 if dtype == cache.dtype else None),
    }


def mla_decode(layer: MLA, meta: MetaInputs) -> Arguments:
    arguments = _absorbed(layer, meta, layer.fp8_q)
    return arguments | {"tree_mask": common.tree_mask(layer.tree_mask, len(arguments["q_latent"]), meta)}


def sparse_mla(layer: MLA, topks: Sequence[int], meta: MetaInputs) -> Arguments:
    arguments = _absorbed(layer, meta)
    return arguments | {"positions": meta.positions(len(arguments["q_latent"]), meta.choose("indexer", topks))}


def merge_attention(layer: MLA, meta: MetaInputs) -> Arguments:
    return common.merge_attention(layer.heads, [layer.latent_size, layer.value_size], meta)
