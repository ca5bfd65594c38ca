"""Chains the summaries of a long prompt's pieces, between the two launches of the scan.

A piece takes the state S to `S @ A + B`. The first piece's B is the true state after it. Going down the pieces, a
program replaces a few rows of each B by those of the true state, which the next piece then starts from.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import await_previous_kernel, steps
from hal_cuda.delta.triton_tokens import read_piece


@triton.jit
def summary_tile(
    scratch: tl.tuple, sizes: tl.tuple, local_head: tl.tensor, stretch: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return pointers to the summary of the piece that begins in a stretch. Its rows are B and then A."""
    first = (stretch * sizes.heads + local_head).to(tl.int64) * (sizes.padded_values + WIDTH)
    return tl.multiple_of((scratch.summaries + (first + rows) * WIDTH)[:, None] + tl.arange(0, WIDTH)[None, :], [1, 16])


@triton.jit
def kda_chain(
    schedule: tl.tuple,
    scratch: tl.tuple,
    sizes: tl.tuple,
    grid: tl.tuple,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Chain one tile of rows of one head. Only the programs of second pieces work."""
    await_previous_kernel(OVERLAP)
    rows, piece_head = tl.program_id(0) % grid.tiles * ROWS + tl.arange(0, ROWS), tl.program_id(0) // grid.tiles
    local_head, piece = piece_head % sizes.heads, read_piece(schedule, grid.first + piece_head // sizes.heads)
    if (piece.origin == 1) & (piece.later > 0):  # a later piece's `origin` is its index in its sequence
        second, of_transition = piece.begin // schedule.length, sizes.padded_values + tl.arange(0, WIDTH)
        tile = tl.load(summary_tile(scratch, sizes, local_head, second - 1, rows, WIDTH))
        for stretch in steps(second, second + piece.later):
            pointers = summary_tile(scratch, sizes, local_head, stretch, rows, WIDTH)
            transition = tl.load(summary_tile(scratch, sizes, local_head, stretch, of_transition, WIDTH))
            tile = tl.dot(tile, transition, tl.load(pointers), input_precision=PRECISION)
            tl.store(pointers, tile)
