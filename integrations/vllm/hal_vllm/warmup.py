"""Compiles every kernel that the model can reach before vLLM captures a graph or serves a request.

vLLM has no warmup hook for an attention backend. It makes a builder for each group of layers once their page size is
settled, and before their first call, so each builder warms up its own layers.
"""

from collections.abc import Sequence
from typing import Any

from vllm.logger import init_logger
from vllm.v1.attention.backend import max_decode_query_len

import hal
from hal_vllm import runtime

logger = init_logger("vllm.hal")  # under vLLM's logger, to get its level and format

Layer = (
    hal.Attention | hal.MLA | hal.CompressedAttention | hal.Compressor | hal.Indexer | hal.KDA | hal.Conv | hal.AttnRes
)

_warm: set[hal.ModelSpec] = set()  # vLLM makes its builders twice, and many of them have equal layers


def warm_up(layers: Sequence[Layer], config: Any, **settings: Any) -> None:
    """Warm up these layers for the largest steps that a `VllmConfig` allows. `settings` are `hal.ModelSpec`'s."""
    defaults = {
        "model_type": config.model_config.hf_text_config.model_type,
        "dtype": config.model_config.dtype,
        "indexer_dtype": "fp8",
        "tp": config.parallel_config.tensor_parallel_size,
        "speculative_tokens": max_decode_query_len(config) - 1,
        "max_batch": config.scheduler_config.max_num_seqs,
        "max_tokens": config.scheduler_config.max_num_batched_tokens,
        "max_context": config.model_config.max_model_len,
    }
    spec = hal.ModelSpec.from_layers(dict.fromkeys(layers), **defaults | settings)
    if spec not in _warm:
        logger.info("%s", runtime.get_backend().warmup(spec, progress=False))
        _warm.add(spec)
