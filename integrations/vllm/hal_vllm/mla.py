"""HAL_MLA: multi-head latent attention, as in DeepSeek-V2 and V3.

vLLM orders a step's sequences with the decodes first, and its `MLAAttention` layer splits the queries where our
metadata says. Decodes and short chunks go to `forward_mqa`, with `kv_b_proj` absorbed into their queries, and attend to
the cached latents as they are. Longer chunks go to `forward_mha`, where hal expands the latents to keys and values.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

import hal
from hal_vllm import base, caches, refusals, runtime, sharding, warmup

Queries = tuple[torch.Tensor, torch.Tensor] | torch.Tensor  # absorbed ones and their rope parts, or the two joined
Result = tuple[torch.Tensor, torch.Tensor | None]  # with the LSE, if the cache is sharded

# With DeepSeek's sizes, the absorbed path takes fewer FLOPs than the expanded one for chunks of up to 170 tokens.
MAX_ABSORBED_QUERIES = 128


class Decodes(NamedTuple):
    """The sequences of the absorbed path."""

    batch: hal.Batch
    seq_lens: torch.Tensor  # read by vLLM when it merges the ranks' results


class Prefills(NamedTuple):
    """The sequences of one call on the expanded path."""

    batch: hal.Batch
    rows: slice  # their queries, among those of all prompt chunks
    # With a sharded cache, this rank's pages of them. The batch then describes all ranks' pages, once gathered.
    own_pages: torch.Tensor | None = None


@dataclass
class MLAMetadata:
    """vLLM's layer reads all of these by name, but for the shard."""

    decode: Decodes | None
    prefill: list[Prefills] | None
    num_decodes: int
    num_prefills: int
    num_decode_tokens: int
    num_actual_tokens: int
    query_start_loc: torch.Tensor
    shard: hal.Shard | None


