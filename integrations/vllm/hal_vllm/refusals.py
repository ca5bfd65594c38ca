"""The settings that are refused at start-up, with the reasons.

vLLM itself refuses whatever a backend's `supports_*` methods deny. These are the cases that it does not ask about.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import vllm
from vllm import envs
from vllm.platforms import current_platform

from hal_vllm import caches

VERSIONS = ("0.35", "0.36")
"""The releases of vLLM that are tested. Its attention interface changes in most releases."""

FP8_QUERIES = "hal_mla_fp8_queries"
"""The option in `--additional-config` with which vLLM rounds the absorbed queries to FP8."""

V4_PAGE_TOKENS = 256
"""The tokens that a page of DeepSeek-V4's entries stands for, as vLLM's backends for that model have it."""


def of_installation() -> Iterator[str]:
    """Yield the reasons why no backend of ours works with this vLLM."""
    if ".".join(vllm.__version__.split(".")[:2]) not in VERSIONS:
        yield f"hal supports vLLM {' and '.join(VERSIONS)}, and this is {vllm.__version__}"
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        yield f"hal's plugin needs an NVIDIA GPU, and vLLM's platform is {current_platform.device_name}"


def of_all(config: Any) -> Iterator[str]:
    """Yield the reasons why no backend of ours can serve this `VllmConfig`."""
    if envs.VLLM_BATCH_INVARIANT and config.parallel_config.decode_context_parallel_size > 1:
        yield "batch invariance is not supported with DCP, as the order of a sum over the ranks may depend on the batch"


def of_dense(config: Any) -> Iterator[str]:
    """Yield the reasons why HAL cannot serve this `VllmConfig`."""
    if config.model_config is not None and config.model_config.is_diffusion:
        yield "a diffusion model mixes causal and bidirectional requests in one step, and a call of hal has one mask"


def of_mla(config: Any) -> Iterator[str]:
    """Yield the reasons why neither MLA backend can serve this `VllmConfig`."""
    if config.lora_config is not None:
        yield "LoRA is not supported with MLA, because hal expands the latents with kv_b_proj's base weight"
    if is_kimi(config):
        yield from _of_kimi(config)


def is_kimi(config: Any) -> bool:
    """Return whether the model is Kimi-Linear or Kimi-K3. Kimi-K2 is DeepSeek-V3 to vLLM."""
    return config.model_config is not None and config.model_config.hf_text_config.model_type == "kimi_linear"


def additional_option(config: Any, name: str) -> Any:
    """Return an option in `--additional-config`."""
    return config.additional_config.get(name, "auto") if isinstance(config.additional_config, dict) else "auto"


def wants_fp8_queries(config: Any, kv_cache_dtype: str, is_sparse: bool) -> bool:
    """Return whether the user has opted in to FP8 queries, and raise if this MLA layer cannot take them."""
    wanted = additional_option(config, FP8_QUERIES)
    if wanted is False or wanted == "auto":
        return False
    if wanted is not True:
        raise ValueError(f"{FP8_QUERIES} must be true or false, got {wanted!r}")
    if is_sparse or is_kimi(config) or kv_cache_dtype not in caches.FP8_WITH_SCALE:
        raise ValueError(
            f"{FP8_QUERIES} needs HAL_MLA with --kv-cache-dtype fp8, and a model other than Kimi's hybrids"
        )
    return True


def _of_kimi(config: Any) -> Iterator[str]:
    if (backend := additional_option(config, "decode_backend")) != "auto":
        yield f"decode_backend={backend} runs Kimi's decodes without the attention backend"
    if config.cache_config.use_replayssm:
        yield "use_replayssm verifies KDA's drafts without a state for each, and hal's kernel stores one for each"


def of_indexer(config: Any) -> Iterator[str]:
    """Yield the reasons why hal's indexer cannot serve this `VllmConfig`."""
    attention = config.attention_config
    if attention.indexer_kv_dtype not in ("auto", "fp8", "fp8_e4m3"):
        yield f"the indexer's cache is FP8, and indexer_kv_dtype is {attention.indexer_kv_dtype}"
    if attention.indexer_logits_dtype not in ("auto", "float32"):
        yield f"the indexer's scores are float32, and indexer_logits_dtype is {attention.indexer_logits_dtype}"
    if (topk := config.kernel_config.sparse_indexer_topk_backend) != "auto":
        yield f"hal runs its own top-k, and sparse_indexer_topk_backend is {topk}"


def of_v4(config: Any) -> Iterator[str]:
    """Yield the reasons why hal cannot serve DeepSeek-V4, whose layers never ask a backend."""
    cache, parallel = config.cache_config, config.parallel_config
    backend, drafts = config.attention_config.backend, config.speculative_config
    if getattr(backend, "name", None) != "HAL_MLA_SPARSE":
        yield "it needs --attention-backend HAL_MLA_SPARSE"
    if drafts is not None and drafts.attention_backend not in (None, backend):
        yield f"its drafts use the same backend, and theirs is {drafts.attention_backend.name}"
    if cache.cache_dtype not in ("auto", "fp8", "fp8_e4m3", "fp8_ds_mla"):
        yield f"its cache has FP8 rows of 584 bytes, and kv_cache_dtype is {cache.cache_dtype}"
    if cache.user_specified_block_size and cache.block_size != V4_PAGE_TOKENS:
        yield f"its pages have {V4_PAGE_TOKENS} tokens, and block_size is {cache.block_size}"
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "hal does not shard compressed entries, as context parallelism needs"
    if config.kv_transfer_config is not None:
        yield "a KV connector's peer may be vLLM's compressor, which caches its gates with their bias, unlike hal's"
    if drafts is not None and drafts.method not in ("mtp", "ngram", "ngram_gpu"):
        yield f"its drafts come from MTP or n-grams, and the method is {drafts.method}"
    untested = {
        "adaptive verification": drafts is not None and drafts.enable_adaptive_verification,
        "batch invariance": envs.VLLM_BATCH_INVARIANT,
        "HiSparse": config.attention_config.hisparse_config is not None,
        "LoRA": config.lora_config is not None,
        "microbatching": parallel.use_ubatching,
    }
    yield from (f"{feature} is not supported" for feature, is_on in untested.items() if is_on)
    yield from of_indexer(config)


def check_parameters(ours: Callable[..., Any], theirs: Callable[..., Any]) -> None:
    """Raise unless a function of ours has the parameters of the one that it is to replace in vLLM."""
    wanted, found = (list(inspect.signature(function).parameters) for function in (ours, theirs))
    if found != wanted:
        raise RuntimeError(f"hal expects vLLM's {ours.__name__} to take {wanted}, and found {found}")


def refuse_options(backend: str, options: Mapping[str, Any]) -> None:
    """Raise if a model gives its attention layer options that we do not implement. None means that one is off."""
    if given := sorted(name for name, value in options.items() if value is not None):
        raise ValueError(f"{backend} does not support this model, whose attention needs {', '.join(given)}")
