"""The sample arguments that several kinds of layer have in common."""

from collections.abc import Sequence

import torch

from hal.caches import KVCache, MLACache
from hal.model.layers.base import Arguments
from hal.model.meta_inputs import MetaInputs

SCALE_FORMATS = ("ue8m0", "fp32")


def write_kv(cache: KVCache, meta: MetaInputs) -> Arguments:
    dtype = None if cache.is_quantized else cache.dtype
    k, v = (meta.tensor(name, meta.tokens(), *part.shape[-2:], dtype=dtype) for name, part in cache.stored().items())
    return {"cache": cache, "k": k, "v": v, "slots": meta.indices("slots", meta.tokens())}


def write_mla(cache: MLACache, meta: MetaInputs, dtype: torch.dtype | None = None) -> Arguments:
    return {
        "cache": cache,
        "latent": meta.tensor("latent", meta.tokens(), cache.latent_size, dtype=dtype),
        "rope": meta.tensor("rope", meta.tokens(), cache.rope_size, dtype=dtype),
        "slots": meta.indices("slots", meta.tokens()),
        "scale_format": "ue8m0" if cache.has_exponents else meta.choose("scale_format", SCALE_FORMATS),
    }


def find_prefixes(page_size: int, meta: MetaInputs) -> Arguments:
    return {"batch": meta.batch(page_size, decode=True)[0], "page_size": page_size}


def merge_attention(heads: int, sizes: Sequence[int], meta: MetaInputs) -> Arguments:
    """Sample a merge of a prefix with the rest of the keys, or of the ranks' partial results."""
    parts, size = meta.choose("parts", [2, max(2, meta.spec.dcp)]), meta.choose("size", sizes)
    rows = meta.tokens(), meta.heads(heads)
    out = meta.out(*rows, size)
    pair = None if out is None else (out, meta.tensor("lse", *rows, dtype=torch.float32))
    if meta.either("lists"):
        outs, lses = meta.tensor("outs", *rows, size), meta.tensor("lses", *rows, dtype=torch.float32)
        return {"outs": [outs] * parts, "lses": [lses] * parts, "out": pair}
    stacked_lses = meta.tensor("lses", parts, *rows, dtype=torch.float32)
    return {"outs": meta.tensor("outs", parts, *rows, size), "lses": stacked_lses, "out": pair}


def tree_mask(is_allowed: bool, tokens: int, meta: MetaInputs) -> torch.Tensor | None:
    if not (is_allowed and meta.either("tree_mask")):
        return None
    return meta.tensor("tree_mask", tokens, meta.spec.speculative_tokens + 1, dtype=torch.bool)


def pooled_dtype(meta: MetaInputs) -> torch.dtype:
    return meta.choose("dtype of the pooling", [torch.float32, meta.spec.dtype])
