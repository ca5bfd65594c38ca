"""What the indexer's scores mean: a few queries of one sequence at a time, in float64 on the CPU."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

import hal
from hal_conformance.caches import FP8
from hal_conformance.indexer import bounds
from hal_conformance.tolerance import Bounded

PRODUCTS_AT_ONCE = 1 << 20


class Row(NamedTuple):
    """One query's part of the answer, with an entry for each key that it scores."""

    positions: torch.Tensor  # in the whole sequence
    scores: Bounded


class Span(NamedTuple):
    """One sequence."""

    queries: range  # its rows of q
    length: int  # of its keys, on all ranks
    positions: torch.Tensor  # of those that lie here
    home: int  # its row of the table, or its first token in a cache that is not paged


PADDING = Row(torch.empty(0, dtype=torch.int64), Bounded(*torch.empty(2, 0, dtype=torch.float64)))


def oracle(
    q: torch.Tensor, weights: torch.Tensor, cache: hal.IndexerCache, batch: hal.Batch, rows: Iterable[int] | None = None
) -> dict[int, Row]:
    """The answer for `rows` of `q`, or for all. The tensors may be on any device: only what is needed is copied."""
    answer = dict.fromkeys(range(len(q)) if rows is None else rows, PADDING)
    for span in spans(len(q), cache, batch):
        wanted = [row for row in span.queries if row in answer]
        if not wanted or not len(span.positions):
            continue
        keys, scales = _read(cache, batch, span)
        step = max(PRODUCTS_AT_ONCE // (q.shape[1] * len(keys)), 1)
        for block in (wanted[first : first + step] for first in range(0, len(wanted), step)):
            queries, by_head = _exact(q, block), _exact(weights, block)[:, None]
            products = queries @ keys.T
            scores = scales * (by_head @ products.relu())[:, 0]
            errors = bounds.product_error(queries, keys, products, q.dtype == cache.keys.dtype == FP8)
            errors = bounds.score_error(products, errors, by_head, scales)
            for row, score, error in zip(block, scores, errors, strict=True):
                seen = span.positions <= span.length - span.queries.stop + row
                answer[row] = Row(span.positions[seen], Bounded(score[seen], error[seen]))
    return answer


def owned(length: int, shard: hal.Shard | None) -> torch.Tensor:
    """Those of a sequence's first `length` positions that lie on that rank."""
    positions = torch.arange(max(length, 0))
    return positions if shard is None else positions[positions // shard.interleave % shard.world_size == shard.rank]


def spans(tokens: int, cache: hal.IndexerCache, batch: hal.Batch) -> Iterator[Span]:
    lengths, shard = batch.kv_lens.tolist(), batch.shard or hal.Shard(0, 1)
    count = len(lengths)
    starts = [b * tokens // max(count, 1) for b in range(count + 1)]
    starts = starts if batch.q_starts is None else batch.q_starts.tolist()
    homes = batch.kv_starts if batch.page_table is None else batch.table_rows
    for b, home in enumerate(range(count) if homes is None else homes.tolist()[:count]):
        room = len(cache.keys) - home if batch.page_table is None else batch.page_table.shape[1] * cache.keys.shape[1]
        length = max(lengths[b] if batch.max_kv_len is None else min(lengths[b], batch.max_kv_len), 0)
        positions = owned(min(length, (room + shard.interleave) * shard.world_size), shard)
        if len(positions) > room:  # the sequence ends at the first key that has no room
            length, positions = int(positions[room]), positions[:room]
        yield Span(range(min(starts[b], tokens), min(starts[b + 1], tokens)), length, positions, home)


def _read(cache: hal.IndexerCache, batch: hal.Batch, span: Span) -> tuple[torch.Tensor, torch.Tensor]:
    """A sequence's keys as they are stored, and their scales."""
    columns = torch.arange(len(span.positions), device=cache.keys.device)
    cells: tuple[torch.Tensor, ...] = (span.home + columns,)
    if batch.page_table is not None:
        page_size = cache.keys.shape[1]
        cells = batch.page_table[span.home][columns // page_size].long(), columns % page_size
    keys = _exact(cache.keys, cells)
    return keys, keys.new_ones(len(keys)) if cache.scales is None else _exact(cache.scales, cells)


def _exact(tensor: torch.Tensor, index: list[int] | tuple[torch.Tensor, ...]) -> torch.Tensor:
    tensor = tensor.detach()
    return (tensor.view(torch.uint8)[index].view(FP8) if tensor.dtype == FP8 else tensor[index]).cpu().double()
