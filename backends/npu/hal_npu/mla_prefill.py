"""`mla_prefill`: the keys are expanded in rounds that fit the workspace, and the fused attention runs on each round.

The rounds go back from the sequences' ends. The first holds the queries' own keys, so it alone needs the causal mask.
An eager call sizes them by the host's lengths. A graph has as many as the longest possible sequence needs, each of a
fixed size, and only their lists of lengths change between replays.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

import hal
from hal.shard import Ints
from hal_npu import fused, platform, sequences
from hal_npu.declaring import (
    aclnn,
    needs_at_most,
    needs_half,
    needs_head_sizes,
    needs_host_starts,
    needs_whole_or_one_query,
)
from hal_reference.mla import read_rows, row_bytes
from hal_reference.mla_prefill import linear
from hal_reference.tiles import Cells

BYTES_PER_CHANNEL = 4  # of a head: as expanded, and as key or value


def _declines(call: hal.MLAPrefillCall) -> Iterator[str]:
    yield from needs_half(call.q)
    yield from needs_head_sizes((call.q.shape[2], call.out.shape[2]), is_paged=False)  # as expanded
    yield from needs_at_most("heads", call.q.shape[1], 256)
    yield from needs_at_most("sequences", len(call.batch), fused.MAX_SEQUENCES - 2)  # two more own the padding
    yield from needs_host_starts(call.batch)
    if call.causal:
        yield from needs_whole_or_one_query(call.batch, len(call.q))


@aclnn(
    "mla_prefill",
    options=["unpaged", "table_rows", "shard", "fp8", "fp8_tiles", "layer", "noncausal", "lse"],
    declines=_declines,
    needs_host_lengths=True,
)
def mla_prefill(call: hal.MLAPrefillCall) -> None:
    fused.store(call, *fused.merge(_attend(call)))


class _Round(NamedTuple):
    """Of each sequence it takes `share` keys, those before the last `done`."""

    done: int
    share: int
    spares_queries: bool  # whether the queries' own keys count for neither, as they belong to the first round
    size: int = 0  # the keys that it expands. Those that no sequence takes are zeros

    def bounds(self, queries: Ints) -> tuple[Ints, Ints]:
        """Its keys, counted back from the end of a sequence with that many queries."""
        own = queries * self.spares_queries
        return own * bool(self.done) + self.done, own + self.done + self.share

    def counts(self, q_lens: list[int], kv_lens: list[int]) -> list[int]:
        bounds = map(self.bounds, q_lens)
        return [max(min(keys, far) - near, 0) for (near, far), keys in zip(bounds, kv_lens, strict=True)]


def _rounds(call: hal.MLAPrefillCall, most: int) -> Iterator[_Round]:
    """At least one."""
    batch, (tokens, heads, size) = call.batch, call.q.shape
    room = call.workspace_bytes // 2 // (row_bytes(call.cache) + heads * (size + call.out.shape[2]) * BYTES_PER_CHANNEL)
    if platform.is_capturing():
        share = max(min(room // len(batch), most), 1)
        for done in range(0, max(most, 1), share):
            keys = len(batch) * min(share, most - done) + (tokens if call.causal and not done else 0)
            yield _Round(done, share, call.causal, max(keys, 1))
        return
    q_lens, kv_lens = sequences.host_lengths(batch, call.cache.pages, tokens, most)
    context, done = [keys - queries * call.causal for queries, keys in zip(q_lens, kv_lens, strict=True)], 0
    while (active := sum(keys > done for keys in context)) or not done:
        this = _Round(done, max(room // max(active, 1), 1), call.causal)
        yield this._replace(size=max(sum(this.counts(q_lens, kv_lens)), 1))
        done += this.share


def _attend(call: hal.MLAPrefillCall) -> Iterator[list[torch.Tensor]]:
    """Each round's output and LSE. The lengths are kept on the device too, so that no index must be uploaded."""
    batch, cache, (tokens, heads, _) = call.batch, call.cache, call.q.shape
    q, most = call.q.contiguous(), batch.most_keys(cache)
    homes = sequences.page_table(batch, cache) if cache.is_paged else sequences.starts(batch, cache)
    q_lens, kv_lens = sequences.lengths(batch, cache, tokens, most)
    for this in _rounds(call, most):
        first, end = ((kv_lens - back).clamp(min=0) for back in reversed(this.bounds(q_lens)))
        results = fused.new_results(q, call.out.shape[2])
        fused.submit(
            batch,
            functools.partial(_lists, this, cache.pages, tokens, most, platform.is_capturing()),
            query=q,
            **_expand(call, _cells(cache, homes, end, end - first, this.size)),
            **fused.settings(q, heads, call.scale, call.causal and not this.done),
            out=results,
        )
        yield results


def _lists(this: _Round, pages: int, tokens: int, most: int, fixed: bool, batch: hal.Batch) -> dict[str, list[int]]:
    """Two more sequences own the spare queries and the spare keys. A graph needs a `fixed` count, so empty ones too."""
    q_lens, kv_lens = sequences.host_lengths(batch, pages, tokens, most)
    counts = this.counts(q_lens, kv_lens)
    lengths = [*zip(q_lens, counts, strict=True), (tokens - sum(q_lens), 0), (0, this.size - sum(counts))]
    return fused.packed_lists(lengths if fixed else filter(any, lengths))


def _cells(cache: hal.MLACache, homes: torch.Tensor, ends: torch.Tensor, counts: torch.Tensor, size: int) -> Cells:
    """Each sequence's last `counts` keys before `ends`, one sequence after the other, and hidden ones up to `size`."""
    index, totals = torch.arange(size, device=homes.device), counts.cumsum(0)
    owners = torch.searchsorted(totals, index, right=True).clamp(max=len(homes) - 1)
    hidden = index >= totals[-1]
    positions = ((ends - totals)[owners] + index).masked_fill_(hidden, 0)
    if cache.is_paged:
        pages = homes[owners, positions // cache.page_size].long()
    else:
        pages = (homes[owners] + positions).clamp(max=cache.pages - 1)
    return Cells(page=pages, place=positions % cache.page_size, hidden=hidden)


def _expand(call: hal.MLAPrefillCall, cells: Cells) -> dict[str, torch.Tensor]:
    projection, cache, (_, heads, size) = call.kv_b_proj, call.cache, call.q.shape
    latents, rope = read_rows(cache, cells).to(call.q.dtype).split([cache.latent_size, cache.rope_size], 1)
    expanded = linear(projection, latents) if isinstance(projection, torch.Tensor) else projection(latents.contiguous())
    nope, value = expanded.reshape(len(latents), heads, -1).split([size - cache.rope_size, call.out.shape[2]], 2)
    return {"key": torch.cat([nope, rope[:, None].expand(-1, heads, -1)], 2), "value": value.contiguous()}
