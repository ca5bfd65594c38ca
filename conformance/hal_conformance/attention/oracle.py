"""What attention means: one sequence and one head of the cache at a time, in float64 on the CPU."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

import hal
from hal_conformance.attention import bounds
from hal_conformance.tolerance import Bounded

SCORES_AT_ONCE = 1 << 20


class Answer(NamedTuple):
    out: Bounded
    lse: Bounded


class Span(NamedTuple):
    """One sequence."""

    queries: range  # its rows of q
    length: int  # of its keys
    home: int  # its row of the table, or its first token in a cache that is not paged


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float | torch.Tensor | None = None
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    alibi_slopes: torch.Tensor | None = None
    sinks: torch.Tensor | None = None

    def reach(self, positions: Sequence[int], length: int) -> range:
        """From the first to the last key that the queries at `positions` see."""
        window = self.window or 2**62
        return range(max(min(positions) - window + 1, 0), min(max(positions) + (1 if self.causal else window), length))


def oracle(
    q: torch.Tensor, cache: hal.KVCache, batch: hal.Batch, rows: Sequence[int] | None = None, **named: Any
) -> Answer:
    """The answer for `rows` of `q`, or for all. The tensors may be on any device: only what is needed is copied."""
    options = Options(**named)
    rows = range(len(q)) if rows is None else rows
    heads, kv_heads = q.shape[1], cache.k.shape[-2]
    group = heads // kv_heads
    out, out_error = torch.zeros(2, len(rows), heads, cache.v.shape[-1], dtype=torch.float64)
    lse, lse_error = torch.zeros(2, len(rows), heads, dtype=torch.float64)
    lse.fill_(-math.inf)
    places = {row: place for place, row in enumerate(rows)}

    for span in spans(len(q), cache, batch):
        wanted = [row for row in span.queries if row in places]
        step = max(SCORES_AT_ONCE // (group * max(span.length, 1)), 8)
        for block in (wanted[first : first + step] for first in range(0, len(wanted), step)):
            positions = [span.length - span.queries.stop + row for row in block]
            reach = options.reach(positions, span.length)
            keys = torch.arange(reach.start, max(reach.start, reach.stop))
            distances = keys - torch.tensor(positions)[:, None]
            cells = _cells(cache, batch, span, keys)
            queries, at = _exact(q[block]), [places[row] for row in block]
            for head in range(kv_heads):
                k, v = _read(cache.k, cache.k_scale, cells, head), _read(cache.v, cache.v_scale, cells, head)
                mine = slice(head * group, (head + 1) * group)
                answer = _attend(queries[:, mine], k, v, distances[:, None], options, mine, q.dtype)
                (out[at, mine], out_error[at, mine]), (lse[at, mine], lse_error[at, mine]) = answer
    return Answer(Bounded(out, out_error), Bounded(lse, lse_error))


def spans(tokens: int, cache: hal.KVCache, batch: hal.Batch) -> Iterator[Span]:
    lengths = batch.kv_lens.tolist()
    count = len(lengths)
    starts = [b * tokens // max(count, 1) for b in range(count + 1)]
    starts = starts if batch.q_starts is None else batch.q_starts.tolist()
    homes = batch.kv_starts if batch.page_table is None else batch.table_rows
    for b, home in enumerate(range(count) if homes is None else homes.tolist()[:count]):
        room = len(cache.k) - home if batch.page_table is None else batch.page_table.shape[1] * cache.k.shape[1]
        yield Span(range(min(starts[b], tokens), min(starts[b + 1], tokens)), max(min(lengths[b], room), 0), home)


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    distances: torch.Tensor,
    options: Options,
    heads: slice,
    dtype: torch.dtype,
) -> Answer:
    """`q [queries, group, Dk]` on `k` and `v [keys, D]`. `distances [queries, 1, keys]` is `j - p`."""
    scale = q.shape[-1] ** -0.5 if options.scale is None else float(options.scale)
    scores, sizes, capped = scale * q @ k.T, abs(scale) * q.abs() @ k.abs().T, None
    if options.softcap:
        scores = capped = options.softcap * torch.tanh(scores / options.softcap)
        sizes = sizes + options.softcap
    if options.alibi_slopes is not None:
        bias = _exact(options.alibi_slopes)[heads, None] * distances
        scores, sizes = scores + bias, sizes + bias.abs()
    if options.causal:
        scores = scores.masked_fill(distances > 0, -math.inf)
    if options.window:
        scores = scores.masked_fill(distances.abs() >= min(options.window, 2**62), -math.inf)
    errors = bounds.score_error(sizes, capped, q.shape[-1], dtype)

    # The sink is one more key, whose value is zero. Without one, its score is -inf.
    sink = torch.full((*q.shape[:2], 1), -math.inf, dtype=torch.float64)
    if options.sinks is not None:
        sink[:] = _exact(options.sinks)[heads, None]
    scores, v = torch.cat([scores, sink], -1), torch.cat([v, v.new_zeros(1, v.shape[1])])
    errors = torch.cat([errors, bounds.score_error(sink.abs().nan_to_num(posinf=0), None, 1, dtype)], -1)

    lse = scores.logsumexp(-1)
    weights = (scores - lse.nan_to_num(neginf=0)[..., None]).exp()
    out = weights @ v
    out_error, lse_error = bounds.result_errors(weights, errors, v, out, lse, dtype)
    return Answer(Bounded(out, out_error), Bounded(lse, lse_error))


def _cells(cache: hal.KVCache, batch: hal.Batch, span: Span, keys: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The indices into the cache of the keys at those positions."""
    keys = keys.to(cache.k.device)
    if batch.page_table is None:
        return (span.home + keys,)
    if not len(keys):  # an empty sequence's row need not exist
        return keys, keys
    page_size = cache.k.shape[1]
    return batch.page_table[span.home][keys // page_size].long(), keys % page_size


def _read(
    pool: torch.Tensor, scale: float | torch.Tensor | None, cells: tuple[torch.Tensor, ...], head: int
) -> torch.Tensor:
    pool = pool.detach()[..., head, :]
    if scale is None:
        return _exact(pool[cells])
    if isinstance(scale, torch.Tensor):
        scale = float(_exact(scale).flatten()[head % scale.numel()])
    return _exact(pool.view(torch.uint8)[cells].view(pool.dtype)) * scale


def _exact(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().double()
