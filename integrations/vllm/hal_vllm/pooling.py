"""DeepSeek-V4's compressor, which pools each `ratio` tokens into an entry for the attention or for the indexer."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context

import hal
from hal_vllm import caches, runtime


class Pooler:
    """Runs one of vLLM's `DeepseekCompressor`s on hal. `target` is the layer whose cache gets the entries."""

    def __init__(self, compressor: Any, target: Any, rope: Any, *, for_indexer: bool) -> None:
        self.backend = runtime.get_backend()
        self.compressor, self.target, self.rope = compressor, target, rope
        self.history = caches.CacheView(caches.history_cache)
        self.entries: caches.CacheView[Any] = caches.CacheView(
            hal.IndexerCache.from_packed if for_indexer else hal.MLACache.from_packed
        )
        compressor.norm.float()  # like the entries, or torch would not fuse the norm

    def describe(self) -> hal.Compressor:
        own = self.compressor
        return hal.Compressor(own.head_dim, own.compress_ratio, own.overlap, own.state_cache.block_size)

    def forward(self, kv_score: torch.Tensor, positions: torch.Tensor, rotary_emb: Any) -> None:
        """Store the entries that this step completes. `kv_score` has each token's values, and then its gates."""
        if (metadata := get_forward_context().attn_metadata) is None:  # vLLM is profiling memory
            return
        own, (kv, gates) = self.compressor, kv_score.chunk(2, 1)
        history, step = self.history.of(own.state_cache.kv_cache), metadata[own.state_cache.prefix]
        pooled = self.backend.compress_kv(
            kv, gates, own.ape, history, step.batch, ratio=own.compress_ratio, overlap=own.overlap
        )
        self.backend.write_kv(history, *caches.written_rows(step.slot_mapping, kv[:, None], gates[:, None]))
        self._store(pooled, metadata[self.target.prefix])

    def _store(self, pooled: torch.Tensor, step: Any) -> None:
        """Normalize, rotate and write the entries. Which rows hold one is known only on the device."""
        own, tokens = self.compressor, pooled.shape[0]
        rows = torch.rms_norm(pooled, [own.head_dim], own.norm.weight, own.rms_norm_eps)
        latent, rope = rows.split([own.nope_head_dim, own.rope_head_dim], 1)
        torch.view_as_complex(rope.unflatten(1, (-1, 2))).mul_(step.rotations[:tokens])
        cache, slots = self.entries.of(self.target.kv_cache), step.slots[:tokens]
        if isinstance(cache, hal.IndexerCache):
            self.backend.write_indexer(cache, rows, slots)
        else:
            self.backend.write_mla(cache, latent, rope, slots)
