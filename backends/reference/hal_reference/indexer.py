"""The indexer, in steps. A step has tiles of one sequence's consecutive queries, and a block of keys for each tile.

A score's bits must not depend on the batch, the column or the shard, but torch orders a sum by the shapes of its
operands. So every step has the same shape, which follows only from the heads and the workspace. Ascend is the
exception: it has no faster kernel for a stable top-k, so its steps are as large as the workspace allows, and rely on
its sums having one order in all shapes.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch

import hal
from hal import UNSHARDED
from hal_reference.declaring import kernel
from hal_reference.fp8 import castable
from hal_reference.tiles import MAX_QUERIES, Step, cut_queries, kv_bases_and_lengths, look_up, most_tiles
from hal_reference.topk import topk

Call: TypeAlias = hal.IndexerScoresCall | hal.IndexerTopkCall

OPTIONS = ["unpaged", "table_rows", "shard", "fp8", "fp8_q", "ratio"]
CPU_STEP, DEVICE_STEP = Step(8, 1, 256), Step(32, 1, 1024)
KEY_BLOCK = 256  # a step on Ascend has a multiple of this many keys, so that no column is in a vector loop's remainder


class Queries(NamedTuple):
    """The queries of one step, N in all. Spare places repeat a query, and write its row again."""

    rows: torch.Tensor  # [N]: their rows of the output
    q: torch.Tensor  # fp32 [tiles, queries * Hi, D]
    weights: torch.Tensor  # [tiles, queries, Hi, 1]
    kv_bases: torch.Tensor  # [tiles, 1]: the row of the table, or the first token of a cache that is not paged
    ends: torch.Tensor  # [tiles, queries, 1]: how many of this rank's keys the query scores
    blocks: range  # the first column of each block of keys


@kernel("indexer_scores", options=OPTIONS)
def indexer_scores(call: hal.IndexerScoresCall) -> None:
    with torch.inference_mode():
        for queries in _queries(call):
            for first in queries.blocks:
                out = call.out[:, first : first + queries.blocks.step]
                scores, missing = _score(call, queries, first)
                out[queries.rows] = scores.masked_fill_(missing, math.nan)[:, : out.shape[1]]
        call.out.masked_fill_(call.batch.broken_rows(len(call.q), call.cache)[:, None], math.nan)


@kernel("indexer_topk", options=[*OPTIONS, "stable", "order", "candidates"])
def indexer_topk(call: hal.IndexerTopkCall) -> None:
    with torch.inference_mode():
        call.fill_empty()
        for queries in _queries(call):
            scores, columns = _best(call, queries)
            columns = columns.masked_fill(columns >= queries.ends.flatten(0, 1), -1)
            positions = (call.batch.shard or UNSHARDED).to_global(columns)
            selection = torch.stack([scores, positions.float()], -1) if call.return_candidates else positions.int()
            call.out[queries.rows, : columns.shape[1]] = selection


def _best(call: hal.IndexerTopkCall, queries: Queries) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each query's k best scores and their columns, ascending. A column past the row's end loses every tie.

    The columns are scored in pieces. Each piece is appended to the best so far, so that earlier columns win ties. A
    query that sees a page outside the cache gets only padding.
    """
    count, keys = len(queries.rows), queries.blocks.step
    per_piece = max(1, call.workspace_bytes // 4 // (count * keys * 24))  # a score and its column, twice
    scores, columns = queries.q.new_empty(count, 0), queries.rows.new_empty(count, 0)
    lacks_a_page = queries.rows.new_zeros(count, 1, dtype=torch.bool)

    def score(first: int) -> torch.Tensor:
        block, missing = _score(call, queries, first)
        lacks_a_page.logical_or_(missing.any(1, keepdim=True))
        return block

    for start in range(0, len(queries.blocks), per_piece):
        piece = queries.blocks[start : start + per_piece]
        scores = torch.cat([scores, *map(score, piece)], 1)
        columns = torch.cat(
            [columns, torch.arange(piece[0], piece[-1] + keys, device=call.device).expand(count, -1)], 1
        )
        if (width := scores.shape[1]) > call.k:
            picks = columns.new_empty(count, call.k, dtype=torch.int32)
            topk(hal.TopkCall(scores, call.k, None, None, 1, True, "index", width, picks, call.workspace_bytes // 2))
            scores, columns = scores.gather(1, picks.long()), columns.gather(1, picks.long())
    return scores.masked_fill(lacks_a_page, -math.inf), columns.masked_fill(lacks_a_page, -1)


def _score(call: Call, queries: Queries, first: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the scores `[N, keys]` from that column on, -inf past each row's end, and which keys are missing."""
    keys, scales = call.cache.paged()
    columns, ends = torch.arange(first, first + queries.blocks.step, device=call.device), queries.ends[:, -1]
    read = columns.minimum(ends - 1).clamp(min=0)  # past the end of its keys, a tile reads its last one again
    slots, missing = look_up(call.batch, call.cache, queries.kv_bases, read, columns >= ends)
    block = slots.gather(keys).float().contiguous()
    products = block.new_empty(*queries.q.shape[:2], queries.blocks.step)
    torch.bmm(queries.q, block.mT, out=products)  # with `out`, autocast leaves it in fp32
    scores = products.relu_().unflatten(1, queries.weights.shape[1:3]).mul_(queries.weights).sum(2)
    if scales is not None:
        scores.mul_(slots.gather(scales)[:, None])
    is_seen = columns < queries.ends
    return scores.masked_fill_(~is_seen, -math.inf).flatten(0, 1), (missing[:, None] & is_seen).flatten(0, 1)


def _queries(call: Call) -> Iterator[Queries]:
    batch, tokens, step = call.batch, len(call.q), _step(call)
    sequence, token, remaining = cut_queries(batch, tokens, step)
    tile = torch.arange(len(token), device=call.device).minimum((remaining > 0).sum() - 1).clamp(min=0)
    sequence, token, remaining = (part.index_select(0, tile) for part in (sequence, token, remaining))
    within = torch.arange(step.queries, device=call.device).minimum(remaining - 1)
    rows = (token + within).clamp(0, tokens - 1)
    kv_bases, lengths = (part[sequence] for part in kv_bases_and_lengths(batch, tokens, call.cache))
    has_no_keys = (remaining <= 0) | batch.broken_rows(tokens, call.cache).int()[rows].bool()
    ends = batch.keys_held((lengths - remaining + within + 1).masked_fill(has_no_keys, 0))
    for own, bases, own_ends in zip(*(part.split(step.tiles) for part in (rows, kv_bases, ends)), strict=True):
        longest = int(own_ends.max()) if call.device.type == "cpu" else batch.most_keys(call.cache)
        q = call.q.view(torch.uint8)[own].view(call.q.dtype) if call.q.itemsize == 1 else call.q[own]
        q, weights = castable(q).float().flatten(1, 2).contiguous(), call.weights[own][..., None]
        yield Queries(own.flatten(), q, weights, bases, own_ends[..., None], range(0, longest, step.keys))


def _step(call: Call) -> Step:
    if call.device.type == "npu":
        return _largest_step(call)
    tiles, queries, keys = CPU_STEP if call.device.type == "cpu" else DEVICE_STEP
    while tiles * keys > 1 and tiles * _tile_bytes(call, queries, keys) > call.workspace_bytes // 4:
        tiles, keys = (tiles // 2, keys) if tiles > 1 else (1, keys // 2)
    return Step(tiles, queries, keys)


def _largest_step(call: Call) -> Step:
    """Return the step that fills half the workspace. Tall tiles come first, as a tile's queries share their keys."""
    tokens, budget = len(call.q), call.workspace_bytes // 2
    queries = min(-(-tokens // len(call.batch)), MAX_QUERIES)  # padding then at most doubles the work
    while queries > 1 and _tile_bytes(call, queries, KEY_BLOCK) > budget:
        queries //= 2
    needed = max(1, -(-call.batch.most_keys(call.cache) // KEY_BLOCK))
    fitting = max(1, budget // _tile_bytes(call, queries, KEY_BLOCK))
    rounds = -(-needed // fitting)
    keys = -(-needed // rounds) * KEY_BLOCK
    tiles = min(budget // _tile_bytes(call, queries, keys), most_tiles(call.batch, tokens, queries))
    return Step(max(1, tiles), queries, keys)


def _tile_bytes(call: Call, queries: int, keys: int) -> int:
    _, heads, size = call.q.shape
    per_key = 8 * size + 64  # as stored, in fp32, and its address
    return keys * (per_key + queries * (4 * heads + 16))  # a score has its products, and its masks
