"""Paged attention, as an online softmax over blocks of keys.

The queries are cut into tiles on the device. A step gathers one block of keys for several tiles, so every shape is
known on the host. Past the end of its keys a tile reads its last one again and masks it: no unused cell is loaded into
a sum, and a block that is masked whole changes no bit.
"""

import math

import torch

import hal
from hal_reference.declaring import kernel
from hal_reference.tiles import Step, Tiles, cut, most_keys, plan

OPTIONS = [
    *["unpaged", "table_rows", "fp8", "tensor_scale", "lse"],
    *["noncausal", "window", "softcap", "alibi_slopes", "sinks"],
]
LOWEST = torch.finfo(torch.float32).min  # a maximum of -inf would give exp(-inf + inf)


@kernel("chunked_prefill", options=OPTIONS)
def chunked_prefill(call: hal.AttentionCall) -> None:
    tokens, heads, size = call.out.shape
    with torch.inference_mode():
        step = plan(call)
        all_tiles = cut(call, step)
        # One more row takes what the tiles' padding gives.
        out = call.out.new_zeros(tokens + 1, heads, size)
        lse = call.out.new_full((tokens + 1, heads), -math.inf, dtype=torch.float32)
        within = torch.arange(step.queries, device=call.device)
        for fields in zip(*(field.split(step.tiles) for field in all_tiles), strict=True):
            tiles = Tiles(*fields)
            rows = (tiles.token + within).masked_fill(within >= tiles.queries, tokens)
            q = call.q[rows.clamp(max=tokens - 1)]
            for whole, part in zip((out, lse), _attend(call, step, tiles, q), strict=True):
                whole[rows] = part.to(whole.dtype).movedim(3, 1).flatten(2, 3)
        call.out.copy_(out[:tokens])
        if call.lse is not None:
            call.lse.copy_(lse[:tokens])


@kernel("decode", options=OPTIONS)
def decode(call: hal.AttentionCall) -> None:
    chunked_prefill(call)


def _attend(call: hal.AttentionCall, step: Step, tiles: Tiles, q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From `[tiles, queries, H, Dk]` to the output and LSE, as `[tiles, kv_heads, group, queries]` of each."""
    cache = call.cache
    q = _in_fp32(q).unflatten(1, (cache.kv_heads, -1)) * _per_head(call.scale) * _per_head(cache.k_scale)
    top = q.new_full((*q.shape[:-1], 1), LOWEST)
    total = torch.zeros_like(top)
    weighted = q.new_zeros(*q.shape[:-1], cache.v.shape[-1])
    if call.sinks is not None:
        sinks = call.sinks.float().reshape(cache.kv_heads, -1, 1, 1)
        top = top.maximum(sinks)
        total = (sinks - top).exp()

    k, v = cache.paged()
    length = int(tiles.keys.max()) if call.device.type == "cpu" else most_keys(call, step.queries)
    for first in range(0, length, step.keys):
        end = first + step.keys if call.batch_invariant else min(first + step.keys, length)
        offsets = torch.arange(first, end, device=call.device)
        cells = _locate(call, tiles, offsets)
        scores = q.new_empty(*q.shape[:-1], len(offsets))
        torch.bmm(_matrices(q), _gather(k, cells).mT, out=_matrices(scores))  # with `out`, autocast leaves it in fp32
        _bias_and_mask_(call, tiles, offsets, scores)
        old_top, top = top, top.maximum(scores.amax(-1, keepdim=True))
        weights, decay = scores.sub_(top).exp_(), (old_top - top).exp()
        total = total * decay + weights.sum(-1, keepdim=True)
        _matrices(weighted.mul_(decay)).baddbmm_(_matrices(weights), _gather(v, cells))
        del scores, weights  # before the next block is allocated

    weighted.masked_fill_(tiles.keys.view(-1, 1, 1, 1, 1) == 0, 0)  # such a tile read any cell
    return weighted.div_(total.clamp(min=1)).mul_(_per_head(cache.v_scale)), (top + total.log()).squeeze(-1)


def _locate(call: hal.AttentionCall, tiles: Tiles, offsets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The page and the place in it, for those offsets into each tile's keys."""
    table, page_size = call.batch.page_table, call.cache.page_size
    positions = (tiles.first_key + offsets.minimum(tiles.keys - 1)).masked_fill(tiles.keys == 0, 0)
    pages = tiles.origin + positions if table is None else table[tiles.origin, positions // page_size].long()
    return pages.clamp(0, call.cache.pages - 1), positions % page_size


def _gather(stored: torch.Tensor, cells: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """fp32 `[tiles * kv_heads, keys, D]`. FP8 is moved as bytes, which every device can index."""
    block = stored.view(torch.uint8)[cells].view(stored.dtype) if stored.itemsize == 1 else stored[cells]
    return _in_fp32(block).flatten(0, 1)


def _bias_and_mask_(call: hal.AttentionCall, tiles: Tiles, offsets: torch.Tensor, scores: torch.Tensor) -> None:
    if call.softcap is not None:
        scores.div_(call.softcap).tanh_().mul_(call.softcap)
    within = torch.arange(scores.shape[3], device=call.device)[:, None]
    ahead = (tiles.first_key - tiles.position + offsets)[:, None, None, None] - within
    if call.alibi_slopes is not None:
        scores.addcmul_(call.alibi_slopes.float().reshape(call.cache.kv_heads, -1, 1, 1), ahead.float())
    hidden = (offsets >= tiles.keys)[:, None, None, None]
    if call.causal:
        hidden = hidden | (ahead > 0)
    if call.window is not None:
        hidden = hidden | (ahead.abs() >= call.window)
    scores.masked_fill_(hidden, -math.inf)


def _in_fp32(rows: torch.Tensor) -> torch.Tensor:
    """From `[tiles, rows, heads, D]` to contiguous `[tiles, heads, rows, D]`."""
    by_head = rows.transpose(1, 2)
    return by_head.new_empty(by_head.shape, dtype=torch.float32).copy_(by_head)


def _matrices(tensor: torch.Tensor) -> torch.Tensor:
    """A view as `[tiles * kv_heads, group * queries, last]`: a group of heads shares one product with its keys."""
    return tensor.view(tensor.shape[0] * tensor.shape[1], -1, tensor.shape[-1])


def _per_head(scale: float | torch.Tensor | None) -> float | torch.Tensor:
    if isinstance(scale, torch.Tensor):
        return scale.reshape(-1, 1, 1, 1)
    return 1.0 if scale is None else float(scale)
