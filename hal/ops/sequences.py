"""Options, checks and outputs shared by the operations that take a batch and a cache."""

import math
from typing import Any

import torch

from hal.batch import Batch
from hal.caches import Cache
from hal.errors import InvalidInput
from hal.ops.declare import BATCH_INVARIANT, Options
from hal.shard import UNSHARDED
from hal.validation import (
    FLOATS,
    FP8,
    INT32_MAX,
    check_instance,
    check_outputs,
    check_shape,
    check_tensor,
    flag,
    is_tracing,
    reject,
)

OPTIONS: Options = {
    "unpaged": lambda call: call.batch.page_table is None and "keys that are not paged",
    "table_rows": lambda call: call.batch.table_rows is not None and "table_rows",
    "shard": lambda call: call.batch.is_sharded and "a sharded batch",
}
ATTENTION_OPTIONS: Options = {
    **OPTIONS,
    "tensor_scale": lambda call: isinstance(call.scale, torch.Tensor) and "a scale on the device",
    "lse": lambda call: call.lse is not None and "return_lse=True",
    **BATCH_INVARIANT,
}
NONCAUSAL: Options = {"noncausal": lambda call: not call.causal and "causal=False"}
SINKS: Options = {"sinks": lambda call: call.sinks is not None and "sinks"}


def check_batch(
    q: torch.Tensor,
    cache: Cache,
    batch: Batch,
    *,
    decode: bool = False,
    any_ratio: bool = False,
    names: tuple[str, str, str] = ("q", "cache", "batch"),
) -> None:
    """Check that the batch fits the queries and the cache. `names` are those of the three arguments."""
    q_name, cache_name, batch_name = names
    check_instance(batch_name, batch, Batch)
    batch.check_unchanged()
    if not any_ratio:
        check_no_ratio(batch)
    if not (q.device == cache.device == batch.kv_lens.device):
        name, device = (batch_name, batch.device) if cache.device == q.device else (cache_name, cache.device)
        raise InvalidInput(f"{name} must be on {q.device} like the other tensors, got {device}")
    if cache.is_paged != (batch.page_table is not None):
        axes = len(cache.shape) + (-1 if cache.is_paged else 1)
        wanted = f"{axes} axes for a batch {'without' if cache.is_paged else 'with'} a page_table"
        raise InvalidInput(f"{cache_name} must have {wanted}, got shape {list(cache.shape)}")
    tokens, count = q.shape[0], batch.kv_lens.shape[0]  # `len` would fix a size that torch.export keeps symbolic
    if batch.q_starts is None and (tokens % count if count != 0 else tokens) != 0:
        raise InvalidInput(
            f"{q_name} must have as many tokens for each of {count} sequences, got {tokens}; pass q_starts"
        )
    if not is_tracing():  # a compiled graph must serve all lengths, and its operator checks them
        batch.check_fits(tokens, cache, decode)


def check_no_ratio(batch: Batch) -> None:
    if batch.ratio != 1:
        raise InvalidInput(
            f"batch must have a ratio of 1, got {batch.ratio}: only the indexer and compressed_batch take another"
        )


def check_unsharded(name: str, batch: Batch) -> None:
    if batch.is_sharded:
        raise InvalidInput(f"{name} must not be sharded in this operation, got {batch.shard}")


def visible_keys(call: Any, cache: str) -> dict[str, Any]:
    """Return the arguments of `pages_seen` that say which keys a call reads from its field `cache`."""
    if hasattr(call, "visible_keys"):
        return dict(call.visible_keys(cache))
    return {name: getattr(call, name, None) for name in ("window", "positions", "key_ranges")}


def check_values(
    tokens: int,
    cache: Cache,
    batch: Batch,
    *,
    decode: bool = False,
    **visible: Any,
) -> None:
    """Validate the lengths, and the pages that some query sees: an engine may have freed the others. This syncs.

    `visible` is passed to `pages_seen`.
    """
    cache.check_values()
    batch.check_values(tokens, cache.pages, cache.page_size)
    q_lens = batch.query_starts(tokens).diff()
    if decode and len(batch):
        each = tokens // len(batch)
        reject("q_lens", q_lens, q_lens > each, f"at most T // B = {each} in a decode", "sequence")
    if batch.page_table is None or not batch.page_table.numel():
        return
    table, seen = pages_seen(tokens, cache, batch, **visible)
    if (wrong := seen & ((table < 0) | (table >= cache.pages))).any():
        sequence, column = wrong.nonzero()[0].tolist()
        raise InvalidInput(
            f"page_table of sequence {sequence} must name one of the cache's {cache.pages} pages, "
            f"got {int(table[sequence, column])} in column {column}"
        )
    sees_all_keys = batch.ratio == 1 and all(value is None for value in visible.values())
    if batch.prefix_lens is not None and not batch.is_sharded and sees_all_keys:
        _check_prefixes(
            batch.prefix_lens.cpu().long(), batch.kv_lens.cpu(), table.cpu(), q_lens.cpu() > 0, cache.page_size
        )


