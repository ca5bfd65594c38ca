"""DeepSeek-V4 on HAL_MLA_SPARSE: attention to a window and to entries, the indexer's top-k, and the compressors.

In vLLM 0.35 and 0.36 this model picks its attention layer from a closed list. So `take_over` replaces the function that
picks, and our layer replaces `forward` on its own compressors and indexer. Other backends get vLLM's layers.

The projections remain vLLM's, and so do three fused kernels: the queries' norm and RoPE with the window's write, the
RoPE and quantization of the indexer's queries, and the inverse RoPE and quantization of the output.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.nvidia import model
from vllm.models.deepseek_v4.nvidia.flashinfer_sparse import pad_to_supported_q_heads
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention

import hal
from hal_vllm import caches, compressed, indexer, pooling, refusals, runtime, warmup


class Attention(DeepseekV4FlashMLAAttention):
    """Of FlashMLA's layer, this keeps only the output projection."""

    backend_cls, swa_backend_cls = compressed.EntryBackend, compressed.WindowBackend

    def __init__(self, vllm_config: Any, **options: Any) -> None:
        super().__init__(vllm_config, **options)
        self.hal_backend = runtime.get_backend()
        self.hal_window = caches.CacheView(hal.MLACache.from_packed)
        if self.compressor is not None:
            self._pool_on_hal(self.compressor, self)
        if self.indexer is not None:
            self._pool_on_hal(self.indexer.compressor, self.indexer.k_cache)
            self.indexer.k_cache.get_attn_backend = lambda: compressed.IndexerBackend
            self.hal_selector = indexer.Selector(self.indexer, exchanged_bytes=0)
            _replace_forward(self.indexer.indexer_op, self._select, like=self.indexer.indexer_op.forward_cuda)

    def _pool_on_hal(self, compressor: Any, target: Any) -> None:
        target.hal_pooler = pooling.Pooler(compressor, target, self.rotary_emb, for_indexer=target is not self)
        _replace_forward(compressor, target.hal_pooler.forward, like=compressor.forward)
        compressor.state_cache.get_attn_backend = lambda: compressed.HistoryBackend

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        """Return the fewest heads for which vLLM's kernel of the queries is compiled. hal needs no padding."""
        return int(pad_to_supported_q_heads(num_heads))

    def describe_to_hal(self) -> Iterator[warmup.Layer]:
        sizes = self.n_local_heads, self.nope_head_dim, self.rope_head_dim, self.scale, self.window_size
        layer = hal.CompressedAttention(*sizes, page_size=self.swa_cache_layer.block_size, cache_dtype="fp8")
        ratio, page_size = self.compress_ratio, refusals.V4_PAGE_TOKENS // self.compress_ratio
        if self.compressor is not None:
            layer = layer._replace(ratio=ratio, entry_page_size=page_size)
            yield self.hal_pooler.describe()
        if self.indexer is not None:
            layer = layer._replace(topk=self.hal_selector.k)
            yield self.indexer.k_cache.hal_pooler.describe()
            yield self.hal_selector.describe()._replace(ratio=ratio, page_size=page_size)
        yield layer

    def _select(self, hidden_states: torch.Tensor, q_quant: torch.Tensor, k: None, weights: torch.Tensor) -> None:
        if (metadata := get_forward_context().attn_metadata) is not None:
            keys = self.indexer.k_cache
            self.hal_selector(q_quant, weights, keys.kv_cache, metadata[keys.prefix])

    def forward_mqa(self, q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, output: torch.Tensor) -> None:
        """Attend from `q [T, H, 512]` into `output`, for prompt chunks and decodes alike. `kv` is in the cache."""
        if (metadata := get_forward_context().attn_metadata) is None:  # vLLM is profiling memory
            runtime.reserve_workspace(self.hal_backend)
            output.zero_()
            return
        window, heads = self.swa_cache_layer, self.n_local_heads
        keys: list[Any] = [self.hal_window.of(window.kv_cache), metadata[window.prefix].batch]
        if self.compressor is not None:
            keys += self.hal_pooler.entries.of(self.kv_cache), metadata[self.prefix].batch
        if self.indexer is not None:
            keys.append(self.hal_selector.positions[: q.shape[0]])
        sinks = self.attn_sink
        if heads < self.padded_heads:
            q, output, sinks = q[:, :heads], output[:, :heads], sinks[:heads]
        self.hal_backend.compressed_attention(
            q, *keys, scale=self.scale, window=self.window_size, sinks=sinks, out=output
        )


def _replace_forward(module: torch.nn.Module, ours: Any, like: Any) -> None:
    refusals.check_parameters(ours, like)
    module.forward = ours


@functools.cache
def take_over() -> None:
    """Replace vLLM's choice of the attention layer, which an MTP draft also asks."""
    original = model._select_dsv4_attn_cls

    def _select_dsv4_attn_cls(vllm_config: Any) -> Any:
        is_ours = getattr(vllm_config.attention_config.backend, "name", None) == "HAL_MLA_SPARSE"
        return Attention if is_ours else original(vllm_config)

    refusals.check_parameters(_select_dsv4_attn_cls, original)
    refusals.check_parameters(Attention.forward_mqa, DeepseekV4FlashMLAAttention.forward_mqa)
    model._select_dsv4_attn_cls = _select_dsv4_attn_cls


class DeepseekV4ForCausalLM(model.DeepseekV4ForCausalLM):
    """vLLM's model. The config names this class, which is how each worker comes to call `take_over`."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        take_over()
        super().__init__(vllm_config=vllm_config, prefix=prefix)
