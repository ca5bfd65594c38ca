"""Device functions for the sequences of `cu_seqlens`, their state slots and their checkpoints.

A kernel cuts each sequence into spans of one length, and a program finds its span without a table. The first N spans
are the first of each sequence. Of all the later ones, at most one starts in each aligned stretch of that many rows, and
it belongs to the sequence that holds the stretch's first row. So they are numbered by their stretches.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hal_cuda.common.arguments import Vector
from hal_cuda.common.triton_language import nan, read_index, steps

EARLY_BOUNDS, LATER_BOUNDS = tl.constexpr(32), tl.constexpr(128)  # entries of `cu_seqlens` that are checked at a time
COLUMNS = tl.constexpr(32)  # checkpoints that are read at a time


class Sequence(NamedTuple):
    number: tl.tensor
    first: tl.tensor  # its rows, clamped to T
    end: tl.tensor
    origin: tl.tensor  # the slot that it starts from, which may be null
    final: tl.tensor
    in_order: tl.tensor
    is_lost: tl.tensor  # whether it is not padding and breaks a bound of its own
    runs: tl.tensor  # whether it is computed: it is neither padding nor broken


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def row_of(table: tl.tuple, row: tl.tensor) -> Vector:
    """Return a row of a `Matrix`."""
    return Vector(table.start + row.to(tl.int64) * table.strides[0], table.strides[1], table.kind)


@triton.jit
def load_bounds(starts: tl.tuple, indices: tl.tensor, sizes: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Return `indices`, clamped to `cu_seqlens`, and the entries of `cu_seqlens` at them."""
    indices = tl.minimum(indices, sizes.sequences)
    return indices, read_index(starts, indices, True, indices)


@triton.jit
def _is_crossed(bounds: tl.tuple, sequence: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Return whether any entry from `load_bounds` is on the wrong side of this sequence's tokens."""
    indices, entries = bounds
    return tl.max(tl.where(indices <= sequence, entries > first, entries < end).to(tl.int32)) != 0


@triton.jit
def is_in_order(
    starts: tl.tuple, early: tl.tuple, sequence: tl.tensor, first: tl.tensor, end: tl.tensor, sizes: tl.tuple
) -> tl.tensor:
    """Compute `RecurrentKDACall.in_order` for one sequence. `early` is `load_bounds` of the first `EARLY_BOUNDS`.

    If `cu_seqlens` decreases anywhere, any other sequence may claim this one's rows, so all entries are read.
    """
    is_crossed = _is_crossed(early, sequence, first, end)
    for index in steps(EARLY_BOUNDS, tl.where(starts.kind == 0, 0, sizes.sequences + 1), LATER_BOUNDS):
        is_crossed |= _is_crossed(load_bounds(starts, index + tl.arange(0, LATER_BOUNDS), sizes), sequence, first, end)
    return ~is_crossed & (first >= 0) & (first <= end) & (end <= sizes.tokens) & ((sequence > 0) | (first == 0))


@triton.jit
def read_checkpoints(
    slots: tl.tuple, number: tl.tensor, length: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets and the slots in those columns of a sequence's checkpoints. One to skip has the slot 0."""
    exists = columns < slots.columns
    offsets = read_index(row_of(slots.offsets, number), columns, exists, 0)
    targets = read_index(row_of(slots.checkpoints, number), columns, exists, 0)
    return offsets, tl.where((offsets >= 1) & (offsets <= length), tl.maximum(targets, 0), 0)


@triton.jit
def read_sequence(slots: tl.tuple, number: tl.tensor, is_broken: tl.tensor) -> Sequence:
    """Apply the contract's rules for padding and broken bounds. `is_broken` adds a bound of the caller's."""
    start = read_index(slots.starts, number, True, number)
    stop = read_index(slots.starts, number + 1, True, number + 1)
    final, origin = read_index(slots.finals, number, True, 0), read_index(slots.origins, number, True, 0)
    early = load_bounds(slots.starts, tl.arange(0, EARLY_BOUNDS), slots)
    first, end = clamp(start, 0, slots.tokens), clamp(stop, 0, slots.tokens)
    largest = tl.maximum(final, origin)
    for column in steps(0, slots.columns, COLUMNS):
        _, targets = read_checkpoints(slots, number, end - first, column + tl.arange(0, COLUMNS))
        largest = tl.maximum(largest, tl.max(targets))
    in_order = is_in_order(slots.starts, early, number, start, stop, slots)
    is_lost = (final > 0) & ((largest >= slots.pool) | is_broken)
    runs = in_order & (final > 0) & ~is_lost & (first < end)
    return Sequence(number, first, end, origin, final, in_order, is_lost, runs)


@triton.jit
def find_span(slots: tl.tuple, span: tl.tensor, length: tl.tensor) -> tuple[Sequence, tl.tensor, tl.tensor]:
    """Return a span's sequence, its first row and its end. It is empty if the span has nothing to compute."""
    number, is_later = span, span >= slots.sequences
    stretch = (span - slots.sequences + 1) * length
    if is_later:
        number = tl.zeros_like(span)
        for index in steps(1, slots.sequences, LATER_BOUNDS):
            indices, entries = load_bounds(slots.starts, index + tl.arange(0, LATER_BOUNDS), slots)
            number += tl.sum(((indices < slots.sequences) & (entries <= stretch)).to(tl.int32))
    sequence = read_sequence(slots, number, False)
    start = tl.where(is_later, stretch + sequence.first % length, sequence.first)
    exists = sequence.runs & (~is_later | (sequence.first < stretch))
    return sequence, start, start + tl.where(exists, clamp(sequence.end - start, 0, length), 0)


@triton.jit
def blank_rows(slots: tl.tuple, sequence: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Return the rows that a sequence fills with `blank`. The first and last also take those before and after them."""
    first = tl.where(sequence.runs, sequence.end, tl.where(sequence.number == 0, 0, sequence.first))
    return first, tl.where(sequence.number == slots.sequences - 1, slots.tokens, sequence.end)


@triton.jit
def blank(sequence: tl.tuple, rows: tl.tensor) -> tl.tensor:
    """Return NaN for those of a sequence's `blank_rows` that break a bound, and 0 for padding."""
    return tl.where(~sequence.in_order | (sequence.is_lost & (rows < sequence.end)), nan(), 0.0)
