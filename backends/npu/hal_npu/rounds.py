"""The fused attention on keys that are first copied out of the cache, in rounds that fit the workspace.

The rounds go back from the sequences' ends. The first holds the queries' own keys, so it alone needs the causal mask.
An eager call sizes them by the host's lengths. A graph has as many as the longest possible sequence needs, each of a
fixed size, and only their lists of lengths change between replays.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

import hal
from hal import Ints
from hal_npu import fused, host, platform, uploads
from hal_npu.declaring import needs_at_most, needs_half, needs_host_starts, needs_unsharded_or_one_query
from hal_reference import CacheSlots

Call = hal.AttentionCall | hal.MLAPrefillCall


class Keys(NamedTuple):
    """How an operation makes the kernel's keys and values."""

    read: Callable[[CacheSlots], dict[str, torch.Tensor]]  # `key` and `value`, each `[slots, heads, D]`
    heads: int
    bytes_per_key: int  # the temporary memory of `read`
    scale: float | torch.Tensor  # of the scores


def limits(call: Call) -> Iterator[str]:
    yield from needs_half(call.q)
    yield from needs_at_most("heads", call.q.shape[1], 256)
    yield from needs_at_most("sequences", len(call.batch), fused.MAX_SEQUENCES - 2)  # two are for the padding
    yield from needs_host_starts(call.batch)
    if call.causal:
        yield from needs_unsharded_or_one_query(call.batch, len(call.q))


def attend(call: Call, table: torch.Tensor, keys: Keys) -> fused.Results:
    out, lse = fused.merge(_launches(call, table, keys))
    return out, lse


class _Round(NamedTuple):
    """One round. It takes the `per_sequence` keys of each sequence that precede its last `done`."""

    done: int
    per_sequence: int
    excludes_queries: bool  # whether both counts leave out the queries' own keys, which the first round takes
    size: int = 0  # the rows that it copies. Those that no sequence uses belong to a dummy one

    def bounds(self, queries: Ints) -> tuple[Ints, Ints]:
        """Return the round's range of keys, counted back from the end of a sequence with that many queries."""
        own = queries * self.excludes_queries
        return own * bool(self.done) + self.done, own + self.done + self.per_sequence

    def counts(self, lengths: host.Lengths) -> list[int]:
        bounds = map(self.bounds, lengths.q_lens)
        return [max(min(keys, far) - near, 0) for (near, far), keys in zip(bounds, lengths.keys, strict=True)]


def _rounds(call: Call, most: int, bytes_per_key: int) -> Iterator[_Round]:
    """Yield the rounds for sequences of at most `most` keys. There is always at least one."""
    batch, tokens, room = call.batch, len(call.q), call.workspace_bytes // 2 // bytes_per_key
    if platform.is_capturing():
        per_sequence = max(min(room // len(batch), most), 1)
        for done in range(0, max(most, 1), per_sequence):
            keys = len(batch) * min(per_sequence, most - done) + (tokens if call.causal and not done else 0)
            yield _Round(done, per_sequence, call.causal, max(keys, 1))
        return
    lengths, done = host.Source.of(call).read(), 0
    context = [keys - queries * call.causal for queries, keys in zip(lengths.q_lens, lengths.keys, strict=True)]
    while (active := sum(keys > done for keys in context)) or not done:
        this = _Round(done, max(room // max(active, 1), 1), call.causal)
        yield this._replace(size=max(sum(this.counts(lengths)), 1))
        done += this.per_sequence


def _launches(call: Call, table: torch.Tensor, keys: Keys) -> Iterator[list[torch.Tensor]]:
    """Yield each round's output and LSE. The device finds a round's keys from a copy of the host's lengths."""
    cache, q, as_band = call.cache, call.q.contiguous(), fused.needs_band(call)
    q_lens, kv_lens, kv_starts = uploads.upload(call, _as_tensor)[0]
    table_or_starts = table if cache.is_paged else kv_starts
    for this in _rounds(call, call.batch.most_keys(cache), keys.bytes_per_key):
        first, end = ((kv_lens - back).clamp(min=0) for back in reversed(this.bounds(q_lens)))
        results = fused.new_results(q, call.out.shape[2])
        fused.submit(
            call,
            functools.partial(_lists, this, platform.is_capturing()),
            query=q,
            **keys.read(_slots(cache, table_or_starts, end, end - first, this.size)),
            **fused.settings(q, keys.heads, keys.scale, call.causal and not this.done, as_band=as_band),
            out=results,
        )
        yield results


def _as_tensor(lengths: host.Lengths) -> list[torch.Tensor]:
    return [torch.tensor([lengths.q_lens, lengths.keys, lengths.kv_starts])]


def _lists(this: _Round, fixed: bool, lengths: host.Lengths) -> dict[str, list[int]]:
    """Return a round's length arguments, with two dummy sequences for the padding queries and the unused keys.

    A graph needs a `fixed` number of sequences, so it keeps the empty ones too.
    """
    counts = this.counts(lengths)
    spans = [*zip(lengths.q_lens, counts, strict=True), (lengths.padding, 0), (0, this.size - sum(counts))]
    return fused.packed_lists(spans if fixed else filter(any, spans))


def _slots(
    cache: hal.Cache, table_or_starts: torch.Tensor, ends: torch.Tensor, counts: torch.Tensor, size: int
) -> CacheSlots:
    """Return the slots of each sequence's `counts` keys before `ends`, packed, then hidden ones up to `size`."""
    index, totals = torch.arange(size, device=table_or_starts.device), counts.cumsum(0, dtype=torch.int32)
    sequence_of_key = hal.sequence_of_rows(totals, size).clamp(max=len(table_or_starts) - 1)
    hidden = index >= totals[-1]
    positions = ((ends - totals)[sequence_of_key] + index).masked_fill_(hidden, 0)
    pages = (
        table_or_starts[sequence_of_key, positions // cache.page_size].long()
        if cache.is_paged
        else table_or_starts[sequence_of_key] + positions
    )
    return CacheSlots(page=pages.masked_fill_(hidden, 0), offset=positions % cache.page_size, hidden=hidden)
