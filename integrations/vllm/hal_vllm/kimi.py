"""Kimi-Linear and Kimi-K3: their own MLA layer and their attention residuals. `linear_layers` has their KDA.

vLLM 0.35 and 0.36 have no hook for these, so `take_over` replaces names in their modules. It is called only when a
Kimi model builds a layer on HAL_MLA. An MLA layer on another backend keeps vLLM's methods, whereas `attn_res` stays
replaced for the whole process.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.models.kimi_k3.nvidia import model
from vllm.models.kimi_k3.nvidia.mla import MultiHeadLatentAttention

import hal
from hal_vllm import caches, linear_layers, refusals, runtime, sharding, warmup

_backend = functools.cache(runtime.get_backend)


def process_weights_after_loading(self: Any) -> None:
    ORIGINALS["process_weights_after_loading"](self)
    linear_layers.take_over(self.impl.vllm_config)


def _attention(self: Any, *arguments: Any) -> None:
    if get_forward_context().attn_metadata is None:  # vLLM is profiling memory, and this layer would not tell its impl
        self.impl.reserve_workspace()
    ORIGINALS["_attention"](self, *arguments)


def _forward_prefill_fused(
    self: Any,
    q: torch.Tensor,
    kv_c_normed: torch.Tensor,
    k_pe: torch.Tensor,
    positions: None,  # these two are for RoPE, which `prepare` refuses
    cos_sin_cache: None,
    slot_mapping: torch.Tensor,
    attn_metadata: Any,
    out: torch.Tensor,
) -> None:
    self.impl.do_kv_cache_update(kv_c_normed, k_pe, self.kv_cache, slot_mapping, self.kv_cache_dtype, self._k_scale)
    self.impl.forward_mha(q, kv_c_normed, k_pe, self.kv_cache, attn_metadata, self._k_scale, out)


def _decode_concat_cache(
    self: Any,
    ql_nope: torch.Tensor,
    q_pe: torch.Tensor,
    kv_c_normed: torch.Tensor,
    k_pe: torch.Tensor,
    positions: None,
    cos_sin_cache: None,
    slot_mapping: torch.Tensor,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Write the decodes' latents and return their queries, which vLLM's method would round to an FP8 cache's format."""
    self.impl.do_kv_cache_update(kv_c_normed, k_pe, self.kv_cache, slot_mapping, self.kv_cache_dtype, self._k_scale)
    return (ql_nope, q_pe) if self.dcp_world_size == 1 else torch.cat([ql_nope, q_pe], -1)


def attn_res(
    prefix: torch.Tensor,
    delta: torch.Tensor | None,
    blocks: torch.Tensor,
    norm_weight: torch.Tensor,
    qk_weight: torch.Tensor,
    output_norm_weight: torch.Tensor | None,
    num_blocks: int,
    block_write_idx: int,
    eps: float,
    output_norm_eps: float,
) -> torch.Tensor:
    tensors = prefix, delta, blocks, norm_weight, qk_weight, output_norm_weight
    scalars = num_blocks, block_write_idx, eps, output_norm_eps
    return _backend().attn_res(*tensors, *scalars, batch_invariant=bool(envs.VLLM_BATCH_INVARIANT))


REPLACEMENTS: list[tuple[Any, Callable[..., Any]]] = [
    (MultiHeadLatentAttention, process_weights_after_loading),
    (MultiHeadLatentAttention, _attention),
    (MultiHeadLatentAttention, _forward_prefill_fused),
    (MultiHeadLatentAttention, _decode_concat_cache),
    (model, attn_res),
]
"""Each function takes the place of the one with its name, and has that one's parameters."""

ORIGINALS = {ours.__name__: getattr(owner, ours.__name__) for owner, ours in REPLACEMENTS}


def take_over() -> None:
    """Replace vLLM's functions, after checking their parameters."""
    for _, ours in REPLACEMENTS:
        if ours is not _attention:  # that one only passes its arguments on
            refusals.check_parameters(ours, ORIGINALS[ours.__name__])
    for owner, ours in REPLACEMENTS:
        setattr(owner, ours.__name__, _for_our_layers(ours) if owner is MultiHeadLatentAttention else ours)


def _for_our_layers(ours: Callable[..., Any]) -> Callable[..., Any]:
    original = ORIGINALS[ours.__name__]

    def method(layer: Any, *arguments: Any) -> Any:
        return (ours if layer.attn_backend.get_name() == "HAL_MLA" else original)(layer, *arguments)

    return method


def prepare(config: Any) -> None:
    """Adapt the model's MLA layers to the replacements, and refuse one that hal cannot serve."""
    for layer in config.compilation_config.static_forward_context.values():
        if not isinstance(layer, MultiHeadLatentAttention) or layer.attn_backend.get_name() != "HAL_MLA":
            continue
        if layer.rotary_emb is not None:
            raise ValueError("HAL_MLA does not support Kimi's MLA layer with RoPE, which a DSpark draft model has")
        if layer.dcp_manager is not None and layer.kv_cache_dtype in caches.FP8_WITH_SCALE:
            # vLLM's own gather has buffers for FP8 queries.
            layer.dcp_manager.query_gather = functools.partial(sharding.gather_heads, dim=1)


def describe(config: Any) -> tuple[list[warmup.Layer], dict[str, Any]]:
    """Return the model's attention residuals for the warmup, and the settings that those need."""
    text = config.model_config.hf_text_config
    layers: list[warmup.Layer] = []
    settings = {"hidden_size": text.hidden_size}
    if (size := text.attn_res_block_size) is not None:
        layers.append(hal.AttnRes(math.ceil(text.num_hidden_layers / size), size, text.rms_norm_eps))
    return layers, settings
