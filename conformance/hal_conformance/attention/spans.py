"""A batch's sequences as the oracles read them, and which of them break a bound."""

import itertools
from collections.abc import Container, Iterator
from typing import NamedTuple, TypeAlias

import torch

import hal
from hal_conformance.attention import sharding

Cache: TypeAlias = hal.KVCache | hal.MLACache | hal.IndexerCache
Cells: TypeAlias = tuple[torch.Tensor, ...]  # indices into the cache


class Span(NamedTuple):
    """One sequence of a batch."""

    queries: range  # its rows of q, which may run past the end of q
    length: int  # the number of its keys, on all ranks together. With a ratio, the keys are entries
    location: int  # its row of the table, or its first token in a cache that is not paged
    clamped_length: (
        int  # `length`, or the position of this rank's first key beyond the capacity of the table or the cache
    )
    broken: bool  # whether it breaks a bound. Bad pages are checked separately, by `is_stored`
    ratio: int = 1
    unpooled: int = 0  # the tokens after its last entry

    def among(self, rows: Container[int], tokens: int) -> list[int]:
        """Return its queries that are among `rows`, in a call with that many tokens."""
        return [row for row in range(self.queries.start, min(self.queries.stop, tokens)) if row in rows]

    def position(self, row: int) -> int:
        """Return the position of the query in that row, or with a ratio that of the last entry that it sees."""
        tokens = self.length * self.ratio + self.unpooled - self.queries.stop + row + 1
        return tokens // self.ratio - 1


def is_ordered(batch: hal.Batch) -> bool:
    """Return whether `q_starts` ascends from 0. If not, no row belongs to a sequence."""
    starts = [0] if batch.q_starts is None else batch.q_starts.tolist()
    return starts[0] == 0 and starts == sorted(starts)


def spans(tokens: int, cache: Cache, batch: hal.Batch, decode: bool = False) -> Iterator[Span]:
    """Yield the sequences of a call with that many queries, or none if `q_starts` is out of order."""
    if not is_ordered(batch):
        return
    lengths = batch.kv_lens.tolist()
    count, table = len(lengths), batch.page_table
    starts = [b * tokens // max(count, 1) for b in range(count + 1)]
    starts = starts if batch.q_starts is None else batch.q_starts.tolist()
    given = batch.kv_starts if table is None else batch.table_rows
    locations = list(range(count)) if given is None else given.tolist()[:count]
    if isinstance(cache, hal.MLACache) and max(batch.host_q_lens or [batch.max_q_len or 0]) * count > tokens:
        decode = False  # the batch has told `mla_decode` that it is ragged
    stale = _stale(batch, lengths, starts, locations)
    for b, location in enumerate(locations):
        queries, (length, unpooled) = range(starts[b], starts[b + 1]), divmod(max(lengths[b], 0), batch.ratio)
        room = cache.shape[0] - location if table is None else table.shape[1] * cache.shape[1]
        clamped_length = sharding.clamped(batch.shard, length, max(room, 0))
        has_location = location >= 0 and (table is None or location < len(table))
        broken = (
            b in stale
            or clamped_length < length
            or (not has_location and sharding.count(batch.shard, length) > 0)
            or queries.stop > tokens
            or (batch.max_kv_len is not None and lengths[b] > batch.max_kv_len)
            or (batch.max_q_len is not None and len(queries) > batch.max_q_len)
            or (decode and len(queries) > tokens // count)
        )
        yield Span(queries, length, location, clamped_length, broken, batch.ratio, unpooled)


def is_stored(cache: Cache, batch: hal.Batch, span: Span, keys: torch.Tensor) -> torch.Tensor:
    """Return which `keys` lie in the cache. They are local indices on this rank, within `span.clamped_length`."""
    if batch.page_table is not None and not 0 <= span.location < len(batch.page_table):
        return torch.zeros(len(keys), dtype=torch.bool)
    pages = cells_of(cache, batch, span, keys)[0].cpu()
    return (pages >= 0) & (pages < cache.shape[0])


def cells_of(cache: Cache, batch: hal.Batch, span: Span, keys: torch.Tensor) -> Cells:
    """Return the cache indices of `keys`, which are local indices on this rank."""
    keys = keys.to(cache.device)
    if batch.page_table is None:
        return (span.location + keys,)
    if not len(keys):  # an empty sequence's row need not exist
        return keys, keys
    page_size = cache.shape[1]
    return batch.page_table[span.location][keys // page_size].long(), keys % page_size


def _stale(batch: hal.Batch, lengths: list[int], starts: list[int], locations: list[int]) -> set[int]:
    """Return the sequences for which the batch's lists on the host differ from its device tensors."""
    host_starts = batch.host_q_lens and itertools.pairwise([0, *itertools.accumulate(batch.host_q_lens)])
    pairs = (batch.host_kv_lens, lengths), (batch.host_kv_starts, locations), (host_starts, itertools.pairwise(starts))
    return {
        b
        for on_host, on_device in pairs
        if on_host
        for b, (said, real) in enumerate(zip(on_host, on_device, strict=True))
        if said != real
    }
