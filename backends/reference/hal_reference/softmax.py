"""Attention, as an online softmax over blocks of keys.

The queries are cut into tiles on the device. A step gathers one block of keys for several tiles, so every shape is
known on the host. Past the end of its keys a tile reads its last one again and masks it: no unused slot is loaded into
a sum, and a block that is masked whole changes no bit. A tile that sees a page outside the cache gives NaN.
"""

import math

import torch

from hal_reference.tiles import (
    Attention,
    CacheSlots,
    Step,
    Tiles,
    key_ranges_of,
    look_up,
    make_tiles,
    most_keys,
    plan,
    query_rows,
)

LOWEST = torch.finfo(torch.float32).min  # a maximum of -inf would give exp(-inf + inf)


@torch.inference_mode()
def attend(call: Attention, broken_rows: torch.Tensor | None = None) -> None:
    """Write `call.out` and `call.lse`. `broken_rows` replaces those of the call's batch."""
    out, lse = attend_unmarked(call, call.out.dtype)
    broken = (call.batch.broken_rows(len(out), call.cache) if broken_rows is None else broken_rows)[:, None]
    call.out.copy_(out.masked_fill_(broken[:, :, None], math.nan))
    if call.lse is not None:
        call.lse.copy_(lse.masked_fill_(broken, math.nan))


