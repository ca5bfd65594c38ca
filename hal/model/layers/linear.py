"""Linear attention: the delta rule and its short convolution, which keep their states in slots."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from hal.errors import InvalidInput
from hal.model.fields import Dtype
from hal.model.layers.base import Arguments, Layer, Sampler, checked_fields, samplers_of
from hal.model.meta_inputs import MetaInputs
from hal.model.serving import Serving


class KDA(NamedTuple):
    """A layer of Kimi Delta Attention, or with `head_gate` of Gated DeltaNet. Its convolution is a `Conv`."""

    heads: int
    head_size: int
    lower_bound: float | None = None  # of the gate
    key_heads: int | None = None  # the heads of q and k, if they are fewer than `heads`
    value_size: int | None = None  # the head size of v, if it is not `head_size`
    head_gate: bool = False  # whether a head has one gate for all its channels

    def checked(self, name: str, dtype: torch.dtype, cache_dtype: Dtype | None) -> Self:
        layer = self._replace(**checked_fields(name, self, dtype))
        if layer.lower_bound is not None and layer.lower_bound >= 0:
            raise InvalidInput(f"{name}.lower_bound must be below 0, got {layer.lower_bound}")
        if layer.heads % (layer.key_heads or 1):
            raise InvalidInput(f"{name}.key_heads must divide the layer's {layer.heads} heads, got {layer.key_heads}")
        key_heads = None if layer.key_heads == layer.heads else layer.key_heads
        value_size = None if layer.value_size == layer.head_size else layer.value_size
        return layer._replace(key_heads=key_heads, value_size=value_size)

    def samplers(self, serving: Serving, layers: Sequence[Layer]) -> dict[str, Sampler]:
        return samplers_of(self, chunked_kda, recurrent_kda)


class Conv(NamedTuple):
    """A short causal convolution. A warmup covers it with and without a bias and an activation."""

    channels: int
    width: int

    def checked(self, name: str, dtype: torch.dtype, cache_dtype: Dtype | None) -> Self:
        return self._replace(**checked_fields(name, self, dtype, width=2))

    def samplers(self, serving: Serving, layers: Sequence[Layer]) -> dict[str, Sampler]:
        return samplers_of(self, chunked_conv, recurrent_conv)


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
