"""DeepSeek-V4's pooling of tokens into entries."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from hal.caches import KVCache
from hal.model.fields import Dtype
from hal.model.layers import common
from hal.model.layers.base import Arguments, Layer, Sampler, checked_fields, samplers_of
from hal.model.meta_inputs import MetaInputs
from hal.model.serving import Serving


class Compressor(NamedTuple):
    """The pooling of `ratio` tokens into an entry. A warmup covers it in fp32 and in the activations' dtype."""

    size: int  # of an entry
    ratio: int
    overlap: bool = False
    page_size: int | None = None  # of its history; by default the model's

    def checked(self, name: str, dtype: torch.dtype, cache_dtype: Dtype | None) -> Self:
        return self._replace(**checked_fields(name, self, dtype))

    def samplers(self, serving: Serving, layers: Sequence[Layer]) -> dict[str, Sampler]:
        return samplers_of(self, write_kv, compress_kv)


def _history(layer: Compressor, meta: MetaInputs) -> KVCache:
    width = layer.size * (1 + layer.overlap)
    return meta.kv_cache((1, width, width), common.pooled_dtype(meta), layer.page_size)


def write_kv(layer: Compressor, meta: MetaInputs) -> Arguments:
    return common.write_kv(_history(layer, meta), meta)


def compress_kv(layer: Compressor, meta: MetaInputs) -> Arguments:
    history = _history(layer, meta)
    (batch, tokens), width = meta.batch(history.page_size, decode=False), history.k.shape[-1]
    return {
        **{name: meta.tensor(name, tokens, width, dtype=history.dtype) for name in ("kv", "gates")},
        "bias": meta.maybe("bias", meta.floats("bias", layer.ratio, width)),
        "history": history,
        "batch": batch,
        "ratio": layer.ratio,
        "overlap": layer.overlap,
        "out": meta.out(tokens, layer.size, dtype=history.dtype),
    }
