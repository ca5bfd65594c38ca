"""A batch as the fused kernels take it. They check no page number and no length, so all are clamped here."""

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


def lengths(batch: hal.Batch, tokens: int, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each sequence's queries, and its keys on this rank up to `most`. One without queries has no keys either."""
    q_lens, kv_lens = batch.query_starts(tokens).diff(), batch.kv_lens.long()
    if batch.shard is not None:
        kv_lens = batch.shard.local_lengths(kv_lens)
    return q_lens, kv_lens.clamp(0, most).masked_fill_(q_lens == 0, 0)


def host_lengths(batch: hal.Batch, tokens: int, most: int) -> tuple[list[int], list[int]]:
    """The same from the batch's host lists."""
    assert batch.host_kv_lens is not None
    q_lens = list(batch.host_q_lens or [tokens // len(batch)] * len(batch))
    kv_lens = map((batch.shard or WHOLE).local_lengths, batch.host_kv_lens) if batch.is_sharded else batch.host_kv_lens
    return q_lens, [min(keys, most) if queries else 0 for queries, keys in zip(q_lens, kv_lens, strict=True)]


class OnDevice(NamedTuple):
    """For the kernels that read their lengths there. One more sequence, which has no keys, owns any padding rows."""

    table: torch.Tensor
    q_ends: torch.Tensor  # int32 running totals, which end at T
    kv_lens: torch.Tensor  # int32
    owners: torch.Tensor  # each token's sequence


def on_device(batch: hal.Batch, cache: Cache, tokens: int, most: int) -> OnDevice:
    table, (q_lens, kv_lens) = page_table(batch, cache), lengths(batch, tokens, most)
    q_ends = q_lens.cumsum(0)
    if batch.q_starts is not None:
        table, q_ends, kv_lens = pad(table, (0, 0, 0, 1)), pad(q_ends, (0, 1), value=tokens), pad(kv_lens, (0, 1))
    owners = torch.searchsorted(q_ends, torch.arange(tokens, device=batch.device), right=True)
    return OnDevice(table, q_ends.int(), kv_lens.int(), owners)
