"""The kinds of layer that a warmup compiles for. Head counts are those of one tensor-parallel rank."""

from typing import NamedTuple

import torch

Dtype = torch.dtype | str

FP8_FORMATS = ("fp8_ds_mla", "fp8_per_tensor")
"""The FP8 formats of an MLA cache: a scale for each 128 channels of each token, or one scale for the whole cache."""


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
    key_ranges: bool = False  # whether calls may have this mask
    tree_mask: bool = False  # or this one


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


class Compressor(NamedTuple):
    """The pooling of `ratio` tokens into an entry. A warmup covers it in fp32 and in the activations' dtype."""

    size: int  # of an entry
    ratio: int
    overlap: bool = False
    page_size: int | None = None  # of its history; by default the model's


class Indexer(NamedTuple):
    """The indexer of DeepSeek's sparse attention, which selects `topk` keys for each query."""

    heads: int  # every rank has all of them
    head_size: int
    topk: int
    ratio: int = 1  # the tokens that one of its keys stands for
    page_size: int | None = None  # by default the model's


class KDA(NamedTuple):
    """A layer of Kimi Delta Attention, or with `head_gate` of Gated DeltaNet. Its convolution is a `Conv`."""

    heads: int
    head_size: int
    lower_bound: float | None = None  # of the gate
    key_heads: int | None = None  # the heads of q and k, if they are fewer than `heads`
    value_size: int | None = None  # the head size of v, if it is not `head_size`
    head_gate: bool = False  # whether a head has one gate for all its channels


class Conv(NamedTuple):
    """A short causal convolution. A warmup covers it with and without a bias and an activation."""

    channels: int
    width: int


class AttnRes(NamedTuple):
    """Kimi's attention residuals, over `blocks` blocks of `block_size` layers each."""

    blocks: int
    block_size: int
    eps: float


Layer = Attention | MLA | CompressedAttention | Compressor | Indexer | KDA | Conv | AttnRes
