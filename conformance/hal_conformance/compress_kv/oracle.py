"""The oracle of `compress_kv`: one entry at a time, in float64 on the CPU.

A kernel works in fp32, may use a fast exponential in any base, and rounds the result once. So a logit is off as a score
of attention with one term is, which moves its weight by as much of itself. The two sums over n tokens are each off by
`(16 + 2 sqrt(n)) U32` of their terms' magnitudes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hal_conformance.attention.bounds import score_error
from hal_conformance.attention.marks import Marks
from hal_conformance.attention.oracle import exact, stored
from hal_conformance.attention.spans import Span, cells_of, is_ordered, is_stored, spans
from hal_conformance.harness.tolerance import U32, Bounded


def oracle(call: Mapping[str, Any], rows: Sequence[int] | None = None) -> tuple[Bounded, Marks]:
    """Return the result for `rows` of the call with those arguments, or for all, and the marks of all its rows."""
    kv, history, batch, ratio = call["kv"], call["history"], call["batch"], call["ratio"]
    tokens, groups = len(kv), 1 + call["overlap"]
    places = {row: place for place, row in enumerate(range(tokens) if rows is None else rows)}
    out, error = torch.zeros(2, len(places), kv.shape[1] // groups, dtype=torch.float64)
    allowed, required = torch.full((2, tokens), not is_ordered(batch))
    for span in spans(tokens, history, batch):
        own, first = span.among(range(tokens), tokens), span.position(span.queries.start)
        earlier = torch.arange(max((first // ratio + 1 - groups) * ratio, 0), max(first, 0))
        allowed[own] = span.broken or not _is_there(call, span, earlier)
        for row in (row for row in own if span.position(row) >= 0 and (span.position(row) + 1) % ratio == 0):
            positions = torch.arange(max(span.position(row) + 1 - groups * ratio, 0), span.position(row) + 1)
            if not _is_there(call, span, positions[positions < first]):
                required[row] = True
            elif row in places:
                out[places[row]], error[places[row]] = _pool(call, span, positions, first)
    return Bounded(out, error), Marks(allowed, required)


def _is_there(call: Mapping[str, Any], span: Span, positions: torch.Tensor) -> bool:
    is_within = bool((positions < span.clamped_length).all())
    return is_within and bool(is_stored(call["history"], call["batch"], span, positions).all())


def _pool(call: Mapping[str, Any], span: Span, positions: torch.Tensor, first: int) -> Bounded:
    """Return the entry of the tokens at those positions. `first` is the position of the sequence's first new token."""
    history, ratio = call["history"], call["ratio"]
    cells = cells_of(history, call["batch"], span, positions[positions < first])
    rows = (positions[positions >= first] - first + span.queries.start).to(history.device)
    values, gates = (
        torch.cat([stored(old, cells)[:, 0], exact(call[name][rows])])
        for name, old in (("kv", history.k), ("gates", history.v))
    )
    bias = torch.zeros_like(gates) if call["bias"] is None else exact(call["bias"])[positions % ratio]
    if call["overlap"]:
        size = values.shape[1] // 2
        values, gates, bias = (torch.cat([x[:-ratio, :size], x[-ratio:, size:]]) for x in (values, gates, bias))
    weights = (gates + bias).softmax(0)
    out = (weights * values).sum(0)
    sizes = (gates.abs() + bias.abs()).nan_to_num(posinf=0)
    moved = weights * (score_error(sizes, None, 1, torch.float32) + (16 + 2 * len(values) ** 0.5) * U32)
    error = (moved * values.abs()).sum(0) + moved.sum(0) * out.abs()
    return Bounded(out, error).rounded(call["kv"].dtype)
