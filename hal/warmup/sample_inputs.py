"""Sample inputs for the warmup. Each function is named after an operation, and returns the arguments of one call."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from hal.caches import KVCache
from hal.model.layers import KDA, MLA, Attention, AttnRes, CompressedAttention, Compressor, Conv, Indexer
from hal.model.spec import ModelSpec
from hal.ops.mla_prefill import Layer
from hal.shard import UNSHARDED
from hal.validation import FP8
from hal.warmup.meta_inputs import MetaInputs

Arguments = dict[str, Any]
Sampler = Callable[[MetaInputs], Arguments]

ORDERS = ("any", "index")
SCALE_FORMATS = ("ue8m0", "fp32")


def samplers(spec: ModelSpec) -> list[dict[str, Sampler]]:
    """Return, for each distinct layer of the model, the sampler of each of its operations by the operation's name."""
    found: list[dict[str, Sampler]] = []

    def add(layer: object, *functions: Callable[[Any, MetaInputs], Arguments]) -> None:
        found.append({f.__name__: functools.partial(f, layer) for f in functions})

    for layer in spec.layers_of(Attention):
        add(
            layer,
            *([write_kv, find_prefixes, chunked_prefill, decode] if layer.paged else [chunked_prefill]),
            merge_attention,
        )
    for mla in spec.layers_of(MLA):
        add(
            mla,
            write_mla,
            find_prefixes,
            mla_prefill,
            mla_decode,
            merge_attention,
            *([sparse_mla] if spec.indexer else []),
        )
    for attention in spec.layers_of(CompressedAttention):
        add(attention, write_mla, compressed_attention)
    for compressor in spec.layers_of(Compressor):
        add(compressor, write_kv, compress_kv)
    for indexer in spec.layers_of(Indexer):
        sharded = [pack_topk, merge_topk] if spec.dcp > 1 else []
        # `indexer_topk` comes after its parts, which leaves less to search for.
        add(indexer, write_indexer, indexer_scores, topk, *sharded, indexer_topk)
    for kda in spec.layers_of(KDA):
        add(kda, chunked_kda, recurrent_kda)
    for conv in spec.layers_of(Conv):
        add(conv, chunked_conv, recurrent_conv)
    for residuals in spec.layers_of(AttnRes):
        add(residuals, attn_res)
    return found


def write_kv(layer: Attention | Compressor, meta: MetaInputs) -> Arguments:
    cache = meta.kv_cache(layer) if isinstance(layer, Attention) else _history(layer, meta)
    dtype = None if cache.is_quantized else cache.dtype
    k, v = (meta.tensor(name, meta.tokens(), *part.shape[-2:], dtype=dtype) for name, part in cache.stored().items())
    return {"cache": cache, "k": k, "v": v, "slots": meta.indices("slots", meta.tokens())}


def chunked_prefill(layer: Attention, meta: MetaInputs, decode: bool = False) -> Arguments:
    cache, heads = meta.kv_cache(layer), meta.heads(layer.heads)
    batch, tokens = meta.batch(cache.page_size if layer.paged else None, decode=decode)
    tree = _tree_mask(layer, meta, tokens)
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


def _tree_mask(layer: Attention | MLA, meta: MetaInputs, tokens: int) -> torch.Tensor | None:
    if not (layer.tree_mask and meta.either("tree_mask")):
        return None
    return meta.tensor("tree_mask", tokens, meta.spec.speculative_tokens + 1, dtype=torch.bool)


def decode(layer: Attention, meta: MetaInputs) -> Arguments:
    return chunked_prefill(layer, meta, decode=True)


def find_prefixes(layer: Attention | MLA, meta: MetaInputs) -> Arguments:
    cache = meta.kv_cache(layer) if isinstance(layer, Attention) else meta.mla_cache(layer)
    return {"batch": meta.batch(cache.page_size, decode=True)[0], "page_size": cache.page_size}


def merge_attention(layer: Attention | MLA, meta: MetaInputs) -> Arguments:
    """Sample a merge of a prefix with the rest of the keys, or of the ranks' partial results."""
    sizes = [layer.latent_size, layer.value_size] if isinstance(layer, MLA) else [layer.value_size or layer.head_size]
    parts, size = meta.choose("parts", [2, max(2, meta.spec.dcp)]), meta.choose("size", sizes)
    rows = meta.tokens(), meta.heads(layer.heads)
    out = meta.out(*rows, size)
    pair = None if out is None else (out, meta.tensor("lse", *rows, dtype=torch.float32))
    if meta.either("lists"):
        outs, lses = meta.tensor("outs", *rows, size), meta.tensor("lses", *rows, dtype=torch.float32)
        return {"outs": [outs] * parts, "lses": [lses] * parts, "out": pair}
    stacked_lses = meta.tensor("lses", parts, *rows, dtype=torch.float32)
    return {"outs": meta.tensor("outs", parts, *rows, size), "lses": stacked_lses, "out": pair}


