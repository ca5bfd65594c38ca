"""A CTA of the scan has a tile of rows of one head's state or summary, and one piece. See `triton_scan`."""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from hal_cuda.common import cute_memory as memory
from hal_cuda.common.ptx import quotient, where
from hal_cuda.delta.params import Scan
from hal_cuda.delta.records import RECORD_WORDS, Part, Piece


class Work(NamedTuple):
    piece: Piece  # without parts if the CTA has nothing to do
    local_head: Int32  # `head - first_head`, which indexes the scratch buffers
    head: Int32
    first_row: Int32
    is_first: Boolean
    has_values: Boolean  # whether its rows are value channels. The later rows of a summary hold the transition A
    writes: Boolean  # outputs and slots
    summarizes: Boolean


def find(scan: Scan) -> Work:
    sizes, grid, program = scan.sizes, scan.grid, Int32(cute.arch.block_idx()[0])
    piece_head = quotient(program, grid.tiles)
    first_row, index = (program - piece_head * grid.tiles) * grid.rows, quotient(piece_head, sizes.heads)
    local_head, number = piece_head - index * sizes.heads, grid.first + index
    words = memory.load(scan.schedule.pieces + Int64(number) * (4 * RECORD_WORDS), RECORD_WORDS)
    piece = Piece(*map(memory.uniform, words))
    is_first, has_values = number < sizes.sequences, first_row < sizes.padded_values
    writes = (is_first & has_values) | (grid.first > 0)
    summarizes = (grid.first == 0) & (piece.later > 0) & (has_values | (number >= sizes.sequences))
    piece = piece._replace(end=where(writes | summarizes, piece.end, piece.begin))
    return Work(piece, local_head, sizes.first_head + local_head, first_row, is_first, has_values, writes, summarizes)


def read_part(scan: Scan, work: Work, number: Int32) -> Part:
    """Start the load of a part's record. One past the piece is empty."""
    address = scan.schedule.parts + Int64(number) * (4 * RECORD_WORDS)
    return Part(*memory.load_or(0, number < work.piece.end, address, RECORD_WORDS)[: len(Part._fields)])
