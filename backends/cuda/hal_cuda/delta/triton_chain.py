"""Chains the summaries of a long prompt's pieces, between the two launches of `triton_scan`.

A piece takes the state S to `S @ A + B`. The first piece's B is the true state after it. Going down the pieces, a
program replaces a few rows of each B by those of the true state, which the next piece then starts from.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import await_previous_kernel, steps
from hal_cuda.common.triton_state_slots import find_span


@triton.jit
def summary_tile(
    scratch: tl.tuple,
    sizes: tl.tuple,
    place: tl.tensor,
    piece: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return pointers into a piece's summary, whose rows are B and then A. `place` is the head's in its round."""
    first = (piece * sizes.heads + place).to(tl.int64) * (sizes.padded_values + WIDTH)
    return tl.multiple_of((scratch.summaries + (first + rows) * WIDTH)[:, None] + columns[None, :], [1, 16])


@triton.jit
def kda_chain(
    slots: tl.tuple,
    scratch: tl.tuple,
    sizes: tl.tuple,
    pieces: tl.tuple,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SLICE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Chain one tile of rows of one head. Programs are ordered as the scan's, and only those of second pieces work."""
    await_previous_kernel(OVERLAP)
    rows = tl.program_id(0) % pieces.tiles * ROWS + tl.arange(0, ROWS)
    piece_head, columns = tl.program_id(0) // pieces.tiles, tl.arange(0, WIDTH)
    place = piece_head % sizes.heads
    sequence, start, stop = find_span(slots, pieces.first + piece_head // sizes.heads, pieces.length)
    if (start < stop) & (start - sequence.first == pieces.length):
        second = start // pieces.length
        for piece in steps(second, second + (sequence.end - 1 - start) // pieces.length):
            pointers = summary_tile(scratch, sizes, place, piece, rows, columns, WIDTH)
            tile = tl.load(pointers)
            for first in tl.static_range(0, WIDTH, SLICE):
                keys = first + tl.arange(0, SLICE)
                state = tl.load(summary_tile(scratch, sizes, place, piece - 1, rows, keys, WIDTH))
                transition = tl.load(
                    summary_tile(scratch, sizes, place, piece, sizes.padded_values + keys, columns, WIDTH)
                )
                tile = tl.dot(state, transition, tile, input_precision="tf32x3")  # one product would round the state
            tl.store(pointers, tile)
            tl.debug_barrier()  # other threads load these rows for the next piece