def write_mla(layer: MLA | CompressedAttention, meta: MetaInputs) -> Arguments:
    entries = isinstance(layer, CompressedAttention) and layer.ratio is not None and meta.either("entries")
    cache = meta.mla_cache(layer) if isinstance(layer, MLA) else meta.compressed_cache(layer, entries=entries)
    dtype = _pooled_dtype(meta) if entries and cache.is_fp8 else None
    return {
        "cache": cache,
        "latent": meta.tensor("latent", meta.tokens(), layer.latent_size, dtype=dtype),
        "rope": meta.tensor("rope", meta.tokens(), layer.rope_size, dtype=dtype),
        "slots": meta.indices("slots", meta.tokens()),
        "scale_format": "ue8m0" if cache.has_exponents else meta.choose("scale_format", SCALE_FORMATS),
    }


def mla_prefill(layer: MLA, meta: MetaInputs) -> Arguments:
    cache, heads = meta.mla_cache(layer), meta.heads(layer.heads)
    batch, tokens = meta.batch(cache.page_size, decode=False)
    shape = heads * (layer.nope_size + layer.value_size), layer.latent_size
    as_layer = Layer(lambda latents: latents.new_empty(len(latents), shape[0]), shape)
    return {
        "q": meta.tensor("q", tokens, heads, layer.nope_size + layer.rope_size),
        "cache": cache,
        "kv_b_proj": as_layer if meta.either("layer") else meta.tensor("kv_b_proj", *shape),
        "batch": batch,
        "scale": layer.scale,
        **meta.attention_outputs(tokens, heads, layer.value_size),
    }


def mla_decode(layer: MLA, meta: MetaInputs) -> Arguments:
    arguments = _absorbed(layer, meta, layer.fp8_q)
    return arguments | {"tree_mask": _tree_mask(layer, meta, len(arguments["q_latent"]))}


def _absorbed(layer: MLA, meta: MetaInputs, allow_fp8: bool = False) -> Arguments:
    cache, heads = meta.mla_cache(layer), meta.heads(layer.heads)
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


def sparse_mla(layer: MLA, meta: MetaInputs) -> Arguments:
    arguments, indexer = _absorbed(layer, meta), meta.choose("indexer", meta.spec.layers_of(Indexer))
    return arguments | {"positions": meta.positions(len(arguments["q_latent"]), indexer.topk)}


def compressed_attention(layer: CompressedAttention, meta: MetaInputs) -> Arguments:
    cache, size = meta.compressed_cache(layer, entries=False), layer.latent_size + layer.rope_size
    batch, tokens = meta.batch(cache.page_size, decode=False, usually_uniform=True)
    arguments = {"q": meta.tensor("q", tokens, layer.heads, size), "cache": cache, "batch": batch}
    if layer.ratio:
        compressed = meta.compressed_cache(layer, entries=True)
        entries, _ = meta.batch(compressed.page_size, decode=False, usually_uniform=True, ratio=layer.ratio)
        positions = meta.positions(tokens, layer.topk, layer.ratio) if layer.topk else None
        arguments |= {"compressed": compressed, "compressed_batch": entries, "positions": positions}
    return arguments | {
        "scale": layer.scale,
        "window": layer.window,
        "sinks": meta.maybe("sinks", meta.floats("sinks", layer.heads)),
        **meta.attention_outputs(tokens, layer.heads, size),
    }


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


def _pooled_dtype(meta: MetaInputs) -> torch.dtype:
    return meta.choose("dtype of the pooling", [torch.float32, meta.spec.dtype])


def _history(layer: Compressor, meta: MetaInputs) -> KVCache:
    width = layer.size * (1 + layer.overlap)
    return meta.kv_cache(Attention(1, 1, width, 1.0, page_size=layer.page_size, cache_dtype=_pooled_dtype(meta)))


def write_indexer(layer: Indexer, meta: MetaInputs) -> Arguments:
    cache = meta.indexer_cache(layer)
    dtype = _pooled_dtype(meta) if layer.ratio > 1 and cache.is_fp8 else None
    return {
        "cache": cache,
        "keys": meta.tensor("keys", meta.tokens(), layer.head_size, dtype=dtype),
        "slots": meta.indices("slots", meta.tokens()),
        "scale_format": meta.choose("scale_format", SCALE_FORMATS),
    }


def _indexer_inputs(layer: Indexer, meta: MetaInputs) -> Arguments:
    cache = meta.indexer_cache(layer)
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


