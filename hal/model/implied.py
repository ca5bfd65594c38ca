"""What some model families leave out of their configs, because their code or its defaults supply it."""

import re
from typing import Any

from hal.errors import InvalidInput
from hal.model.fields import Fields

_SINKS = {"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": True}
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_GEMMA_2 = _GEMMA | {"sliding_window": 4096, "query_pre_attn_scalar": 256}
_GEMMA_4 = _GEMMA | {"sliding_window": 512, "attention_multiplier": 1.0}
_INDEXER = {"index_topk": 2048}
_V4_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096}

# The families whose code we have read, each with the values of the fields that a config may omit.
# A family's name is its `model_type` without underscores, which is also how its architectures begin.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "bloom": {"alibi": True},
    "deepseekv3": {},
    "deepseekv32": _INDEXER,
    "deepseekv4": {"head_dim": 512, "sliding_window": 128, "index_n_heads": 64, "index_topk": 512},
    "falcon": {"multi_query": True},
    "flint": _SINKS,
    "gemma": {"num_key_value_heads": 16, "head_dim": 256},
    "gemma2": _GEMMA_2 | {"attn_logit_softcapping": 50.0},
    "gemma3": _GEMMA_2 | {"max_position_embeddings": 131072},
    "gemma3n": _GEMMA_4 | {"num_key_value_heads": 2},
    "gemma4": _GEMMA_4,
    "gemma4unified": _GEMMA_4 | {"sliding_window": 1024},
    "glmmoedsa": _INDEXER,
    "gptbigcode": {"multi_query": True},
    "gptoss": _SINKS | {"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128},
    "granitemoeswa": _SINKS,
    "graniteswa": _SINKS,
    "kimik3": {},
    "kimilinear": {},
    "llama": {},
    "mimov2flash": {"add_swa_attention_sink_bias": True},
    "minicpm3": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "openaiprivacyfilter": _SINKS | {"is_causal": False},
    "qwen2": _QWEN,
    "qwen2moe": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3moe": _QWEN,
    "zamba": {},
    "zamba2": {},
}


def family_of(*configs: Fields) -> str | None:
    """Return the first known family that the configs name, if any."""
    return next((name for config in configs for name in _names(config) if name in _DEFAULTS), None)


def completed(text: Fields, outer: Fields, family: str | None) -> Fields:
    """Return a language model's config, with what its family implies written out in the shared fields."""
    config, names = text.with_defaults(**_DEFAULTS[family]) if family else text, _names(text)
    is_bert = config.get("type_vocab_size") is not None or any("bert" in name for name in names)
    if is_bert and not config.get("is_decoder") and not any("decoder" in name for name in names):
        config = config.with_defaults(is_causal=False)
    if family == "gemma3" and outer.get("vision_config") is not None:  # an image's tokens see each other
        config = config.with_defaults(is_mm_prefix_lm=True)
    return _derived(family, config)


def _names(config: Fields) -> list[str]:
    """Return the names that may be the config's family. A derived model often keeps its base's architecture."""
    architectures = [
        re.split(r"For[A-Z]|(?:LMHead)?Model$", str(name))[0] for name in config.items("architectures") or ()
    ]
    names = [str(config.get("model_type")), *architectures]
    return [name.lower().replace("_", "").removesuffix("text") for name in names]


def _with_compression(config: Fields) -> Fields:
    """Write DeepSeek-V4's layers as transformers does. A checkpoint has each one's ratio in `compress_ratios`."""
    kinds = {ratio: kind for kind, ratio in _V4_RATIOS.items()}
    if not config.items("layer_types"):
        if not (ratios := config.items("compress_ratios")) or any(ratio not in [*kinds] for ratio in ratios):
            raise InvalidInput(f"{config.name('compress_ratios')} must list 0, 4 or 128 for each layer, got {ratios}")
        config = config.with_values(layer_types=[kinds[ratio] for ratio in ratios])
    if config.get("qk_rope_head_dim") is None:
        share = config.number("partial_rotary_factor") or 1 / 8
        config = config.with_values(qk_rope_head_dim=int(config.size("head_dim") * share))
    rates = config.section("compress_rates").with_defaults(**_V4_RATIOS)
    return config.with_values(compress_rates={kind: rates.get(kind) for kind in rates})


def _derived(family: str | None, config: Fields) -> Fields:
    """Add the fields that a family computes from others."""
    match family:
        case "deepseekv4":
            return _with_compression(config)
        case "gemma3" if config.get("use_bidirectional_attention") and config.get("sliding_window"):
            return config.with_defaults(local_attention=config.size("sliding_window"))
        case "gemma4" | "gemma4unified" if config.get("per_layer_config") is None:
            if not config.get("attention_k_eq_v"):
                config = config.with_values(num_global_key_value_heads=None)
            return config.with_defaults(global_head_dim=512)
        case "mimov2flash":
            if config.get("sliding_window_size") is not None:  # it counts only the keys before the query
                config = config.with_values(sliding_window=config.size("sliding_window_size") + 1)
            return config.with_defaults(swa_num_key_value_heads=2 * config.size("num_key_value_heads"))
        case "minicpm3":
            return config.with_defaults(v_head_dim=config.size("hidden_size") // config.size("num_attention_heads"))
        case "zamba" | "zamba2":
            return config.with_defaults(attention_multiplier=(config.size("attention_head_dim") / 2) ** -0.5)
    return config
