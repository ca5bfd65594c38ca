"""The oracle of attention: one sequence and one KV head at a time, in float64 on the CPU."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

import hal
from hal_conformance.attention import bounds, sharding
from hal_conformance.attention.spans import Cache, Cells, Span, cells_of, is_stored, spans
from hal_conformance.harness.caches import FP8
from hal_conformance.harness.tolerance import Bounded, fp8_sum_error

SCORES_AT_ONCE = 1 << 20


class Answer(NamedTuple):
    out: Bounded
    lse: Bounded


class Head(NamedTuple):
    """The keys and values `[keys, D]` of one KV head, with error bounds if a kernel may round them."""

    k: torch.Tensor
    v: torch.Tensor
    k_error: torch.Tensor | None = None
    v_error: torch.Tensor | None = None


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float | torch.Tensor | None = None
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    alibi_slopes: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    positions: torch.Tensor | None = None  # for sparse attention, the keys that each query selects
    key_ranges: torch.Tensor | None = None
    tree_mask: torch.Tensor | None = None

    def visible(self, span: Span, rows: Sequence[int]) -> range:
        """Return a range that holds all keys that these queries of a sequence see."""
        positions, window = [span.position(row) for row in rows], self.window or 2**62
        start, stop = min(positions) - window + 1, max(positions) + (1 if self.causal else window)
        if self.key_ranges is not None:
            starts, ends = zip(*self.key_ranges.cpu()[rows].tolist(), strict=True)
            start, stop = max(start, min(starts)), min(stop, max(ends))
        return range(min(max(start, 0), span.length), min(max(stop, 0), span.length))

    def masked(self, span: Span, rows: Sequence[int], keys: torch.Tensor) -> torch.Tensor:
        """Return which of the keys at the positions `keys` the two masks hide from each query, `[queries, keys]`."""
        hidden = torch.zeros(len(rows), len(keys), dtype=torch.bool)
        if self.key_ranges is not None:
            starts, ends = self.key_ranges.cpu()[rows].long().split(1, 1)
            hidden |= (keys < starts) | (keys >= ends)
        if self.tree_mask is not None:
            nodes = keys - span.position(span.queries.start)
            in_tree = (nodes >= 0) & (nodes < self.tree_mask.shape[1])
            hidden[:, in_tree] |= ~self.tree_mask.cpu()[rows][:, nodes[in_tree]]
        return hidden


def oracle(
    q: torch.Tensor, cache: hal.KVCache, batch: hal.Batch, rows: Sequence[int] | None = None, **named: Any
) -> Answer:
    """Return the result for `rows` of `q`, or for all. Tensors may be on any device: only what is needed is copied."""

    def read(cells: Cells) -> Iterator[Head]:
        for head in range(cache.kv_heads):
            yield Head(_read(cache.k, cache.k_scale, cells, head), _read(cache.v, cache.v_scale, cells, head))

    return attend(q, cache, batch, rows, Options(**named), read, cache.kv_heads, cache.v.shape[-1])


def attend(
    q: torch.Tensor,
    cache: Cache,
    batch: hal.Batch,
    rows: Sequence[int] | None,
    options: Options,
    read: Callable[[Cells], Iterator[Head]],
    kv_heads: int,
    value_size: int,
) -> Answer:
    """Compute any kind of attention. `read` turns cells of the cache into `kv_heads` heads of keys and values.

    Keys outside the cache are left out. `marks` says which rows see such a key, and so have no correct value.
    """
    rows = range(len(q)) if rows is None else rows
    heads = q.shape[1]
    group = heads // kv_heads
    out, out_error = torch.zeros(2, len(rows), heads, value_size, dtype=torch.float64)
    lse, lse_error = torch.zeros(2, len(rows), heads, dtype=torch.float64)
    lse.fill_(-math.inf)
    places = {row: place for place, row in enumerate(rows)}

    for span in spans(len(q), cache, batch):
        wanted, held = span.among(places, len(q)), sharding.held(batch.shard, span.clamped_length)
        step = max(SCORES_AT_ONCE // (group * max(span.clamped_length, 1)), 8) if options.positions is None else 1
        for block in (wanted[first : first + step] for first in range(0, len(wanted), step)):
            positions = [span.position(row) for row in block]
            if options.positions is None:
                seen = options.visible(span, block)
                keys = held[(held >= seen.start) & (held < seen.stop)]
            else:
                keys = options.positions[block[0]].cpu().long()
                keys = keys[torch.isin(keys, held)]
            keys = keys[is_stored(cache, batch, span, torch.searchsorted(held, keys))]
            distances, masked = keys - torch.tensor(positions)[:, None], options.masked(span, block, keys)
            queries, at = exact(q[block]), [places[row] for row in block]
            for number, head in enumerate(read(cells_of(cache, batch, span, torch.searchsorted(held, keys)))):
                mine = slice(number * group, (number + 1) * group)
                answer = attend_head(
                    queries[:, mine], head, distances[:, None], masked[:, None], options, mine, q.dtype
                )
                (out[at, mine], out_error[at, mine]), (lse[at, mine], lse_error[at, mine]) = answer
    return Answer(Bounded(out, out_error), Bounded(lse, lse_error))


def attend_head(
    q: torch.Tensor,
    head: Head,
    distances: torch.Tensor,
    masked: torch.Tensor,
    options: Options,
    heads: slice,
    dtype: torch.dtype,
) -> Answer:
    """Attend `q [queries, group, Dk]` to one head. `distances [queries, 1, keys]` is key minus query position."""
    k, v, k_error, v_error = head
    scale = q.shape[-1] ** -0.5 if options.scale is None else float(options.scale)
    scores, sizes, capped = scale * q @ k.T, abs(scale) * q.abs() @ k.abs().T, None
    fp8_errors = fp8_sum_error(scores, sizes, q.shape[-1]) if dtype == FP8 else 0
    dtype = bounds.result_dtype(dtype)
    if options.softcap:
        scores = capped = options.softcap * torch.tanh(scores / options.softcap)
        sizes = sizes + options.softcap
    if options.alibi_slopes is not None:
        bias = -exact(options.alibi_slopes)[heads, None] * distances.abs()
        scores, sizes = scores + bias, sizes + bias.abs()
    scores = scores.masked_fill(masked, -math.inf)
    if options.causal:
        scores = scores.masked_fill(distances > 0, -math.inf)
    if options.window:
        scores = scores.masked_fill(distances.abs() >= min(options.window, 2**62), -math.inf)
    errors = bounds.score_error(sizes, capped, q.shape[-1], dtype) + fp8_errors
    if k_error is not None:
        errors = errors + abs(scale) * q.abs() @ k_error.T

    # The sink is one more key, whose value is zero. Without one, its score is -inf.
    sink = torch.full((*q.shape[:2], 1), -math.inf, dtype=torch.float64)
    if options.sinks is not None:
        sink[:] = exact(options.sinks)[heads, None]
    scores, v = torch.cat([scores, sink], -1), torch.cat([v, v.new_zeros(1, v.shape[1])])
    errors = torch.cat([errors, bounds.score_error(sink.abs().nan_to_num(posinf=0), None, 1, dtype)], -1)

    lse = scores.logsumexp(-1)
    weights = (scores - lse.nan_to_num(neginf=0)[..., None]).exp()
    out = weights @ v
    out_error, lse_error = bounds.result_errors(weights, errors, v, out, lse, dtype)
    if v_error is not None:
        out_error = out_error + (weights * (1 + errors))[..., :-1] @ v_error
    return Answer(Bounded(out, out_error), Bounded(lse, lse_error))


def _read(pool: torch.Tensor, scale: float | torch.Tensor | None, cells: Cells, head: int) -> torch.Tensor:
    if isinstance(scale, torch.Tensor):
        scale = float(exact(scale).flatten()[head % scale.numel()])
    return stored(pool.detach()[..., head, :], cells) * (1 if scale is None else scale)


def stored(pool: torch.Tensor, cells: Cells) -> torch.Tensor:
    """Return the values in those cells as float64, before any scale."""
    pool = pool.detach()
    return exact(pool.view(torch.uint8)[cells].view(pool.dtype) if pool.itemsize == 1 else pool[cells])


def exact(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().double()
