"""The models' shapes, and an engine for one with random weights."""

import dataclasses
import itertools
import json
import os
from pathlib import Path
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Model:
    title: str
    config: dict[str, Any]  # of config.json
    backend: str
    triton_backend: str | None  # vLLM's own, if it has one for this kind of attention
    cache_gib: float  # in bf16: enough for the largest workload
    fp8_share: float = 0.52  # of that, for an FP8 cache
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # of `vllm.LLM`, besides SETTINGS


_COMMON = {
    "torch_dtype": "bfloat16",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 5e5,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
}
_LLAMA = _COMMON | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_DEEPSEEK = _COMMON | {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_layer_freq": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": False,
}
_LITE = _DEEPSEEK | {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "num_hidden_layers": 14,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "vocab_size": 102400,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "scoring_func": "softmax",
    "topk_method": "greedy",
}
_V32 = _DEEPSEEK | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "num_hidden_layers": 20,
    "hidden_size": 7168,
    "intermediate_size": 2304,
    "vocab_size": 16160,
    "q_lora_rank": 1536,
    "index_topk": 2048,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "first_k_dense_replace": 20,  # so attention's share of a step is higher than in the real model
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 0,
}
_V4 = _COMMON | {  # the attention of DeepSeek-V4-Flash
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "num_hidden_layers": 8,
    "compress_ratios": [0, 4, 128, 4, 128, 4, 128, 4],
    "hidden_size": 4096,
    "vocab_size": 16160,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_topk": 512,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "num_hash_layers": 8,  # a token's id picks its experts, so no rounding error changes them
    "moe_intermediate_size": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 0,
}
_QWEN = _COMMON | {  # the attention and Gated DeltaNet of Qwen3.5-35B-A3B
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 8,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
    "hidden_size": 2048,
    "intermediate_size": 4608,  # as wide as the nine experts that a token uses
    "vocab_size": 16160,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
}

_NO_JIT_WARMUP = {"kernel_config": {"enable_jit_warmup": False}}  # vLLM's takes many minutes for V4

MODELS = {
    "llama": Model("Llama-3-8B", _LLAMA, "HAL", "TRITON_ATTN", 16.6),
    "lite": Model("DeepSeek-V2-Lite, 14 layers", _LITE, "HAL_MLA", "TRITON_MLA", 4.4),
    "v32": Model("DeepSeek-V3.2, one rank of 8, 20 layers, no experts", _V32, "HAL_MLA_SPARSE", None, 7, 0.66),
    "v4": Model("DeepSeek-V4-Flash, 8 layers, narrow experts", _V4, "HAL_MLA_SPARSE", None, 8, 1, _NO_JIT_WARMUP),
    "qwen": Model("Qwen3.5-35B-A3B, 8 layers, no experts", _QWEN, "HAL", "TRITON_ATTN", 8, 1),
}

SETTINGS: dict[str, Any] = {
    "max_model_len": 34816,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 8192,
    "enable_prefix_caching": True,
    "gpu_memory_utilization": 0.05,  # vLLM wants this share free at its start, and another engine holds much of the GPU
}


def start(model: Model, cache: str, backend: str | None, folder: Path) -> Any:
    """Return a `vllm.LLM` that runs in this process, so that its steps can be timed. None is vLLM's default backend."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm

    _use_random_weights()
    (folder / "config.json").write_text(json.dumps(model.config))
    return vllm.LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        attention_backend=backend,
        kv_cache_dtype=cache,
        kv_cache_memory_bytes=int(model.cache_gib * 2**30 * (model.fp8_share if "fp8" in cache else 1)),
        **SETTINGS | model.settings,
    )


def _use_random_weights() -> None:
    """Give every engine the same weights of a usual size. With vLLM's, of about 1e-3, attention changes no logit."""
    from vllm.model_executor.model_loader import dummy_loader

    seeds = itertools.count(1)

    @torch.no_grad()
    def fill(tensor: torch.Tensor, name: str = "", **_: Any) -> None:
        is_quantization = name.endswith("scale") and "hc_" not in name  # V4's hyper-connections have learned scales
        if is_quantization or not tensor.is_floating_point():
            return
        generator = torch.Generator(tensor.device).manual_seed(next(seeds))
        if name.endswith("A_log"):  # with a rate near 1, a wrong state would fade before it changed a logit
            tensor.uniform_(-6, -2, generator=generator)
        elif tensor.ndim == 1:
            tensor.fill_(0 if "bias" in name else 1)
        else:
            tensor.normal_(0, tensor.shape[-1] ** -0.5, generator=generator)

    dummy_loader.initialize_single_dummy_weight = fill
