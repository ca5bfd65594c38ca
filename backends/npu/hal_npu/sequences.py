"""A batch as the fused kernels take it. They check no page number and no length, so all are clamped here."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.nn.functional import pad

import hal
from hal.shard import WHOLE

Cache = hal.KVCache | hal.MLACache | hal.IndexerCache


def page_table(batch: hal.Batch, cache: Cache) -> torch.Tensor:
    """Contiguous int32, with one row for each sequence."""
    assert batch.page_table is not None
    table = batch.page_table[: len(batch)]
    if batch.table_rows is not None:
        table = batch.page_table[batch.table_rows.clamp(0, len(batch.page_table) - 1)]
    return table.clamp(0, cache.pages - 1).int().contiguous()


def starts(batch: hal.Batch, cache: Cache) -> torch.Tensor:
    """Where each sequence begins in a cache that is not paged."""
    assert batch.kv_starts is not None
    return batch.kv_starts[: len(batch)].long().clamp(0, cache.pages)


def lengths(batch: hal.Batch, cache: Cache, tokens: int, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each sequence's queries, and its keys on this rank up to `most`. One without queries has no keys either."""
    q_lens, kv_lens = batch.query_starts(tokens).diff(), batch.kv_lens.long()
    if batch.shard is not None:
        kv_lens = batch.shard.local_lengths(kv_lens)
    if not cache.is_paged:
        kv_lens = kv_lens.minimum(cache.pages - starts(batch, cache))
    return q_lens, kv_lens.clamp(0, most).masked_fill_(q_lens == 0, 0)


def host_lengths(batch: hal.Batch, pages: int, tokens: int, most: int) -> tuple[list[int], list[int]]:
    """The same from the batch's host lists, for a cache of that many `pages`. Only a graph's update can fail here."""
    lacks_starts = batch.host_kv_starts is None and batch.kv_starts is not None
    if batch.host_kv_lens is None or (batch.host_q_lens is None and batch.q_starts is not None) or lacks_starts:
        raise hal.InvalidInput("batch must have its starts and lengths on the host, like the one that was captured")
    if len(batch.host_kv_lens) != len(batch) or sum(batch.host_q_lens or ()) > tokens:
        raise hal.InvalidInput(
            f"batch must have {len(batch)} sequences and at most {tokens} queries, like the one that was captured, "
            f"got {len(batch.host_kv_lens)} and {sum(batch.host_q_lens or ())}"
        )
    q_lens = list(batch.host_q_lens or [tokens // len(batch)] * len(batch))
    kv_lens: Iterable[int] = batch.host_kv_lens
    if batch.is_sharded:
        kv_lens = map((batch.shard or WHOLE).local_lengths, kv_lens)
    if batch.host_kv_starts is not None:
        kv_lens = [min(keys, max(pages - start, 0)) for keys, start in zip(kv_lens, batch.host_kv_starts, strict=True)]
    return q_lens, [min(keys, most) if queries else 0 for queries, keys in zip(q_lens, kv_lens, strict=True)]


def behind_window(queries: int, keys: int, window: int | None) -> int:
    """How many of a sequence's first keys no query sees."""
    return 0 if window is None else max(keys - queries - window + 1, 0)


class OnDevice(NamedTuple):
    """For the kernels that read their lengths there. One more sequence, which has no keys, owns any padding rows."""

    homes: torch.Tensor  # the page table, or the starts of keys that are not paged
    q_ends: torch.Tensor  # int32 running totals, which end at T
    kv_lens: torch.Tensor  # int32
    owners: torch.Tensor  # each token's sequence


def on_device(batch: hal.Batch, cache: Cache, tokens: int, most: int) -> OnDevice:
    homes = page_table(batch, cache) if cache.is_paged else starts(batch, cache)
    q_lens, kv_lens = lengths(batch, cache, tokens, most)
    q_ends = q_lens.cumsum(0)
    if batch.q_starts is not None:
        homes = pad(homes, (0, 0, 0, 1) if cache.is_paged else (0, 1))
        q_ends, kv_lens = pad(q_ends, (0, 1), value=tokens), pad(kv_lens, (0, 1))
    owners = torch.searchsorted(q_ends, torch.arange(tokens, device=batch.device), right=True)
    return OnDevice(homes, q_ends.int(), kv_lens.int(), owners)
