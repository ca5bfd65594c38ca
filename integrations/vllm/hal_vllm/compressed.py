"""The metadata of DeepSeek-V4's caches. vLLM treats each cache as a layer of its own, with its own page table.

    window    Each token's row, in 584 bytes. vLLM frees the pages behind the window.
    entries   A row for each `ratio` tokens: the attention's in 584 bytes, and the indexer's keys in 132.
    history   The fp32 values and gates that a compressor has yet to pool. It slides like the window.

The backends extend vLLM's, which fix the page sizes and how the caches share their memory. Only the builders are ours.
"""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.models.deepseek_v4.compressor import CompressorBackend
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4SparseMLABackend
from vllm.v1.attention.backends.mla.compressor_utils import get_compressed_slot_mapping
from vllm.v1.attention.backends.mla.indexer import DeepseekV4IndexerBackend
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWABackend

import hal
from hal_vllm import base, warmup


@dataclass
class Tokens:
    """A step in a cache with a row for each token. vLLM's kernel that writes the window reads the last two by name."""

    batch: hal.Batch
    slot_mapping: torch.Tensor
    block_size: int


@dataclass
class Entries:
    """A step in a cache of entries. The tensors have a row for each token of the largest step."""

    batch: hal.Batch
    slots: torch.Tensor  # -1 unless the token completes an entry
    rotations: torch.Tensor  # complex: RoPE at the first position of the token's group
    # With these, vLLM's indexer skips the scoring of an eager step in which no query has more than k entries.
    max_seq_len: int
    num_prefill_tokens: int
    num_decode_tokens: int = 0


class _Builder(base.Builder):
    is_sparse = True

    def describe_layers(self) -> tuple[list[warmup.Layer], dict[str, Any]]:
        """Return the whole model, whose layers name their own page sizes. So all builders share one warmup."""
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        parts = [part for layer in layers if hasattr(layer, "describe_to_hal") for part in layer.describe_to_hal()]
        return parts, {"page_size": None}


class WindowBuilder(_Builder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Tokens:
        step = common_attn_metadata
        return Tokens(self.paged_batch(step), step.slot_mapping, self.kv_cache_spec.block_size)


class HistoryBuilder(_Builder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Tokens:
        """Leave out the batch's maxima, because the pooling is also in piecewise graphs, which replay any step.

        vLLM captures those with as many sequences as their tokens allow, and empties the ones that a step does not use.
        """
        step = common_attn_metadata
        batch = hal.Batch(step.block_table_tensor, step.seq_lens, step.query_start_loc)
        return Tokens(batch, step.slot_mapping, self.kv_cache_spec.block_size)


class EntryBuilder(_Builder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.ratio, self.page_size = kv_cache_spec.tokens_per_state, int(kv_cache_spec.num_states)
        self.rope = self.layers[0].hal_pooler.rope  # all layers with entries have the same
        most = vllm_config.scheduler_config.max_num_batched_tokens
        self.slots = torch.full((most,), -1, dtype=torch.int64, device=device)
        self.rotations = torch.zeros(most, self.rope.rotary_dim // 2, dtype=torch.complex64, device=device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Entries:
        step, tokens = common_attn_metadata, common_attn_metadata.num_actual_tokens
        sequences = step.query_start_loc, step.seq_lens, step.block_table_tensor
        get_compressed_slot_mapping(tokens, step.slot_mapping, *sequences, self.page_size, self.ratio, out=self.slots)
        cos, sin = self.rope.cos_sin_cache[step.positions[:tokens] // self.ratio * self.ratio].chunk(2, 1)
        torch.complex(cos, sin, out=self.rotations[:tokens])
        return Entries(self.paged_batch(step, self.ratio), self.slots, self.rotations, step.max_seq_len, tokens)


def _backend(theirs: type, name: str, builder: type[_Builder]) -> type:
    methods = {"get_name": staticmethod(lambda: name), "get_builder_cls": staticmethod(lambda: builder)}
    return type(name, (theirs,), {"__module__": __name__, **methods})


WindowBackend = _backend(DeepseekSparseSWABackend, "HAL_WINDOW", WindowBuilder)
HistoryBackend = _backend(CompressorBackend, "HAL_HISTORY", HistoryBuilder)
EntryBackend = _backend(DeepseekV4SparseMLABackend, "HAL_ENTRIES", EntryBuilder)
IndexerBackend = _backend(DeepseekV4IndexerBackend, "HAL_INDEXER_ENTRIES", EntryBuilder)
