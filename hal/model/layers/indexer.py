"""The indexer of DeepSeek's sparse attention, and its top-k."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from hal.model.fields import Dtype
from hal.model.layers import common
from hal.model.layers.base import Arguments, Layer, Sampler, checked_fields, samplers_of
from hal.model.meta_inputs import MetaInputs
from hal.model.serving import Serving
from hal.shard import UNSHARDED
from hal.validation import FP8

ORDERS = ("any", "index")


class Indexer(NamedTuple):
    """The indexer of DeepSeek's sparse attention, which selects `topk` keys for each query."""

    heads: int  # every rank has all of them
    head_size: int
    topk: int
    ratio: int = 1  # the tokens that one of its keys stands for
    page_size: int | None = None  # by default the model's

    def checked(self, name: str, dtype: torch.dtype, cache_dtype: Dtype | None) -> Self:
        return self._replace(**checked_fields(name, self, dtype))

    def samplers(self, serving: Serving, layers: Sequence[Layer]) -> dict[str, Sampler]:
        sharded = [pack_topk, merge_topk] if serving.dcp > 1 else []
        # `indexer_topk` comes after its parts, which leaves less to search for.
        return samplers_of(self, write_indexer, indexer_scores, topk, *sharded, indexer_topk)


def write_indexer(layer: Indexer, meta: MetaInputs) -> Arguments:
    cache = meta.indexer_cache(layer.head_size, layer.page_size, layer.ratio)
    dtype = common.pooled_dtype(meta) if layer.ratio > 1 and cache.is_fp8 else None
    return {
        "cache": cache,
        "keys": meta.tensor("keys", meta.tokens(), layer.head_size, dtype=dtype),
        "slots": meta.indices("slots", meta.tokens()),
        "scale_format": meta.choose("scale_format", common.SCALE_FORMATS),
    }


def _indexer_inputs(layer: Indexer, meta: MetaInputs) -> Arguments:
    cache = meta.indexer_cache(layer.head_size, layer.page_size, layer.ratio)
    batch, tokens = meta.batch(cache.page_size, decode=False, ratio=layer.ratio)
    q = meta.tensor("q", tokens, layer.heads, layer.head_size, dtype=FP8 if meta.either("FP8 queries") else None)
    weights = meta.tensor("weights", tokens, layer.heads, dtype=torch.float32)
    return {"q": q, "weights": weights, "cache": cache, "batch": batch}


def indexer_scores(layer: Indexer, meta: MetaInputs) -> Arguments:
    arguments = _indexer_inputs(layer, meta)
    most = arguments["batch"].max_kv_len
    width = most // layer.ratio if most else arguments["batch"].reach(arguments["cache"])
    return arguments | {"out": meta.out(len(arguments["q"]), width, dtype=torch.float32)}


def _selection(layer: Indexer, meta: MetaInputs) -> Arguments:
    return {"k": layer.topk, "stable": not meta.either("unstable"), "order": meta.choose("order", ORDERS)}


def indexer_topk(layer: Indexer, meta: MetaInputs) -> Arguments:
    arguments = _indexer_inputs(layer, meta) | _selection(layer, meta)
    if meta.spec.dcp > 1 and meta.either("return_candidates"):
        out = meta.out(len(arguments["q"]), layer.topk, 2, dtype=torch.float32)
        return arguments | {"return_candidates": True, "out": out}
    return arguments | {"out": meta.out(len(arguments["q"]), layer.topk, dtype=torch.int32)}


def _scores(meta: MetaInputs, rows: int) -> Arguments:
    columns = max(1, (meta.shard() or UNSHARDED).local_lengths(meta.context()))
    starts = meta.indices("starts", rows) if meta.either("has starts") else None
    return {"scores": meta.tensor("scores", rows, columns, dtype=torch.float32), "starts": starts}


def topk(layer: Indexer, meta: MetaInputs) -> Arguments:
    next_n = meta.choose("next_n", range(1, meta.spec.speculative_tokens + 2))
    lengths = meta.tokens() if next_n == 1 else meta.sequences()
    return {
        **_scores(meta, lengths * next_n),
        **_selection(layer, meta),
        "ends": meta.maybe("ends", meta.indices("ends", lengths)),
        "next_n": next_n,
        "max_len": meta.choose("max_len", [None, layer.topk]),
        "out": meta.out(lengths * next_n, layer.topk, dtype=torch.int32),
    }


def pack_topk(layer: Indexer, meta: MetaInputs) -> Arguments:
    return {
        **_scores(meta, meta.tokens()),
        "indices": meta.indices("indices", meta.tokens(), layer.topk),
        "shard": meta.shard() or UNSHARDED,
        "out": meta.out(meta.tokens(), layer.topk, 2, dtype=torch.float32),
    }


def merge_topk(layer: Indexer, meta: MetaInputs) -> Arguments:
    rows, ranks = meta.tokens(), meta.spec.dcp
    shape = (rows, ranks * layer.topk) if meta.either("flat") else (ranks, rows, layer.topk)
    return {
        "candidates": meta.tensor("candidates", *shape, 2, dtype=torch.float32),
        "k": layer.topk,
        "order": meta.choose("order", ORDERS),
        "out": meta.out(rows, layer.topk, dtype=torch.int32),
    }
