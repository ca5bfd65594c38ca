"""HAL: multi-head and grouped-query attention, for decoders and encoders.

In each layer vLLM first calls `do_kv_cache_update` with the new keys and values, and then `forward`. One call of
`chunked_prefill` serves the whole step, whatever its mix of prompt chunks and decodes. A step of only decodes goes
to `decode`, which has fewer launches, and tiles that suit the number of queries.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionImpl, AttentionType, max_decode_query_len

import hal
from hal_vllm import base, caches, linear_layers, refusals, runtime, sharding, spans

ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


@dataclass
class DenseMetadata:
    batch: hal.Batch
    causal: bool
    num_actual_tokens: int  # read by vLLM
    # From `spans_of`. vLLM 0.35 clears the field of this name for Gemma 4's global layers, which stay causal.
    mm_prefix_query_range_tensor: torch.Tensor | None = None
    key_ranges: dict[tuple[int | None, bool], torch.Tensor] = field(default_factory=dict)  # made by the first layer

    def mask_of(self, layer: Any, tokens: int, window: int | None) -> dict[str, Any]:
        """Return the arguments of `chunked_prefill` that say which keys a layer's queries see."""
        if self.mm_prefix_query_range_tensor is None or not (self.causal and getattr(layer, "use_mm_prefix", True)):
            return {"causal": self.causal, "window": window}
        kind = window, layer.mm_prefix_clamp_sliding_window
        if kind not in self.key_ranges:
            self.key_ranges[kind] = spans.key_ranges(self.mm_prefix_query_range_tensor, self.batch, tokens, *kind)
        return {"causal": False, "key_ranges": self.key_ranges[kind]}