def _check_prefixes(
    prefixes: torch.Tensor, lengths: torch.Tensor, table: torch.Tensor, has_queries: torch.Tensor, page_size: int
) -> None:
    is_member = has_queries & (prefixes > 0)
    reject("prefix_lens", prefixes, is_member & (prefixes > lengths), "at most kv_lens", "sequence")
    leaders = ((table[:, :1] == table[:, 0]) & is_member).int().argmax(1)
    in_prefix = torch.arange(table.shape[1]) * page_size < prefixes[:, None]
    differs = (prefixes != prefixes[leaders]) | ((table != table[leaders]) & in_prefix).any(1)
    words = "the same for sequences with the same first page, and within the pages that they share"
    reject("prefix_lens", prefixes, is_member & differs, words, "sequence")


def pages_seen(
    tokens: int,
    cache: Cache,
    batch: Batch,
    *,
    window: int | None = None,
    positions: torch.Tensor | None = None,
    key_ranges: torch.Tensor | None = None,
    spans: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each sequence's table row, and whether a kernel may read each page in it. The lengths must be valid.

    `spans` gives each sequence's first position and the one after its last, in place of the other masks.
    """
    assert batch.page_table is not None
    q_lens = batch.query_starts(tokens).diff()
    table = batch.page_table[: len(batch)]
    if batch.table_rows is not None:
        table = batch.page_table[batch.table_rows.long().clamp(0, len(batch.page_table) - 1)]
    seen = torch.zeros_like(table, dtype=torch.bool)
    shard, lengths = batch.shard or UNSHARDED, batch.kv_lens.long()
    if positions is None:
        ends = lengths.masked_fill(q_lens == 0, 0)[:, None]
        starts = ends - q_lens[:, None] - (window or INT32_MAX) + 1
        if key_ranges is not None:
            starts = starts.maximum(_least_starts(key_ranges, q_lens)[:, None])
        if spans is not None:
            starts, ends = spans[0][:, None], ends.minimum(spans[1][:, None])
        starts, ends = map(batch.keys_held, (starts, ends))
        first = torch.arange(table.shape[1], device=batch.device) * cache.page_size
        seen |= (first < ends) & (first + cache.page_size > starts) & (starts < ends)
    else:
        owners = torch.repeat_interleave(q_lens.cpu()).to(batch.device)[:, None].expand(-1, positions.shape[1])
        keys = shard.to_local(positions[: len(owners)].long())
        named = (keys >= 0) & (positions[: len(owners)] < lengths[owners])
        seen[owners[named], keys[named] // cache.page_size] = True
    return table, seen


def _least_starts(key_ranges: torch.Tensor, q_lens: torch.Tensor) -> torch.Tensor:
    owners = torch.repeat_interleave(q_lens.cpu())
    least = torch.full((len(q_lens),), INT32_MAX, device="cpu")
    return least.scatter_reduce(0, owners, key_ranges[: len(owners), 0].cpu().long(), "amin").to(q_lens.device)


def is_empty(tokens: int, cache: Cache, batch: Batch) -> bool:
    return not (tokens and batch.kv_lens.shape[0] and batch.reach(cache))


def output_dtype(q: torch.Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == FP8 else q.dtype


def check_attention_outputs(q: torch.Tensor, value_size: int, return_lse: bool, out: Any) -> None:
    flag("return_lse", return_lse)
    if out is not None:
        shapes = [((*q.shape[:2], value_size), output_dtype(q)), (tuple(q.shape[:2]), torch.float32)]
        check_outputs(out, shapes if return_lse else shapes[:1], q.device)


def check_per_head(name: str, values: torch.Tensor | None, q: torch.Tensor) -> None:
    if values is not None:
        check_tensor(name, values, FLOATS, q.device)
        check_shape(name, values, q.shape[1])


def attention_outputs(q: torch.Tensor, value_size: int, return_lse: bool, out: Any) -> tuple[torch.Tensor, Any]:
    """Return the output and the LSE or None: the caller's `out`, or else new tensors."""
    if out is not None:
        return out if return_lse else (out, None)
    tokens, heads, _ = q.shape
    lse = q.new_empty(tokens, heads, dtype=torch.float32) if return_lse else None
    return q.new_empty(tokens, heads, value_size, dtype=output_dtype(q)), lse


def fill_empty_attention(call: Any, sinks: torch.Tensor | None) -> None:
    """Write the result of an attention call in which no query can see a key."""
    out, lse, batch = call.out, call.lse, call.batch
    with torch.inference_mode():
        is_broken = batch.broken_rows(len(out), call.cache)[:, None]
        out.zero_().masked_fill_(is_broken[:, :, None], math.nan)
        if lse is not None:
            lse.fill_(-math.inf)
            if sinks is not None:
                is_query = torch.arange(len(out), device=out.device) < batch.query_starts(len(out))[-1]
                lse.copy_(torch.where(is_query[:, None], sinks, lse))
            lse.masked_fill_(is_broken, math.nan)
