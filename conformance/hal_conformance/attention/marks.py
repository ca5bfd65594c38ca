"""Which rows of an attention result may or must be marked: filled with NaN, as their sequence breaks a bound."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

import hal
from hal_conformance.attention import sharding
from hal_conformance.attention.oracle import Answer, Options
from hal_conformance.attention.spans import Cache, Span, is_ordered, is_stored, spans
from hal_conformance.harness.tolerance import Bounded
from hal_conformance.harness.violation import Violation


class Marks(NamedTuple):
    """For each query row, whether it may be NaN and whether it must be. Both are bool `[T]`."""

    allowed: torch.Tensor
    required: torch.Tensor


def marks_of(tokens: int, cache: Cache, batch: hal.Batch, options: Options, decode: bool) -> Marks:
    """Return the marks of a call with that many queries."""
    allowed, required = torch.full((2, tokens), not is_ordered(batch))
    for span in spans(tokens, cache, batch, decode):
        rows = span.among(range(tokens), tokens)
        held = sharding.held(batch.shard, span.clamped_length if rows else 0)
        lost = held[~is_stored(cache, batch, span, torch.arange(len(held)))]
        if len(lost) or span.clamped_length < span.length:
            required[rows] = torch.tensor([_misses_a_key(batch, options, span, lost, row) for row in rows]).bool()
        allowed[rows] = span.broken or bool(required[rows].any())
        if len(lost) and options.positions is None:  # a kernel may read the keys that only a mask hides
            allowed[rows] |= int(lost[-1]) >= options.visible(span, rows).start
    return Marks(allowed, required)


def compare_rows(
    answer: Answer, marks: Marks, out: torch.Tensor, lse: torch.Tensor | None, rows: Sequence[int]
) -> None:
    """Raise a `Violation` unless each row is within bounds, or is NaN where `marks` allows or requires it.

    `marks` covers the whole call. `answer`, `out` and `lse` hold only its `rows`.
    """
    results = {"out": (answer.out, out)} | ({} if lse is None else {"lse": (answer.lse, lse)})
    kept: slice | torch.Tensor = slice(None)
    if (allowed := marks.allowed[list(rows)]).any():
        is_nan = torch.cat([result.cpu().isnan().flatten(1) for _, result in results.values()], 1).all(1)
        if unmarked := (marks.required[list(rows)] & ~is_nan).nonzero()[:, 0].tolist():
            raise Violation(
                "broken bounds",
                f"expected NaN throughout row {rows[unmarked[0]]}, which sees a key that is not there or has no "
                f"sequence, got numbers ({len(unmarked)} such rows)",
            )
        kept = ~(allowed & is_nan)
    numbers = torch.tensor(rows)[kept].tolist()
    for name, (expected, result) in results.items():
        Bounded(expected.value[kept], expected.error[kept]).compare(name, result.cpu()[kept], numbers)


def _misses_a_key(batch: hal.Batch, options: Options, span: Span, lost: torch.Tensor, row: int) -> bool:
    """Return whether that query sees one of the `lost` positions, or one beyond this rank's capacity."""
    if options.positions is None:
        seen = options.visible(span, [row])
        beyond = sharding.count(batch.shard, seen.stop) > sharding.count(
            batch.shard, max(seen.start, span.clamped_length)
        )
        return beyond or bool(((lost >= seen.start) & (lost < seen.stop) & ~options.masked(span, [row], lost)).any())
    named = options.positions[row].cpu().long()
    unreached = named[(named >= span.clamped_length) & (named < span.length)]
    return bool(sharding.holds(batch.shard, unreached).any() or torch.isin(named, lost).any())
