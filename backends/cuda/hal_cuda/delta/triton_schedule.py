"""The first kernel of the delta rule's prefill. It writes the `records`, and the rows of padding and broken sequences.

Sequence n owns the part numbers from `first // CHUNK + n * (1 + checkpoints)` on, which is always enough, and needs no
prefix sum to find. At most one later piece begins in each aligned stretch of `length` parts, and it belongs to the
sequence that owns the stretch's first part. So the later pieces are numbered by their stretches.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import await_previous_kernel, narrow, steps
from hal_cuda.common.triton_state_slots import (
    COLUMNS,
    LATER_BOUNDS,
    blank,
    blank_rows,
    clamp,
    load_bounds,
    read_checkpoints,
    read_sequence,
)
from hal_cuda.delta import records
from hal_cuda.delta.triton_tokens import tile_mask, tile_of

BLANK_ROWS, BLANK_CHANNELS = tl.constexpr(8), tl.constexpr(64)  # that are written at a time


@triton.jit
def _first_part(slots: tl.tuple, number: tl.tensor, first_row: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return clamp(first_row, 0, slots.tokens) // CHUNK + number * (1 + slots.columns)


@triton.jit
def _owner(slots: tl.tuple, part: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Return the sequence whose range of part numbers holds `part`.

    Where `cu_seqlens` does not ascend, the result is still a valid sequence number, but may be any.
    """
    number = tl.zeros_like(part)
    for index in steps(1, slots.sequences, LATER_BOUNDS):
        indices, entries = load_bounds(slots.starts, index + tl.arange(0, LATER_BOUNDS), slots)
        number += tl.sum(
            ((indices < slots.sequences) & (_first_part(slots, indices, entries, CHUNK) <= part)).to(tl.int32)
        )
    return number


@triton.jit
def _next_checkpoint(slots: tl.tuple, sequence: tl.tuple, offset: tl.tensor, column: tl.tensor) -> tl.tuple:
    """Return the `(offset, column)` of the first checkpoint after the given one, ordered by offset and then column.

    If there is none, return the sequence's length and `slots.columns`.
    """
    length = sequence.end - sequence.first
    after, least = (offset.to(tl.int64) << 32) + column, (length.to(tl.int64) << 32) + slots.columns
    for start in steps(0, slots.columns, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        offsets, targets = read_checkpoints(slots, sequence.number, length, columns)
        keys = (offsets.to(tl.int64) << 32) + columns
        least = tl.minimum(least, tl.min(tl.where((targets > 0) & (keys > after), keys, least)))
    return (least >> 32).to(tl.int32), least.to(tl.int32)


@triton.jit
def _find_part(slots: tl.tuple, part: tl.tensor, CHUNK: tl.constexpr) -> records.Part:
    """Each chunk has a part for each of its checkpoints, which ends there, and then one for the rest."""
    sequence = read_sequence(slots, _owner(slots, part, CHUNK), False)
    length = sequence.end - sequence.first
    chunk, start = part - _first_part(slots, sequence.number, sequence.first, CHUNK), tl.zeros_like(part)
    offset, column = _next_checkpoint(slots, sequence, start, start)
    while (column < slots.columns) & ((offset - 1) // CHUNK < chunk):  # that checkpoint's part comes before this one
        chunk, start = chunk - 1, offset
        offset, column = _next_checkpoint(slots, sequence, offset, column)
    exists = sequence.runs & (chunk >= 0) & (chunk <= (length - 1) // CHUNK)
    start, stop = tl.maximum(start, chunk * CHUNK), chunk * CHUNK + tl.minimum(length - chunk * CHUNK, CHUNK)
    slot = tl.where(stop == length, sequence.final, 0)
    if (column < slots.columns) & (offset <= stop):
        stop, slot = read_checkpoints(slots, sequence.number, length, column)
    return records.Part(sequence.first + start, tl.where(exists, stop - start, 0), tl.where(exists, slot, 0))


@triton.jit
def _find_piece(
    slots: tl.tuple, sequence: tl.tuple, stretch: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr
) -> records.Piece:
    """Return the sequence's first piece if `stretch` is 0, or else its piece that begins in that stretch."""
    first, parts = (
        _first_part(slots, sequence.number, sequence.first, CHUNK),
        tl.cdiv(sequence.end - sequence.first, CHUNK),
    )
    for start in steps(0, slots.columns, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        parts += tl.sum(
            (read_checkpoints(slots, sequence.number, sequence.end - sequence.first, columns)[1] > 0).to(tl.int32)
        )
    index = tl.where(stretch > 0, stretch - first // length, 0)
    left = tl.where(sequence.runs & ((stretch == 0) | (index > 0)), tl.maximum(parts - index * length, 0), 0)
    begin, origin = first + index * length, tl.where(stretch > 0, index, sequence.origin)
    return records.Piece(begin, begin + tl.minimum(left, length), origin, tl.maximum(left - 1, 0) // length)


@triton.jit
def _store(table: tl.tensor, index: tl.tensor, record: tl.tuple) -> None:
    for field in tl.static_range(len(record)):
        tl.store(table + index.to(tl.int64) * records.RECORD_WORDS + field, record[field])


@triton.jit
def _write_blanks(out: tl.tuple, slots: tl.tuple, sequence: tl.tuple, sizes: tl.tuple, share: tl.tuple) -> None:
    """Write a sequence's `blank_rows` in every n-th head from the i-th on. `share` is `(i, n)`."""
    first, end = blank_rows(slots, sequence)
    for row in steps(first, end, BLANK_ROWS):
        tokens = row + tl.arange(0, BLANK_ROWS)
        values = narrow(blank(sequence, tokens), out.start.dtype.element_ty)[:, None]
        for head in steps(share[0], sizes.heads, share[1]):
            for channel in steps(0, sizes.value_size, BLANK_CHANNELS):
                mask = tile_mask(tokens < end, channel, sizes.value_size, BLANK_CHANNELS, False)
                tl.store(tile_of(out, tokens, head, channel, BLANK_CHANNELS, False), values, mask=mask)


@triton.jit
def kda_schedule(
    out: tl.tuple, slots: tl.tuple, schedule: tl.tuple, sizes: tl.tuple, CHUNK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """The grid has a program for each part, then one for each later piece, and then several for each sequence.

    A sequence's first program records its first piece. All its programs write its rows of padding or NaN, each for
    some of the heads.
    """
    await_previous_kernel(OVERLAP)
    program = tl.program_id(0)
    if program < schedule.part_count:
        _store(schedule.parts, program, _find_part(slots, program, CHUNK))
    else:
        later_pieces = (schedule.part_count - 1) // schedule.length
        stretch, rest = program - schedule.part_count + 1, program - schedule.part_count - later_pieces
        if rest < 0:
            sequence = read_sequence(slots, _owner(slots, stretch * schedule.length, CHUNK), False)
            piece = _find_piece(slots, sequence, stretch, schedule.length, CHUNK)
            _store(schedule.pieces, slots.sequences - 1 + stretch, piece)
        else:
            sequence = read_sequence(slots, rest % slots.sequences, False)
            if rest < slots.sequences:
                _store(schedule.pieces, rest, _find_piece(slots, sequence, rest * 0, schedule.length, CHUNK))
            sharers = (tl.num_programs(0) - schedule.part_count - later_pieces) // slots.sequences
            _write_blanks(out, slots, sequence, sizes, (rest // slots.sequences, sharers))