@torch.inference_mode()
def attend_unmarked(call: Attention, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a new output of that dtype and an LSE, in which the rows of `Batch.broken_rows` may hold anything."""
    tokens, heads, size = call.out.shape
    step = plan(call)
    all_tiles = make_tiles(call, step)
    # An extra row takes the results of the tiles' padding queries.
    out = call.out.new_zeros(tokens + 1, heads, size, dtype=dtype)
    lse = call.out.new_full((tokens + 1, heads), -math.inf, dtype=torch.float32)
    within = torch.arange(step.queries, device=call.device)
    for fields in zip(*(field.split(step.tiles) for field in all_tiles), strict=True):
        tiles = Tiles(*fields)
        rows = (tiles.token + within).masked_fill(within >= tiles.queries, tokens)
        for whole, part in zip((out, lse), _attend(call, step, tiles, rows.clamp(max=tokens - 1)), strict=True):
            whole[rows] = part.to(whole.dtype).movedim(3, 1).flatten(2, 3)
    return out[:tokens], lse[:tokens]


def by_head(rows: torch.Tensor) -> torch.Tensor:
    """Convert `[tiles, rows, heads, D]` to contiguous fp32 `[tiles, heads, rows, D]`."""
    swapped = rows.transpose(1, 2)
    return swapped.new_empty(swapped.shape, dtype=torch.float32).copy_(swapped)


def _attend(call: Attention, step: Step, tiles: Tiles, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Attend with q's `rows [tiles, queries]`. The output and LSE start with `[tiles, kv_heads, group, queries]`."""
    q = by_head(call.q[rows]).unflatten(1, (call.kv_heads, -1)) * _per_head(call.scale)
    row_max = q.new_full((*q.shape[:-1], 1), LOWEST)
    row_sum = torch.zeros_like(row_max)
    acc_o = q.new_zeros(*q.shape[:-1], call.out.shape[-1])
    lacks_a_page = torch.zeros_like(tiles.keys, dtype=torch.bool)
    if call.sinks is not None:
        sinks = call.sinks.float().reshape(call.kv_heads, -1, 1, 1)
        row_max = row_max.maximum(sinks)
        row_sum = (sinks - row_max).exp()
    if call.earlier is not None:
        out, lse = (
            by_head(part).unflatten(1, (call.kv_heads, -1))
            for part in (call.earlier[0][rows], call.earlier[1][rows][..., None])
        )
        old_max, row_max = row_max, row_max.maximum(lse)
        weight = (lse - row_max).exp()
        row_sum, acc_o = row_sum * (old_max - row_max).exp() + weight, out.mul_(weight)

    can_read_lengths = call.device.type == "cpu" and call.positions is None
    length = int(tiles.keys.max()) if can_read_lengths else most_keys(call, step.queries)
    # With `batch_invariant`, blocks begin at fixed keys, and not at a tile's first.
    starts_late = call.window is not None or call.key_ranges is not None
    skipped = tiles.first_key % step.keys if call.batch_invariant and starts_late else None
    for first in range(0, length if skipped is None else length + step.keys - 1, step.keys):
        end = first + step.keys if call.batch_invariant else min(first + step.keys, length)
        offsets = torch.arange(first, end, device=call.device)
        offsets = offsets if skipped is None else offsets - skipped
        slots, missing = _locate(call, tiles, offsets)
        lacks_a_page |= missing.any(1, keepdim=True)
        k, v = call.read(slots)
        scores = q.new_empty(*q.shape[:-1], end - first)
        torch.bmm(_matrices(q), k.mT, out=_matrices(scores))  # with `out`, autocast leaves it in fp32
        _bias_and_mask_(call, tiles, offsets, slots.hidden, scores)
        old_max, row_max = row_max, row_max.maximum(scores.amax(-1, keepdim=True))
        probs, rescale = scores.sub_(row_max).exp_(), (old_max - row_max).exp()
        row_sum = row_sum * rescale + probs.sum(-1, keepdim=True)
        # The block is summed from zero: `baddbmm` may add each small product to a large total, which would lose it.
        block = torch.empty_like(acc_o)
        torch.bmm(_matrices(probs), v, out=_matrices(block))
        acc_o.mul_(rescale).add_(block)
        del k, v, scores, probs, block  # before the next block is allocated

    acc_o.masked_fill_(tiles.keys.view(-1, 1, 1, 1, 1) == 0, 0)  # a tile without keys read arbitrary slots
    marked = lacks_a_page.view(-1, 1, 1, 1, 1)
    out = acc_o.div_(row_sum.clamp(min=1)).mul_(_per_head(call.v_scale)).masked_fill_(marked, math.nan)
    return out, (row_max + row_sum.log()).masked_fill_(marked, math.nan).squeeze(-1)


def _locate(call: Attention, tiles: Tiles, offsets: torch.Tensor) -> tuple[CacheSlots, torch.Tensor]:
    """Return the cache slots at `offsets` into each tile's keys, or into its query's sparse positions."""
    if call.positions is None:
        nearest = offsets.clamp(min=0).minimum(tiles.keys - 1)
        hidden = (nearest != offsets) | (tiles.keys == 0)
        local = (tiles.first_key + nearest).masked_fill(tiles.keys == 0, 0)
    else:
        tokens, k = call.positions.shape
        local = call.shard.to_local(call.positions[tiles.token.clamp(0, tokens - 1), offsets.clamp(max=k - 1)].long())
        hidden = (local < 0) | (local >= tiles.keys) | (offsets >= k)
        local = local.masked_fill(hidden, 0)
    return look_up(call.batch, call.cache, tiles.kv_base, local, hidden)


def _bias_and_mask_(
    call: Attention, tiles: Tiles, offsets: torch.Tensor, hidden: torch.Tensor, scores: torch.Tensor
) -> None:
    if call.softcap is not None:
        scores.div_(call.softcap).tanh_().mul_(call.softcap)
    keys = tiles.first_key + offsets
    if call.batch.is_sharded:
        keys = call.shard.to_global(keys)
    if call.batch.ratio > 1:  # an entry stands at the position of its last token
        keys = (keys + 1) * call.batch.ratio - 1
    within = torch.arange(scores.shape[3], device=call.device)[:, None]
    distance = (keys - tiles.position)[:, None, None, None] - within
    if call.alibi_slopes is not None:
        scores.addcmul_(call.alibi_slopes.float().reshape(call.kv_heads, -1, 1, 1), distance.abs().float(), value=-1)
    hidden = hidden[:, None, None, None]
    if call.causal and call.positions is None:  # `_locate` hides the sparse positions past a tile's one query
        hidden = hidden | (distance > 0)
    if call.window is not None:
        hidden = hidden | (distance.abs() >= call.window)
    scores.masked_fill_(hidden, -math.inf)
    if call.key_ranges is not None or call.tree_mask is not None:
        _apply_masks_(call, tiles, keys[:, None], scores)


def _apply_masks_(call: Attention, tiles: Tiles, keys: torch.Tensor, scores: torch.Tensor) -> None:
    """Apply `key_ranges` and `tree_mask` to the keys at the positions `keys [tiles, 1, keys]`."""
    rows = query_rows(tiles.token, tiles.queries, scores.shape[3], len(call.q))[:, :, None]
    if call.key_ranges is not None:
        starts, ends = key_ranges_of(call.key_ranges, rows)
        scores.masked_fill_(((keys < starts) | (keys >= ends))[:, None, None], -math.inf)
    if call.tree_mask is not None and call.tree_mask.shape[1]:
        earlier_queries = tiles.token - call.batch.query_starts(len(call.q))[tiles.sequence]
        new_keys = keys - (tiles.position - earlier_queries)[:, None]
        columns = new_keys.clamp(0, call.tree_mask.shape[1] - 1)
        scores.masked_fill_(((columns == new_keys) & ~call.tree_mask[rows, columns])[:, None, None], -math.inf)


def _matrices(tensor: torch.Tensor) -> torch.Tensor:
    """View as `[tiles * kv_heads, group * queries, last]`, so that a GQA group shares one product with its keys."""
    return tensor.view(tensor.shape[0] * tensor.shape[1], -1, tensor.shape[-1])


def _per_head(scale: float | torch.Tensor | None) -> float | torch.Tensor:
    if isinstance(scale, torch.Tensor):
        return scale.reshape(-1, 1, 1, 1)
    return 1.0 if scale is None else float(scale)
