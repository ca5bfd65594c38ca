"""Validates an engine's description of a layer, and gives equal layers one spelling."""

import functools
from collections.abc import Callable
from typing import Any, get_args

import torch

from hal.caches.mla import EXPONENT_TILE, FP8_TILE
from hal.errors import InvalidInput
from hal.model.fields import dtype_of
from hal.model.layers import FP8_FORMATS, KDA, MLA, Attention, CompressedAttention, Dtype, Layer
from hal.validation import FP8, INT8, flag, integer, real

_size = functools.partial(integer, least=1)
_CHECKS: dict[str, Callable[[str, Any], object]] = {  # any other field is a size
    **dict.fromkeys(("scale", "softcap", "lower_bound", "eps"), real),
    **dict.fromkeys(
        ("sinks", "alibi", "causal", "paged", "key_ranges", "tree_mask", "fp8_q", "head_gate", "overlap"), flag
    ),
    **dict.fromkeys(("cache_dtype", "fp8_format"), lambda name, value: value),
    "rope_size": functools.partial(integer, least=0),
    "width": functools.partial(integer, least=2),
}


def cache_dtype_of(
    name: str, value: Dtype | None, activations: torch.dtype, quantized: tuple[torch.dtype, ...] = (FP8, INT8)
) -> torch.dtype:
    """Return the dtype of a cache, which is one of `quantized` or that of the activations."""
    return activations if value in (None, "auto") else dtype_of(name, value, (activations, *quantized))


def checked_layer(name: str, layer: Any, dtype: torch.dtype, cache_dtype: Dtype | None) -> Layer:
    """Return the layer with plain values in its fields. `dtype` and `cache_dtype` are the model's settings."""
    if not isinstance(layer, Layer):
        *kinds, last = (kind.__name__ for kind in get_args(Layer))
        raise InvalidInput(f"{name} must be a hal.{', '.join(kinds)} or {last}, got {type(layer).__name__}")
    values: dict[str, Any] = layer._asdict()
    for field, value in values.items():
        if value is not None or layer._field_defaults.get(field, ...) is not None:
            values[field] = _CHECKS.get(field, _size)(f"{name}.{field}", value)
    if (bound := values.get("lower_bound")) is not None and bound >= 0:
        raise InvalidInput(f"{name}.lower_bound must be below 0, got {bound}")
    if (own := values.get("cache_dtype")) is not None:
        values["cache_dtype"] = cache_dtype_of(f"{name}.cache_dtype", own, dtype)
    if isinstance(layer, Attention):
        return _attention(name, Attention(**values))
    if isinstance(layer, MLA):
        return _mla(name, MLA(**values), str(cache_dtype if own is None else own).lower())
    if isinstance(layer, CompressedAttention):
        _check_compressed(name, CompressedAttention(**values), cache_dtype if own is None else own, dtype)
    if isinstance(layer, KDA):
        return _kda(name, KDA(**values))
    return type(layer)(**values)


def _attention(name: str, layer: Attention) -> Attention:
    if layer.heads % layer.kv_heads:
        raise InvalidInput(f"{name}.kv_heads must divide the layer's {layer.heads} heads, got {layer.kv_heads}")
    if layer.softcap is not None and layer.softcap < 0:
        raise InvalidInput(f"{name}.softcap must be at least 0, got {layer.softcap}")
    value_size = None if layer.value_size == layer.head_size else layer.value_size
    return layer._replace(softcap=layer.softcap or None, value_size=value_size)


def _mla(name: str, layer: MLA, cache_name: str) -> MLA:
    fp8_format = layer.fp8_format or (cache_name if cache_name in FP8_FORMATS else None)
    if fp8_format not in (None, *FP8_FORMATS):
        raise InvalidInput(f"{name}.fp8_format must be {' or '.join(FP8_FORMATS)}, got {fp8_format!r}")
    tiled = "int8" if cache_name.removeprefix("torch.") == "int8" else fp8_format
    if tiled in ("int8", "fp8_ds_mla") and layer.latent_size % FP8_TILE:
        raise InvalidInput(f"{tiled} needs a latent size that is a multiple of {FP8_TILE}, got {layer.latent_size}")
    return layer._replace(fp8_format=fp8_format)


def _check_compressed(name: str, layer: CompressedAttention, cache_dtype: Dtype | None, dtype: torch.dtype) -> None:
    if layer.topk and not layer.ratio:
        raise InvalidInput(f"{name}.topk must be None in a layer without a ratio, got {layer.topk}")
    stored = cache_dtype_of("the cache_dtype of compressed attention", cache_dtype, dtype, (FP8,))
    if stored == FP8 and (str(cache_dtype).lower() == "fp8_per_tensor" or layer.latent_size % EXPONENT_TILE):
        got = f"{cache_dtype} and a latent size of {layer.latent_size}"
        raise InvalidInput(f"{name} needs a scale for each {EXPONENT_TILE} channels of an FP8 cache, got {got}")


def _kda(name: str, layer: KDA) -> KDA:
    if layer.heads % (layer.key_heads or 1):
        raise InvalidInput(f"{name}.key_heads must divide the layer's {layer.heads} heads, got {layer.key_heads}")
    key_heads = None if layer.key_heads == layer.heads else layer.key_heads
    value_size = None if layer.value_size == layer.head_size else layer.value_size
    return layer._replace(key_heads=key_heads, value_size=value_size)