class MLABuilder(base.Builder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        self.kimi = _kimi(vllm_config)
        kinds = (MLAAttention,) if self.kimi is None else (MLAAttention, self.kimi.MultiHeadLatentAttention)
        for name in layer_names:
            layer = vllm_config.compilation_config.static_forward_context[name]
            if not isinstance(layer, kinds):  # a model's own layer may run its prefills without `forward_mha`
                raise ValueError(f"HAL_MLA supports vLLM's MLAAttention layer and Kimi's, not {type(layer).__name__}")
        if self.kimi is not None:
            self.kimi.prepare(vllm_config)
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(
            MAX_ABSORBED_QUERIES, supports_spec_as_decode=True, supports_dcp_with_varlen=True
        )
        # With speculation, the host does not know yet how many draft tokens were accepted.
        self.host_lengths_are_exact = vllm_config.speculative_config is None
        if self.batch_invariant:
            most = vllm_config.scheduler_config.max_num_batched_tokens
            self.token_rows, self.token_lengths = torch.zeros(2, most, dtype=torch.int32, device=device)

    def describe_layers(self) -> tuple[list[warmup.Layer], dict[str, Any]]:
        layers, settings = super().describe_layers()
        if self.kimi is not None:
            others, settings = self.kimi.describe(self.vllm_config)
            layers += others
        if self.batch_invariant:
            settings |= {"max_batch": self.vllm_config.scheduler_config.max_num_batched_tokens, "speculative_tokens": 0}
        return layers, settings

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> MLAMetadata:
        step = common_attn_metadata
        tokens, starts = step.num_actual_tokens, step.query_start_loc
        if self.batch_invariant:
            every_token = Decodes(self._sequence_per_token(step), step.seq_lens)
            return MLAMetadata(every_token, None, step.num_reqs, 0, tokens, tokens, starts, self.shard)
        decodes, prefills, decode_tokens, _ = split_decodes_and_prefills(step, self.reorder_batch_threshold)
        decode = self._decodes(step, decodes) if decodes else None
        prefill = self._prefills(step, decodes) if prefills else None
        return MLAMetadata(decode, prefill, decodes, prefills, decode_tokens, tokens, starts, self.shard)

    def _decodes(self, step: Any, count: int) -> Decodes:
        """Describe the first `count` sequences. From `max_q_len`, hal knows whether their lengths differ."""
        longest = step.max_query_len
        if count < step.num_reqs:
            longest = int(step.query_start_loc_cpu[: count + 1].diff().max())
        batch = hal.Batch(
            step.block_table_tensor,
            step.seq_lens[:count],
            step.query_start_loc[: count + 1],
            prefix_lens=self.prefixes.of(step.block_table_tensor, step.seq_lens[:count]),
            shard=self.shard,
            max_q_len=longest,
            max_kv_len=step.max_seq_len,
        )
        return Decodes(batch, batch.kv_lens)

    def _sequence_per_token(self, step: Any) -> hal.Batch:
        """Describe each query as a decode of its own, whose keys end with its token.

        The two paths round differently, and the rest of the batch decides where a prompt is cut into chunks. This way
        a token's bits depend on neither.
        """
        ends, count = step.query_start_loc[1 : step.num_reqs + 1], step.num_actual_tokens
        rows, lengths = self.token_rows[:count], self.token_lengths[:count]
        after = torch.arange(1, count + 1, dtype=ends.dtype, device=ends.device)
        rows.copy_(torch.searchsorted(ends, after).clamp_(max=step.num_reqs - 1))
        lengths.copy_((step.seq_lens[rows] - ends[rows] + after).clamp_(min=0))
        lengths.masked_fill_(after > ends[-1], 0)  # padding
        return hal.Batch(step.block_table_tensor, lengths, table_rows=rows, max_kv_len=step.max_seq_len)

    def _prefills(self, step: Any, first: int) -> list[Prefills]:
        """Describe the sequences from `first` on. Lengths on the host let hal plan only the expansions it needs."""
        starts, known = step.query_start_loc_cpu[first:].tolist(), step.seq_lens_cpu_upper_bound
        q_lens = [end - start for start, end in itertools.pairwise(starts)]
        bounds = [step.max_seq_len] * len(q_lens) if known is None else known[first:].tolist()
        exact = known is not None and self.host_lengths_are_exact
        # Under DCP, one call gathers at most `max_model_len` tokens, which is the memory that was reserved.
        longest = self.vllm_config.model_config.max_model_len
        runs = [slice(0, len(q_lens))] if self.shard is None else sharding.runs_within(bounds, longest)
        found = []
        for run in runs:
            begin, end = first + run.start, first + run.stop
            table, own_pages = step.block_table_tensor[begin:end], None
            if self.shard is not None:
                ranks = self.shard.world_size
                width = math.ceil(max(1, *bounds[run]) / (ranks * self.kv_cache_spec.block_size))
                own_pages = table[:, :width].flatten()
                gathered = torch.arange(ranks * len(own_pages), dtype=table.dtype, device=table.device)
                table = gathered.view(len(table), -1)
            batch = hal.Batch(
                table,
                step.seq_lens[begin:end],
                step.query_start_loc[begin : end + 1] - starts[run.start],
                max_q_len=max(q_lens[run]),
                max_kv_len=max(bounds[run]),
                host_q_lens=q_lens[run],
                host_kv_lens=bounds[run] if exact else None,
            )
            found.append(Prefills(batch, slice(starts[run.start] - starts[0], starts[run.stop] - starts[0]), own_pages))
        return found


def _kimi(config: Any) -> ModuleType | None:
    """Return our module for Kimi if the model is one. It imports vLLM's Kimi, which other models must not need."""
    if not refusals.is_kimi(config):
        return None
    from hal_vllm import kimi

    return kimi


class QuantizedProjection:
    """A quantized `kv_b_proj` for hal to call. With the two sizes, hal need not call it once more to find them."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.in_features, self.out_features = layer.input_size, layer.output_size_per_partition

    def __call__(self, latents: torch.Tensor) -> Any:
        return self.layer(latents)


class MLAImpl(base.Impl, MLAAttentionImpl):
    supports_pcp = False
    is_sparse = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        kv_cache_dtype: str,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Any,
        **other_options: Any,
    ) -> None:
        refusals.refuse_options("hal's MLA", other_options | {"a shared cache": kv_sharing_target_layer_name})
        self.backend = runtime.get_backend()
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, float(scale)
        self.latent_size, self.rope_size = kv_lora_rank, qk_rope_head_dim
        self.nope_size, self.value_size = qk_nope_head_dim, v_head_dim
        self.kv_b_proj = kv_b_proj
        is_plain = isinstance(kv_b_proj.quant_method, UnquantizedLinearMethod)
        self.quantized_projection = None if is_plain else QuantizedProjection(kv_b_proj)
        self.kv_cache_dtype = kv_cache_dtype
        self.cache = caches.CacheView(self._wrap_cache)
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        sharding.check_merge(kv_lora_rank, self.dcp_world_size)
        self.vllm_config = config = get_current_vllm_config()
        self.supports_quant_query_input = refusals.wants_fp8_queries(config, kv_cache_dtype, self.is_sparse)
        self.exchanged_bytes = self._exchanged_bytes(config) if self.dcp_world_size > 1 else 0
        if (kimi := _kimi(config)) is not None:
            kimi.take_over()

    def _exchanged_bytes(self, config: Any) -> int:
        """Return what a step needs under DCP: a context's latents as sent, as received, and in order."""
        return int(3 * config.model_config.max_model_len * self.head_size * config.model_config.dtype.itemsize)

    def describe(self, layer: Any) -> hal.MLA:
        sizes = self.latent_size, self.rope_size, self.nope_size, self.value_size
        stored = "fp8_per_tensor" if self.kv_cache_dtype in caches.FP8_WITH_SCALE else self.kv_cache_dtype
        return hal.MLA(self.num_heads, *sizes, self.scale, cache_dtype=stored, fp8_q=self.supports_quant_query_input)

    def _wrap_cache(self, tensor: torch.Tensor, scale: torch.Tensor) -> hal.MLACache:
        return caches.mla_cache(tensor, self.latent_size, self.rope_size, self.kv_cache_dtype, scale)

    def reserve_workspace(self) -> None:
        runtime.reserve_workspace(self.backend, self.exchanged_bytes)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,  # a hint that the scale is 1
    ) -> None:
        """Write the new latents `[T, Dc]` and their rope parts `[T, 1, Dr]`."""
        if kv_cache.numel():  # the cache is empty while memory is profiled
            latent, rope, slots = caches.written_rows(slot_mapping, kv_c_normed, k_pe.squeeze(1))
            self.backend.write_mla(self.cache.of(kv_cache, k_scale), latent, rope, slots)

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: MLAMetadata,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: None = None,
    ) -> None:
        """Attend from the prompt chunks' `q [T, H, Dn + Dr]` into `output [T, H * Dv]`. All keys are in the cache."""
        assert attn_metadata.prefill is not None
        projection = self.quantized_projection or self.kv_b_proj.weight
        out, shard = output.view(-1, self.num_heads, self.value_size), attn_metadata.shard
        if shard is None:
            cache, batch = self.cache.of(kv_cache, k_scale), attn_metadata.prefill[0].batch
            self.backend.mla_prefill(q, cache, projection, batch, scale=self.scale, out=out)
            return
        for batch, rows, own_pages in attn_metadata.prefill:
            assert own_pages is not None
            cache = self._wrap_cache(sharding.gather_pages(kv_cache, own_pages, shard), k_scale)
            self.backend.mla_prefill(q[rows], cache, projection, batch, scale=self.scale, out=out[rows])
            del cache  # before the next one is gathered

    def forward_mqa(self, q: Queries, kv_cache: torch.Tensor, attn_metadata: Any, layer: Any) -> Result:
        """Attend from the decodes' absorbed queries and their rope parts."""
        cache, batch = self.cache.of(kv_cache, layer._k_scale), attn_metadata.decode.batch
        if not self.supports_quant_query_input:
            return self.attend_absorbed(self.backend.mla_decode, q, cache, batch)
        out, lse = self.attend_absorbed(self.backend.mla_decode, q, cache, batch, q_scale=layer._q_scale_float)
        return out.to(self.vllm_config.model_config.dtype), lse  # FP8 queries give bf16

    def attend_absorbed(
        self, operation: Callable[..., Any], q: Queries, *arguments: Any, q_scale: float = 1.0
    ) -> Result:
        """Return `[T, H, Dc]`. Under DCP, H is the whole group's heads, and vLLM merges the ranks by the LSE."""
        parts = q if isinstance(q, tuple) else q.split([self.latent_size, self.rope_size], -1)
        sharded = self.dcp_world_size > 1
        result = operation(
            *parts, *arguments, scale=self.scale * q_scale, batch_invariant=self.batch_invariant, return_lse=sharded
        )
        return result if sharded else (result, None)


class MLABackend(base.Backend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *caches.FP8_WITH_SCALE, "fp8_ds_mla"]
    refusals_of = staticmethod(refusals.of_mla)

    @staticmethod
    def get_name() -> str:
        return "HAL_MLA"

    @staticmethod
    def get_impl_cls() -> type[MLAImpl]:
        return MLAImpl

    @staticmethod
    def get_builder_cls() -> type[base.Builder]:
        return MLABuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 64
