"""Moves a consumer's 64 rows of the state between its accumulator and a slot or a summary."""

from cutlass import Boolean, Float32, Int32, Int64, cute

from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_dtypes import pack, unpack
from hal_cuda.common.ptx import quotient, where
from hal_cuda.delta.params import Scan
from hal_cuda.delta.sm90.config import WIDTH, Config
from hal_cuda.delta.sm90.scan_work import Work

Rows = tuple[Int64, Int64]
"""The addresses of a thread's first pair of channels in each of its two rows."""


def _pairs(rows: Rows, itemsize: int) -> list[tuple[int, Int64]]:
    """Return each pair of channels that a thread holds: its index in the accumulator, and its address."""
    return [(4 * j + 2 * half, row + 8 * j * itemsize) for j in range(WIDTH // 8) for half, row in enumerate(rows)]


def _rows(first: Int64, row: Int32, stride: Int64 | int, itemsize: int) -> Rows:
    address = first + itemsize * (Int64(row) * stride + Int64(2 * memory.lane_in_quad()))
    return address, address + 8 * itemsize * stride


def _in_slot(scan: Scan, work: Work, slot: Int32, row: Int32, config: Config) -> Rows:
    state, itemsize = scan.state, config.state_itemsize
    first = state.start + itemsize * (Int64(slot) * state.strides[0] + Int64(work.head) * state.strides[1])
    return _rows(first, row, state.strides[2], itemsize)


def _in_summary(scan: Scan, work: Work, row: Int32, back: int) -> Rows:
    """Return the rows in the summary of this piece, or of the one `back` before it."""
    index = (quotient(work.piece.begin, scan.schedule.length) - back) * scan.sizes.heads + work.local_head
    first = scan.scratch.summaries + Int64(index) * Int64(scan.sizes.padded_values + WIDTH) * (4 * WIDTH)
    return _rows(first, row, WIDTH, 4)


def _load(state: cute.Tensor, rows: Rows, itemsize: int, wanted: Boolean, config: Config) -> None:
    for i, address in _pairs(rows, itemsize):
        words = memory.load_or(0, wanted, address, itemsize // 2)
        state[i], state[i + 1] = unpack(words[0], config) if itemsize == 2 else (w.bitcast(Float32) for w in words)


def _store(state: cute.Tensor, rows: Rows, itemsize: int, config: Config) -> None:
    for i, address in _pairs(rows, itemsize):
        memory.store(address, [pack(state[i], state[i + 1], config)] if itemsize == 2 else [state[i], state[i + 1]])


def _set_to_identity(state: cute.Tensor, row: Int32) -> None:
    """Set the state to the rows of the identity from `row` on. Rows before 0 are zeros."""
    diagonal = row - 2 * memory.lane_in_quad()
    for i in range(cute.size(state)):
        state[i] = where(diagonal == 8 * (i // 4) + i % 2 - 8 * (i // 2 % 2), Float32(1), 0)


@cute.jit
def load_initial(state: cute.Tensor, scan: Scan, work: Work, row: Int32, config: Config) -> None:
    """`row` is the first of this thread's two, here and below."""
    if work.is_first:
        origin = work.piece.origin
        _load(state, _in_slot(scan, work, origin, row, config), config.state_itemsize, origin > 0, config)
    elif scan.grid.first > 0:
        _load(state, _in_summary(scan, work, row, 1), 4, Boolean(True), config)
    else:
        _set_to_identity(state, row - scan.sizes.padded_values)


def store_slot(state: cute.Tensor, scan: Scan, work: Work, slot: Int32, row: Int32, config: Config) -> None:
    _store(state, _in_slot(scan, work, slot, row, config), config.state_itemsize, config)


def store_summary(state: cute.Tensor, scan: Scan, work: Work, row: Int32, config: Config) -> None:
    _store(state, _in_summary(scan, work, row, 0), 4, config)
