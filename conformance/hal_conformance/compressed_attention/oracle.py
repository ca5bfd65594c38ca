"""The oracle of compressed attention: plain attention of one query at a time, on the rows that it sees.

Its error bounds are those of `mla_decode`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

import hal
from hal_conformance.attention.marks import Marks, marks_of
from hal_conformance.attention.oracle import Answer, Head, Options, attend_head, exact
from hal_conformance.attention.spans import Span, cells_of, is_ordered, is_stored, spans
from hal_conformance.harness.tolerance import Bounded
from hal_conformance.harness.wrong import changed_batch
from hal_conformance.mla import bounds
from hal_conformance.mla.oracle import parts_of


class Source(NamedTuple):
    """One of a call's two caches, and which of its rows the queries see."""

    cache: hal.MLACache
    batch: hal.Batch
    options: Options

    def rows_seen(self, span: Span, row: int) -> torch.Tensor:
        """Return `[keys, D]` for one query. Keys outside the cache are left out, as `marks` covers their queries."""
        if self.options.positions is None:
            seen = self.options.visible(span, [row])
            keys = torch.arange(min(seen.start, span.clamped_length), min(seen.stop, span.clamped_length))
        else:
            keys = self.options.positions[row]
            keys = keys[(keys >= 0) & (keys < span.clamped_length)]
        keys = keys[is_stored(self.cache, self.batch, span, keys)]
        return torch.cat(parts_of(self.cache, cells_of(self.cache, self.batch, span, keys)), 1)


def oracle(call: Mapping[str, Any], rows: Sequence[int] | None = None) -> Answer:
    """Return the result for `rows` of the call with those arguments, or for all. Tensors may be on any device."""
    q, sources = call["q"], _sources(call)
    places = {row: place for place, row in enumerate(range(len(q)) if rows is None else rows)}
    out, out_error = torch.zeros(2, len(places), *q.shape[1:], dtype=torch.float64)
    lse, lse_error = torch.zeros(2, len(places), q.shape[1], dtype=torch.float64)
    lse.fill_(-math.inf)
    options = Options(call["scale"], causal=False, sinks=call.get("sinks"))
    for sequence in zip(*(spans(len(q), source.cache, source.batch) for source in sources), strict=True):
        for row in sequence[0].among(places, len(q)):
            keys = torch.cat([source.rows_seen(span, row) for source, span in zip(sources, sequence, strict=True)])
            error = bounds.dequantized(keys, q.dtype).error if call["cache"].is_quantized else None
            unmasked, head = torch.zeros(1, 1, len(keys), dtype=torch.bool), Head(keys, keys, error, error)
            answer = attend_head(exact(q[row, None]), head, unmasked.long(), unmasked, options, slice(None), q.dtype)
            at = [places[row]]
            (out[at], out_error[at]), (lse[at], lse_error[at]) = answer
    return Answer(Bounded(out, out_error), Bounded(lse, lse_error))


def marks(call: Mapping[str, Any]) -> Marks:
    """Return which rows may or must be NaN, for either cache, or as the two batches differ."""
    tokens, sources = len(call["q"]), _sources(call)
    each = [marks_of(tokens, *source, decode=False) for source in sources]
    allowed, required = (torch.stack(part).any(0) for part in zip(*each, strict=True))
    if (entries := call.get("compressed_batch")) is not None:
        allowed |= not is_ordered(entries)
        pairs = zip(spans(tokens, *sources[1][:2]), spans(tokens, call["compressed"], entries), strict=False)
        for wanted, given in pairs:
            allowed[wanted.among(range(tokens), tokens)] |= given != wanted
    return Marks(allowed, required)


def _sources(call: Mapping[str, Any]) -> list[Source]:
    """Return the window, and any entries. Those get the lengths of `batch`, and only their visible positions."""
    batch, tokens = call["batch"], len(call["q"])
    window = Source(call["cache"], batch, Options(window=call["window"]))
    if (compressed := call.get("compressed")) is None:
        return [window]
    entries = changed_batch(call["compressed_batch"], kv_lens=batch.kv_lens, q_starts=batch.q_starts, _copies={})
    if (positions := call.get("positions")) is not None:
        last = torch.full((tokens, 1), -1)
        for span in spans(tokens, compressed, entries):
            for row in span.among(range(tokens), tokens):
                last[row] = span.position(row)
        positions = positions.cpu().long().masked_fill(positions.cpu() > last, -1)
    return [window, Source(compressed, entries, Options(positions=positions))]
