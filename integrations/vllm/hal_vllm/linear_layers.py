"""Sends a hybrid model's linear attention to hal: Qwen's Gated DeltaNet, and Kimi's delta attention (KDA).

vLLM 0.35 and 0.36 have no hook for the sequence mixing of these layers. So once a model has been built with one of our
backends, `take_over` replaces one method on each such layer. No class changes. The projections and the gated norm
remain vLLM's, and so does a whole layer that hal cannot serve, with the reason in the log.
"""

import os
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.abstract import MambaBase

import hal
from hal_vllm import delta_rule, refusals, runtime, warmup

logger = init_logger("vllm.hal")

MAX_KEY_SIZE = 256  # of `chunked_kda`'s CUDA kernel
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _forward_core(
    self: Any, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor
) -> None:
    self.hal_mixer.mix(mixed_qkv, a, b, core_attn_out)


def _forward(
    self: Any,
    mixed_qkv: torch.Tensor,
    g1: torch.Tensor,
    g2: torch.Tensor,
    beta: torch.Tensor,
    core_attn_out: torch.Tensor,
) -> None:
    self.hal_mixer.mix(mixed_qkv, g1[0], beta[0], core_attn_out[0])
    core_attn_out.copy_(self.o_norm(core_attn_out, g2))


def _qwen_shape(layer: Any) -> hal.KDA:
    heads, key_heads = layer.num_v_heads // layer.tp_size, layer.num_k_heads // layer.tp_size
    return hal.KDA(heads, layer.head_k_dim, key_heads=key_heads, value_size=layer.head_v_dim, head_gate=True)


def _kimi_shape(layer: Any) -> hal.KDA:
    return hal.KDA(layer.local_num_heads, layer.head_dim, layer.gate_lower_bound)


class Family(NamedTuple):
    method: Callable[..., None]  # takes the place of the one with its name, and has that one's parameters
    shape_of: Callable[[Any], hal.KDA]
    options: tuple[str, ...]  # in `--additional-config`, each of which names a kernel of vLLM's
    variables: tuple[str, ...] = ()  # likewise


QWEN = Family(
    _forward_core,
    _qwen_shape,
    ("gdn_prefill_backend",),
    ("VLLM_GDN_DECODE_KERNEL", "VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE"),
)
# Only Kimi's method must end a piecewise graph itself. Qwen's is inside a custom operator that does.
KIMI = Family(
    eager_break_during_capture(_forward),
    _kimi_shape,
    ("kda_prefill_backend", "kda_decode_backend", "kda_spec_decode_backend"),
)
# By name, so that no other model imports these. A subclass may compute something else.
FAMILIES = {"QwenGatedDeltaNetAttention": QWEN, "KimiGatedDeltaNetAttention": KIMI, "KimiK3DeltaAttention": KIMI}


def take_over(config: Any) -> None:
    """Send the model's linear layers to hal. This must come before its first run, which vLLM may trace."""
    for layer in config.compilation_config.static_forward_context.values():
        if not isinstance(layer, MambaBase) or hasattr(layer, "hal_mixer"):
            continue
        name = type(layer).__name__
        if reasons := list(_reasons_to_leave(layer, config)):
            logger.warning_once("%s runs on vLLM's kernels and not on hal's: %s", name, "; ".join(reasons))
            continue
        family = FAMILIES[name]
        method = types.MethodType(family.method, layer)
        refusals.check_parameters(method, getattr(layer, method.__name__))
        setattr(layer, method.__name__, method)
        layer.hal_mixer = delta_rule.Mixer(layer, family.shape_of(layer), runtime.get_backend())
        if family is QWEN:
            layer.enable_fused_gdn_spec_decode = False  # that path would not call the method
        logger.info_once("%s runs its convolution and delta rule on hal", name)


def _reasons_to_leave(layer: Any, config: Any) -> Iterator[str]:
    if (family := FAMILIES.get(type(layer).__name__)) is None:
        yield "the plugin does not know this layer"
        return
    for option in family.options:
        if (kernel := refusals.additional_option(config, option)) != "auto":
            yield f"{option}={kernel} asks for them"
    yield from (f"{variable} is set" for variable in family.variables if variable in os.environ)
    if envs.VLLM_BATCH_INVARIANT:
        yield "hal's delta rule gives a token other bits in a prefill than in a decode"
    if config.cache_config.use_replayssm:
        yield "hal has no ReplaySSM"
    if family is QWEN and layer.beta_scale != 1:
        yield "hal does not scale beta, as linear_allow_neg_eigval asks"
    if family is QWEN and layer.activation not in ("silu", "swish"):
        yield f"hal's convolution has no {layer.activation}"
    if (size := family.shape_of(layer).head_size) > MAX_KEY_SIZE:
        yield f"hal's kernel takes keys of at most {MAX_KEY_SIZE} channels, and these have {size}"
    window_dtype, state_dtype = layer.get_state_dtype()[:2]
    if window_dtype not in (config.model_config.dtype, torch.float32) or state_dtype not in FLOATS:
        yield f"hal cannot keep the states of a {config.model_config.dtype} model in {window_dtype} and {state_dtype}"


def warm_up(config: Any) -> None:
    """Warm up the layers that `take_over` has sent to hal."""
    for layer in config.compilation_config.static_forward_context.values():
        if hasattr(layer, "hal_mixer"):
            warmup.warm_up(layer.hal_mixer.describe(), config, state_dtype=layer.get_state_dtype()[1])
