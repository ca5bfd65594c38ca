"""DeepSeek-V3.2's and GLM-5's indexer, which selects the k tokens that each query attends to.

vLLM 0.35 and 0.36 have no hook for it: their model calls the function `sparse_attn_indexer` directly. So `take_over`
replaces that name in the model's module. It is called only for a layer whose backend is HAL_MLA_SPARSE, and the
replacement hands every other layer to vLLM's function.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v32 import attention as model

import hal
from hal_vllm import base, caches, runtime, sharding, warmup

PARAMETERS = ["hidden_states", "k_cache_prefix", "kv_cache", "q_quant", "q_scale", "k", "weights"]
"""The first parameters of the function that is replaced. The model passes them by position."""


@dataclass
class SparseMetadata:
    """One batch of all sequences: the indexer and sparse attention treat prompt chunks and decodes alike."""

    batch: hal.Batch
    num_actual_tokens: int
    prefill: None = None  # tells vLLM's layer that no query takes dense attention
    shardq: None = None  # and that the queries are not split among ranks


class SparseBuilder(base.Builder):
    is_sparse = True

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> SparseMetadata:
        return SparseMetadata(self.paged_batch(common_attn_metadata), common_attn_metadata.num_actual_tokens)

    def describe_layers(self) -> tuple[list[warmup.Layer], dict[str, Any]]:
        """Return all sparse layers with their indexers, which is how hal knows that their attention is sparse."""
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        indexers = [layer.hal_selector.describe() for layer in layers if hasattr(layer, "hal_selector")]
        sparse = [layer for layer in layers if getattr(layer, "use_sparse", False) and hasattr(layer.impl, "describe")]
        return [*(layer.impl.describe(layer) for layer in sparse), *indexers], {}


class IndexerBackend(base.Backend):
    """vLLM treats the indexer's cache as a layer of its own, which needs a builder but has no impl."""

    @staticmethod
    def get_name() -> str:
        return "HAL_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[SparseBuilder]:
        return SparseBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [64]


class Selector:
    """Scores the keys of one layer's indexer, and writes each query's top k positions for sparse attention to read."""

    def __init__(self, indexer: Any, exchanged_bytes: int) -> None:
        self.backend = runtime.get_backend()
        self.heads, self.head_size, self.k = indexer.n_head, indexer.head_dim, indexer.topk_tokens
        self.positions = indexer.topk_indices_buffer
        self.cache = caches.CacheView(hal.IndexerCache.from_packed)
        # The order of the positions decides the last bits of sparse attention.
        self.order: Literal["any", "index"] = "index" if envs.VLLM_BATCH_INVARIANT else "any"
        ranks = get_current_vllm_config().parallel_config.decode_context_parallel_size
        candidate_bytes = (1 + ranks) * 2 * self.positions.nbytes if ranks > 1 else 0  # a score and a position each
        self.exchanged_bytes = max(exchanged_bytes, candidate_bytes)

    def describe(self) -> hal.Indexer:
        return hal.Indexer(self.heads, self.head_size, self.k)

    def __call__(self, q: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor, step: Any) -> None:
        """`q` is FP8, with its scales in `weights`. The new keys are in the cache, and `step` has their batch."""
        inputs, out = (q, weights, self.cache.of(cache), step.batch, self.k), self.positions[: q.shape[0]]
        if step.batch.shard is None:
            self.backend.indexer_topk(*inputs, order=self.order, out=out)
        else:  # any rank may hold all of the best k
            candidates = self.backend.indexer_topk(*inputs, return_candidates=True)
            self.backend.merge_topk(sharding.gather_candidates(candidates), self.k, out=out)


def take_over(indexer: Any, exchanged_bytes: int = 0) -> None:
    """Make one layer's indexer run on hal.

    vLLM's memory profile runs the indexer but not the attention, so the indexer reserves attention's `exchanged_bytes`.
    """
    if type(indexer) is not model.DeepseekV32Indexer:
        raise ValueError(
            f"HAL_MLA_SPARSE supports the indexer of DeepSeek-V3.2 and GLM-5, not {type(indexer).__name__}"
        )
    _replace_function()
    indexer.k_cache.get_attn_backend = lambda: IndexerBackend
    indexer.k_cache.hal_selector = Selector(indexer, exchanged_bytes)


@functools.cache
def _replace_function() -> None:
    original = model.sparse_attn_indexer
    if (found := list(inspect.signature(original).parameters)[: len(PARAMETERS)]) != PARAMETERS:
        raise RuntimeError(f"hal expects vLLM's sparse_attn_indexer to begin with {PARAMETERS}, and found {found}")
    model.sparse_attn_indexer = functools.partial(_select, original)


def _select(original: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    _, name, cache, q, _, _, weights = arguments[: len(PARAMETERS)]
    context = get_forward_context()
    selector = getattr(context.no_compile_layers[name], "hal_selector", None)
    if selector is None:
        original(*arguments, **options)
    elif context.attn_metadata is None:  # vLLM is profiling memory
        runtime.reserve_workspace(selector.backend, selector.exchanged_bytes)
    else:
        selector(q, weights, cache, context.attn_metadata[name])