def chunked_kda(layer: KDA, meta: MetaInputs) -> Arguments:
    return _delta_rule(layer, meta, meta.tokens()) | _prompts(meta)


def recurrent_kda(layer: KDA, meta: MetaInputs) -> Arguments:
    tokens, indices = _decodes(meta, meta.steps())
    return _delta_rule(layer, meta, tokens) | indices


def chunked_conv(layer: Conv, meta: MetaInputs) -> Arguments:
    return _convolution(layer, meta, meta.tokens()) | _prompts(meta)


def recurrent_conv(layer: Conv, meta: MetaInputs) -> Arguments:
    tokens, indices = _decodes(meta)
    return _convolution(layer, meta, tokens) | indices


def _delta_rule(layer: KDA, meta: MetaInputs, tokens: int) -> Arguments:
    heads, size, value_size = layer.heads, layer.head_size, layer.value_size or layer.head_size
    gates = [heads] if layer.head_gate else [heads, size]
    return {
        **{name: meta.tensor(name, tokens, layer.key_heads or heads, size) for name in "qk"},
        "v": meta.tensor("v", tokens, heads, value_size),
        "raw_g": meta.floats("raw_g", tokens, *gates),
        "raw_beta": meta.floats("raw_beta", tokens, heads),
        "A_log": meta.floats("A_log", heads),
        "dt_bias": meta.maybe("dt_bias", meta.floats("dt_bias", math.prod(gates))),
        "lower_bound": meta.maybe("lower_bound", layer.lower_bound),
        "state": meta.state(heads, value_size, size),
        "out": meta.out(tokens, heads, value_size),
    }


def _convolution(layer: Conv, meta: MetaInputs, tokens: int) -> Arguments:
    rows = layer.width - 1 + meta.spec.speculative_tokens
    dtype = meta.choose("dtype of state", [meta.spec.dtype, torch.float32])
    return {
        "x": meta.tensor("x", tokens, layer.channels),
        "weight": meta.floats("weight", layer.channels, layer.width),
        "bias": meta.maybe("bias", meta.floats("bias", layer.channels)),
        "state": meta.state(rows, layer.channels, dtype=dtype),
        "activation": meta.maybe("activation", "silu"),
        "out": meta.out(tokens, layer.channels),
    }


def _prompts(meta: MetaInputs) -> Arguments:
    """Return the index tensors of a prefill that keeps states."""
    sequences, columns = meta.sequences(), meta.choose("checkpoints", (0, 1, 4))
    names = ("checkpoint_offsets", "checkpoint_indices") if columns else ()
    return {
        "cu_seqlens": meta.indices("cu_seqlens", sequences + 1),
        "state_indices": meta.indices("state_indices", sequences),
        "initial_indices": meta.maybe("initial_indices", meta.indices("initial_indices", sequences)),
        **{name: meta.indices(name, sequences, columns) for name in names},
    }


def _decodes(meta: MetaInputs, *columns: int) -> tuple[int, Arguments]:
    """Return the number of tokens and the index tensors of a decode that keeps states."""
    sequences = meta.sequences()
    tokens = sequences * meta.choose("length", range(meta.steps(), 0, -1))
    is_ragged = tokens > sequences or meta.either("ragged")
    return tokens, {
        "cu_seqlens": meta.indices("cu_seqlens", sequences + 1) if is_ragged else None,
        "state_indices": meta.indices("state_indices", sequences, *columns),
        "num_accepted_tokens": meta.maybe("num_accepted_tokens", meta.indices("num_accepted_tokens", sequences)),
    }


def attn_res(layer: AttnRes, meta: MetaInputs) -> Arguments:
    tokens, size, num_blocks = meta.tokens(), meta.spec.hidden_size, meta.choose("num_blocks", range(layer.blocks + 1))
    weights = meta.choose("dtype of the weights", [meta.spec.dtype, torch.float32])
    return {
        "prefix": meta.tensor("prefix", tokens, size),
        "delta": meta.maybe("delta", meta.tensor("delta", tokens, size)),
        "blocks": meta.tensor("blocks", tokens, layer.blocks, size),
        "norm_weight": meta.tensor("norm_weight", size, dtype=weights),
        "qk_weight": meta.tensor("qk_weight", size, dtype=weights),
        "output_norm_weight": meta.maybe("output_norm_weight", meta.tensor("output_norm_weight", size, dtype=weights)),
        "num_blocks": num_blocks,
        "block_write_idx": num_blocks if meta.either("write") and num_blocks < layer.blocks else -1,
        "eps": layer.eps,
        "output_norm_eps": layer.eps,
        "batch_invariant": meta.either("batch_invariant"),
        "out": meta.out(tokens, size),
    }
