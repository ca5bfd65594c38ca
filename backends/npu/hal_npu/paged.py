"""The fused attention on a paged cache.

A launch may refer to no more pages than the cache has, which sequences that share or repeat theirs can exceed. An eager
call is then split: between sequences, and if need be within one.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

import hal
from hal_npu import fused, host, platform, uploads
from hal_npu.fused import ANY_DISTANCE


def attend(
    call: hal.AttentionCall | hal.MLACall,
    table: torch.Tensor,
    queries: dict[str, torch.Tensor],
    keys: dict[str, Any],
    kv_heads: int,
    window: int | None = None,
) -> fused.Results:
    """Run the fused attention, and return its output and LSE. `queries` and `keys` are its keyword arguments.

    Each of the call's queries may be several rows of `queries`, with a share of the heads each, if there is no mask.
    """
    cache, q = call.cache, queries["query"]
    paging = _Paging(cache.pages, cache.page_size, window, len(q) // len(call.out))
    lengths = host.Source.of(call).read()
    q_lens, kv_lens = [count * paging.rows_per_query for count in lengths.q_lens], paging.keys(lengths)
    common, results = fused.prepare(call, q, kv_heads, window, merges=max(kv_lens) > cache.pages * cache.page_size)
    common |= {**keys, "block_size": cache.page_size}
    if platform.is_capturing():
        has_padding = call.batch.q_starts is not None
        table = pad(table, (0, 0, 0, 1)) if has_padding else table
        [zeros] = uploads.upload(call, _zeros, table.shape)
        for_graph = functools.partial(paging.for_graph, has_padding, platform.weak_alias(table), zeros)
        fused.submit(call, for_graph, **common, **queries, out=results)
        return fused.finished(call, common, results)
    merged = []
    for run in paging.runs(kv_lens):
        rows = slice(sum(q_lens[: run.start]), sum(q_lens[: run.stop]))
        own = common | {name: part[rows] for name, part in queries.items()} | {"block_table": table[run]}
        if (longest := max(kv_lens[run], default=0)) > cache.pages * cache.page_size:
            merged.append((rows, fused.merge(_pieces(call, own, longest))))
        elif longest:
            fused.launch(**own, **lists(q_lens[run], kv_lens[run]), out=[result[rows] for result in results])
    for rows, (out, lse) in merged:
        results[0] = results[0].float()  # so that it is not rounded again before the sinks are applied
        results[0][rows], results[1][rows] = out, lse
    return fused.finished(call, common, results)


def _zeros(lengths: host.Lengths, shape: torch.Size) -> list[torch.Tensor]:
    return [torch.zeros(shape, dtype=torch.int32)]


def lists(q_lens: Sequence[int], kv_lens: Sequence[int]) -> dict[str, list[int]]:
    """Return the length arguments for a paged cache, where only the queries' lengths are running totals."""
    return {"actual_seq_qlen": list(itertools.accumulate(q_lens)), "actual_seq_kvlen": list(kv_lens)}


def _pieces(call: hal.AttentionCall | hal.MLACall, whole: dict[str, Any], keys: int) -> Iterator[list[torch.Tensor]]:
    """Yield one sequence's partial results, for a cache's worth of keys at a time. The mask shifts with each piece."""
    q, pages, size = whole["query"], call.cache.pages, call.cache.page_size
    for first in range(0, keys, pages * size):
        count = min(keys - first, pages * size)
        later, results = keys - first - count, fused.new_results(q, call.out.shape[2])
        piece = lists([len(q)], [count]) | {"block_table": whole["block_table"][:, first // size :], "out": results}
        if whole["sparse_mode"] != fused.NO_MASK:
            before, after = whole.get("pre_tokens", ANY_DISTANCE) - later, whole.get("next_tokens", 0) + later
            piece |= {"sparse_mode": fused.BAND, "pre_tokens": before, "next_tokens": min(after, ANY_DISTANCE)}
        fused.launch(**whole | piece)
        yield results


class _Paging(NamedTuple):
    """Computes a launch's key lengths. Pages before the window are left out, as the engine may have freed them."""

    pages: int
    page_size: int
    window: int | None
    rows_per_query: int

    def keys(self, lengths: host.Lengths) -> list[int]:
        pairs = zip(lengths.keys, lengths.keys_before_window(self.window), strict=True)
        return [keys - unseen + unseen % self.page_size for keys, unseen in pairs]

    def runs(self, kv_lens: Sequence[int]) -> Iterator[slice]:
        """Yield ranges of as many sequences as one launch may take. A sequence too long for a launch is alone."""
        first = used = 0
        for sequence, count in enumerate(-(-keys // self.page_size) for keys in kv_lens):
            if (used := used + count) > self.pages:
                yield slice(first, sequence)
                first, used = sequence, count
        yield slice(first, len(kv_lens))

    def for_graph(
        self, has_padding: bool, table: torch.Tensor, zeros: torch.Tensor, lengths: host.Lengths
    ) -> dict[str, Any]:
        """Return a graph's length arguments and its table.

        With `has_padding`, an extra sequence takes the padding rows. It is not always added, since CANN uses split-KV
        only if every sequence has a query. CANN also needs one key at least, so an empty batch gets a dummy key.
        Its table may then hold anything, so a table of `zeros` takes its place.
        """
        q_lens, kv_lens = lengths.q_lens, self.keys(lengths)
        if (count := sum(-(-keys // self.page_size) for keys in kv_lens)) > self.pages:
            raise hal.Unsupported(
                f"kernel aclnn on npu needs a graph to refer to at most the cache's {self.pages} pages, counting a "
                f"shared one each time, got {count}: use kernel='vanilla'"
            )
        if has_padding:
            q_lens, kv_lens = (*q_lens, lengths.padding), [*kv_lens, 0]
        rows = [count * self.rows_per_query for count in q_lens]
        if not any(kv_lens):
            kv_lens, table = [*kv_lens[:-1], 1], zeros
        return {**lists(rows, kv_lens), "block_table": table}
