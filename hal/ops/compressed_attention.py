"""`compressed_attention`, DeepSeek-V4's. `hal.hookspecs.compressed_attention` has the contract."""

import math
from typing import Any, NamedTuple

import torch

from hal.batch import Batch
from hal.caches import MLACache
from hal.errors import InvalidInput
from hal.ops import mla, sequences
from hal.ops.declare import Context, Options, operation, options_of
from hal.validation import (
    INDICES,
    INT32_MAX,
    Pair,
    Scale,
    check_instance,
    check_scale,
    check_shape,
    check_tensor,
    flag,
    integer,
    is_tracing,
    reject,
)


class CompressedAttentionCall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    q: torch.Tensor  # [T, H, Dc + Dr]: bf16, fp16 or fp32, and the caches' dtype unless they are quantized
    cache: MLACache
    batch: Batch  # with a ratio of 1, and not sharded
    compressed: MLACache | None  # in the format of `cache`, with any page size. It may have no pages
    compressed_batch: Batch | None  # given with `compressed`. Its table may have no columns
    positions: torch.Tensor | None  # [T, k], int32 or int64, only with `compressed`. k may be 0
    scale: Scale
    window: int
    sinks: torch.Tensor | None  # [H]: fp32, bf16 or fp16
    batch_invariant: bool
    out: torch.Tensor  # like q
    lse: torch.Tensor | None  # fp32 [T, H], if it was asked for
    workspace_bytes: int

    @property
    def op(self) -> str:
        return "compressed_attention"

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def result(self) -> Any:
        return self.out if self.lse is None else (self.out, self.lse)

    @property
    def other_caches(self) -> tuple[tuple[str, str], ...]:
        """The field of each cache beside `cache`, with that of its batch."""
        return () if self.compressed is None else (("compressed", "compressed_batch"),)

    def options(self) -> dict[str, str]:
        return options_of(self)

    def visible_keys(self, cache: str) -> dict[str, Any]:
        """Return the arguments of `sequences.pages_seen` for the cache in that field."""
        if cache == "cache":
            return {"window": self.window}
        if self.positions is None or self.compressed_batch is None:
            return {}
        starts = self.batch.query_starts(len(self.q))
        rows = torch.arange(len(self.q), device=self.device)
        owners = torch.searchsorted(starts[1:].cpu(), rows.cpu(), right=True).clamp(max=len(self.batch) - 1)
        lengths = (self.batch.kv_lens - starts[1:])[owners.to(self.device)] + rows + 1
        is_visible = self.positions < self.compressed_batch.keys_held(lengths)[:, None]
        return {"positions": self.positions.where(is_visible, -1)}

    def broken_rows(self) -> torch.Tensor:
        """For kernels: `Batch.broken_rows` for both batches, and the rows of a sequence in which they differ."""
        tokens, batch, other = len(self.q), self.batch, self.compressed_batch
        if other is None or self.compressed is None:
            return batch.broken_rows(tokens, self.cache)
        starts = other.query_starts(tokens)
        moved = (starts != batch.query_starts(tokens)) | (starts.diff() < 0).any()
        differs = (batch.kv_lens != other.kv_lens) | moved[:-1] | moved[1:]
        return batch.broken_rows(tokens, self.cache, differs | other.broken_sequences(tokens, self.compressed))

    def check_values(self) -> None:
        tokens, batch, other = len(self.q), self.batch, self.compressed_batch
        sequences.check_values(tokens, self.cache, batch, window=self.window)
        if other is not None and self.compressed is not None and len(batch):
            own, others = batch.query_starts(tokens), other.query_starts(tokens)
            reject("compressed_batch.q_starts", others, others != own, "the same as in batch")
            reject("compressed_batch.kv_lens", other.kv_lens, other.kv_lens != batch.kv_lens, "the same as in batch")
            sequences.check_values(tokens, self.compressed, other, **self.visible_keys("compressed"))

    def is_empty(self) -> bool:
        return sequences.is_empty(self.q.shape[0], self.cache, self.batch)

    def fill_empty(self) -> None:
        sequences.fill_empty_attention(self, self.sinks)


