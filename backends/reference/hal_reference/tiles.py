"""A ragged batch as tiles of one shape: each holds consecutive queries of one sequence, and a range of its keys."""

from typing import NamedTuple

import torch

import hal

MAX_QUERIES, MAX_KEYS = 256, 2048
# Batch invariance: torch orders a sum by the shape of its operands, so the shapes must not follow the batch.
FIXED_TILES, FIXED_QUERIES, FIXED_KEYS = 32, 16, 512
CPU_BYTES = 16 << 20  # launches cost little there, and cache misses much


class Step(NamedTuple):
    """How much is computed at once."""

    tiles: int
    queries: int
    keys: int


class Tiles(NamedTuple):
    """Each field is int64 `[tiles, 1]`. A spare tile has no queries and no keys."""

    origin: torch.Tensor  # its sequence's row of the table, or first token of a cache that is not paged
    token: torch.Tensor  # its first row of q
    queries: torch.Tensor
    position: torch.Tensor  # of its first query
    first_key: torch.Tensor
    keys: torch.Tensor  # each of these is seen by one of its queries at least


def plan(call: hal.AttentionCall) -> Step:
    """The largest step that the workspace allows."""
    on_cpu = call.device.type == "cpu"
    if call.batch_invariant:
        tiles, queries, keys = 1 if on_cpu else FIXED_TILES, FIXED_QUERIES, FIXED_KEYS
    else:
        queries = min(-(-len(call.q) // len(call.batch)), MAX_QUERIES)  # at the mean, padding at most doubles the work
        longest = int(call.batch.kv_lens.max()) if on_cpu else MAX_KEYS
        tiles, keys = _most_tiles(call, queries), max(1, min(most_keys(call, queries), longest, MAX_KEYS))
    budget = call.workspace_bytes // 2  # the rest is for the allocator's rounding and the libraries' own buffers
    if on_cpu:
        budget = min(budget, CPU_BYTES)
    while _tile_bytes(call, queries, keys) > budget and queries * keys > 1:
        queries, keys = (queries, keys // 2) if keys > queries else (queries // 2, keys)
    return Step(max(1, min(tiles, budget // _tile_bytes(call, queries, keys))), queries, keys)


def cut(call: hal.AttentionCall, step: Step) -> Tiles:
    """The tiles, in a whole number of steps. How many there are does not depend on the lengths."""
    starts = call.batch.query_starts(len(call.q))
    q_lens = starts.diff().clamp(min=0)
    counts = (q_lens + step.queries - 1) // step.queries
    ends = counts.cumsum(0)
    steps = -(-_most_tiles(call, step.queries) // step.tiles)
    index = torch.arange(steps * step.tiles, device=call.device)[:, None]
    sequence = torch.searchsorted(ends, index, right=True).clamp(max=len(call.batch) - 1)
    skipped = (index - (ends - counts)[sequence]) * step.queries
    remaining = q_lens[sequence] - skipped
    queries = remaining.clamp(0, step.queries)

    origin, end = (values[sequence] for values in _origins_and_lengths(call))
    position = end - remaining
    first = torch.zeros_like(end) if call.window is None else (position - call.window + 1).clamp(min=0)
    if call.causal:
        end = position + queries
    elif call.window is not None:
        end = end.minimum(position + queries + call.window - 1)
    keys = (end - first).clamp(min=0).masked_fill(queries == 0, 0)
    return Tiles(origin, starts[sequence] + skipped, queries, position, first, keys)


def most_keys(call: hal.AttentionCall, queries: int) -> int:
    """A bound on the keys of any tile, which holds for every replay of a graph."""
    bounds = [_reach(call), call.batch.max_kv_len]
    if call.window is not None:
        bounds.append(queries + (call.window - 1) * (1 if call.causal else 2))
    return min(bound for bound in bounds if bound is not None)


def _most_tiles(call: hal.AttentionCall, queries: int) -> int:
    tokens, sequences = len(call.q), len(call.batch)
    if call.batch.q_starts is None:
        return sequences * -(-(tokens // sequences) // queries)
    return min(tokens, (tokens + sequences * (queries - 1)) // queries)


def _reach(call: hal.AttentionCall) -> int:
    table = call.batch.page_table
    return call.cache.pages if table is None else table.shape[1] * call.cache.page_size


def _origins_and_lengths(call: hal.AttentionCall) -> tuple[torch.Tensor, torch.Tensor]:
    batch, reach = call.batch, _reach(call)
    lengths = batch.kv_lens.long().clamp(0, reach)
    if batch.kv_starts is not None:
        starts = batch.kv_starts[: len(batch)].long().clamp(0, reach)
        return starts, lengths.minimum(reach - starts)
    if batch.table_rows is None or batch.page_table is None:
        return torch.arange(len(batch), device=call.device), lengths
    return batch.table_rows.long().clamp(0, len(batch.page_table) - 1), lengths


def _tile_bytes(call: hal.AttentionCall, queries: int, keys: int) -> int:
    heads, size = call.q.shape[1], max(call.q.shape[2], call.out.shape[2])
    per_score = 4 * heads + 24  # with its distance and its mask
    per_key = 8 * call.cache.kv_heads * size + 64  # as stored and in fp32, and its address
    per_query = heads * (20 * size + 32)
    return queries * keys * per_score + keys * per_key + queries * per_query