class DenseBuilder(base.Builder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if self.shard is not None:
            sharding.check_merge(self.layers[0].head_size_v, self.shard.world_size)
        self.encoder_lengths = None
        if self.layers[0].attn_type in ENCODERS:
            most = vllm_config.scheduler_config.max_num_seqs
            self.encoder_lengths = torch.zeros(most, dtype=torch.int32, device=device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> DenseMetadata:
        step = common_attn_metadata
        if self.encoder_lengths is None:
            return DenseMetadata(self.paged_batch(step), step.causal, step.num_actual_tokens, spans.spans_of(step))
        # An encoder has no cache. Its keys are those of this step, and lie end to end like its queries.
        starts, longest = step.query_start_loc, step.max_query_len
        lengths = torch.sub(starts[1:], starts[:-1], out=self.encoder_lengths[: step.num_reqs])
        batch = hal.Batch(None, lengths, starts, kv_starts=starts, max_q_len=longest, max_kv_len=longest)
        return DenseMetadata(batch, False, step.num_actual_tokens)


class DenseImpl(base.Impl, AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Sequence[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **other_options: Any,
    ) -> None:
        refusals.refuse_options("HAL", other_options)
        self.backend = runtime.get_backend()
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.window, self.softcap, self.sinks = float(scale), sliding_window, logits_soft_cap, sinks
        self.alibi_slopes = None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32, device=self.backend.device)
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self.is_encoder = attn_type in ENCODERS
        self.vllm_config = config = get_current_vllm_config()
        self.is_causal = not (self.is_encoder or config.attention_config.use_non_causal)
        self.max_decode_queries = max_decode_query_len(config)
        self.has_spans = config.model_config is not None and config.model_config.is_mm_prefix_lm
        self.dcp_comm_backend = config.parallel_config.dcp_comm_backend
        self.gathered_slopes = None
        if self.alibi_slopes is not None and self.dcp_world_size > 1:
            self.gathered_slopes = sharding.gather_heads(self.alibi_slopes, 0)
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.cache = caches.CacheView(self._wrap_cache)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """vLLM calls this when all the model's layers exist, and none has run."""
        linear_layers.take_over(self.vllm_config)

    def describe(self, layer: Any) -> hal.Attention:
        return hal.Attention(
            self.num_heads,
            self.num_kv_heads,
            self.head_size,
            self.scale,
            window=self.window,
            softcap=self.softcap or None,
            sinks=self.sinks is not None,
            alibi=self.alibi_slopes is not None,
            causal=self.is_causal,
            value_size=layer.head_size_v,
            paged=not self.is_encoder,
            cache_dtype=None if self.is_encoder else self.kv_cache_dtype,
            key_ranges=self.has_spans,
        )

    def _wrap_cache(self, tensor: torch.Tensor, layer: Any) -> hal.KVCache:
        if self.kv_sharing_target_layer_name is not None:  # an earlier layer wrote the cache, with its own FP8 scales
            layer = get_forward_context().no_compile_layers[self.kv_sharing_target_layer_name]
        return caches.kv_cache(tensor, self.head_size, self.kv_cache_dtype, layer)

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        """Write the new keys and values. vLLM pads with a slot of -1, which hal skips."""
        if not self.is_encoder and kv_cache.numel():  # the cache is empty while memory is profiled
            self.backend.write_kv(self.cache.of(kv_cache, layer), *caches.written_rows(slot_mapping, key, value))

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: DenseMetadata | None,
        output: torch.Tensor,
        output_scale: None = None,  # vLLM passes these only to an impl that offers to quantize its output
        output_block_scale: None = None,
    ) -> torch.Tensor:
        """Attend from `query [T, H, Dk]` into `output [T, H, Dv]`. Rows after the batch's last query are padding."""
        if attn_metadata is None:  # vLLM is profiling memory
            # Across ranks, the gathered queries exist once, and their results up to three times.
            exchanged = self.dcp_world_size * (query.nbytes + 3 * output.nbytes) if self.dcp_world_size > 1 else 0
            runtime.reserve_workspace(self.backend, exchanged)
            return output.zero_()
        cache = hal.KVCache(key, value) if self.is_encoder else self.cache.of(kv_cache, layer)
        batch, mask = attn_metadata.batch, attn_metadata.mask_of(layer, query.shape[0], self.window)
        if (shard := batch.shard) is None:
            self._attend(query, cache, batch, mask, self.alibi_slopes, self.sinks, output)
            return output
        sinks = None if self.sinks is None else sharding.own_sinks(self.sinks, shard)
        out, lse = self._attend(sharding.gather_heads(query, 1), cache, batch, mask, self.gathered_slopes, sinks, None)
        return output.copy_(sharding.merge_heads(out, lse, self.dcp_comm_backend))

    def _attend(
        self,
        query: torch.Tensor,
        cache: hal.KVCache,
        batch: hal.Batch,
        mask: dict[str, Any],
        alibi_slopes: torch.Tensor | None,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Any:
        """Attend into `out`. Without it, return a rank's partial result and its LSE."""
        attend: Callable[..., Any] = self.backend.chunked_prefill
        queries = batch.max_q_len or 0
        if mask["causal"] and queries <= self.max_decode_queries and query.shape[0] == queries * len(batch):
            attend, mask = self.backend.decode, {"window": mask["window"]}
        return attend(
            query,
            cache,
            batch,
            scale=self.scale,
            **mask,
            softcap=self.softcap,
            alibi_slopes=alibi_slopes,
            sinks=sinks,
            batch_invariant=self.batch_invariant,
            return_lse=out is None,
            out=out,
        )


class DenseBackend(base.Backend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *caches.FP8_WITH_SCALE]
    forward_includes_kv_cache_update = False
    refusals_of = staticmethod(refusals.of_dense)

    @staticmethod
    def get_name() -> str:
        return "HAL"

    @staticmethod
    def get_impl_cls() -> type[DenseImpl]:
        return DenseImpl

    @staticmethod
    def get_builder_cls() -> type[DenseBuilder]:
        return DenseBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, *ENCODERS)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