def _batches(call: CompressedAttentionCall) -> list[Batch]:
    return [call.batch] if call.compressed_batch is None else [call.batch, call.compressed_batch]


OPTIONS: Options = {
    **{name: test for name, test in sequences.ATTENTION_OPTIONS.items() if name != "shard"},
    "unpaged": lambda call: any(batch.page_table is None for batch in _batches(call)) and "keys that are not paged",
    "table_rows": lambda call: any(batch.table_rows is not None for batch in _batches(call)) and "table_rows",
    **mla.CACHE_OPTIONS,
    **sequences.SINKS,
    "compressed": lambda call: call.compressed is not None and "a compressed cache",
    "positions": lambda call: call.positions is not None and "positions",
}


@operation(options=OPTIONS)
def compressed_attention(
    ctx: Context,
    q: torch.Tensor,
    cache: MLACache,
    batch: Batch,
    compressed: MLACache | None = None,
    compressed_batch: Batch | None = None,
    positions: torch.Tensor | None = None,
    *,
    scale: Scale,
    window: int,
    sinks: torch.Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    kernel: str | None = None,
    out: torch.Tensor | Pair | None = None,
) -> CompressedAttentionCall:
    """Attend in one softmax to a window of tokens and to compressed entries: `[T, H, Dc + Dr]` to the same.

    A row of either cache is both key and value, with its rope part. The caller rotates that part of the result back.

    Args:
        compressed: The entries, in the format of `cache`. Without it, a query sees only its window.
        compressed_batch: The lengths and queries of `batch`, with the entries' table and `ratio`.
        positions: `[T, k]`. A query sees only these entries, as `indexer_topk` gives them. -1 is skipped.
        window: A query sees this many rows of `cache`, its own included.
    """
    if ctx.validate:
        mla.check_queries("q", q, cache)
        check_shape("q", q, "T", "H", cache.latent_size + cache.rope_size)
        sequences.check_batch(q, cache, batch)
        sequences.check_unsharded("batch", batch)
        if compressed is not None or compressed_batch is not None or positions is not None:
            _check_entries(q, cache, batch, compressed, compressed_batch)
        if positions is not None:
            check_tensor("positions", positions, INDICES, q.device)
            check_shape("positions", positions, q.shape[0], "k")
        check_scale("scale", scale, q.device)
        integer("window", window, 1, math.inf)
        sequences.check_per_head("sinks", sinks, q)
        flag("batch_invariant", batch_invariant)
        sequences.check_attention_outputs(q, q.shape[2], return_lse, out)
    scale = scale if isinstance(scale, torch.Tensor) else float(scale)
    output, lse = sequences.attention_outputs(q, q.shape[2], return_lse, out)
    return CompressedAttentionCall(
        q, cache, batch, compressed, compressed_batch, positions, scale, min(int(window), INT32_MAX), sinks,
        batch_invariant, output, lse, ctx.workspace_bytes,
    )  # fmt: skip


def _check_entries(q: torch.Tensor, cache: MLACache, batch: Batch, compressed: Any, compressed_batch: Any) -> None:
    check_instance("compressed", compressed, MLACache)
    if _format(compressed) != _format(cache):
        raise InvalidInput(f"compressed must have the format of cache, {_format(cache)}, got {_format(compressed)}")
    names = "q", "compressed", "compressed_batch"
    sequences.check_batch(q, compressed, compressed_batch, any_ratio=True, names=names)
    sequences.check_unsharded("compressed_batch", compressed_batch)
    check_shape("compressed_batch.kv_lens", compressed_batch.kv_lens, batch.kv_lens.shape[0])
    if not is_tracing():
        batch.check_same_lengths(compressed_batch, "compressed_batch")


def _format(cache: MLACache) -> list[Any]:
    """Return the width and the dtype of each part."""
    return [value for part in cache.stored().values() for value in (part.shape[-1], part.dtype)]
