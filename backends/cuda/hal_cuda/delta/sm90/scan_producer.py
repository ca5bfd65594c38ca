"""The scan's producer warpgroup. It copies each part's tiles with `cp.async`, with zeros past the part's tokens."""

import cutlass
from cutlass import Int32, Int64, const_expr, cute

from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import thread
from hal_cuda.common.ptx import quotient, where
from hal_cuda.common.sm90 import pipeline
from hal_cuda.common.sm90.layout import CHUNK, CHUNK_BYTES, WGMMA_ROWS
from hal_cuda.delta.params import Scan
from hal_cuda.delta.records import Part
from hal_cuda.delta.sm90 import scan_layout, tiles
from hal_cuda.delta.sm90.config import NARROW, TOKENS, WIDTH, Config
from hal_cuda.delta.sm90.scan_layout import DECAYS, LAST_K, SCORES, SOLVER, K, Q, V
from hal_cuda.delta.sm90.scan_work import Work, read_part


def _copy_vector(target: Int32, source: Int64, count: Int32, offsets: tuple[int, int] = (0, 0)) -> None:
    """Copy 16 bytes if `count` is 16, or write zeros if it is 0."""
    code = f"cp.async.cg.shared.global [{{$r0}} + {offsets[0]}], [{{$r1}} + {offsets[1]}], 16, {{$r2}};"
    cute.arch.inline_ptx(code, read_only_args=[target, source, count])


def _copy_tile(target: Int32, first: Int64, row_bytes: Int64 | int, rows: Int32, channels: int) -> None:
    """Copy `rows` rows that begin at the address `first`, and fill the rest of the tile with zeros."""
    row, vector = thread() >> 3, thread() & 7
    target, source = target + memory.swizzled(row, vector), first + Int64(row) * row_bytes + Int64(16 * vector)
    for start in range(0, TOKENS, tiles.ROWS_AT_ONCE):
        count = where(row + start < rows, Int32(16), 0)
        for chunk in range(channels // CHUNK):
            offsets = chunk * NARROW + start * CHUNK_BYTES, chunk * CHUNK_BYTES
            _copy_vector(target, source + start * row_bytes, count, offsets)


def _copy_scratch(target: Int32, buffer: Int64, scan: Scan, work: Work, part: Part, channels: int) -> None:
    first = tiles.scratch_address(buffer, scan.sizes, work.local_head, part, channels)
    _copy_tile(target, first, 2 * channels, part.count, channels)


def _copy_keys(target: Int32, scan: Scan, work: Work, part: Part, is_query: bool, config: Config) -> None:
    """Copy k or q: raw if there are factors, or else decayed."""
    if config.has_factors:
        array = scan.inputs.q if is_query else scan.inputs.k
        first = tiles.row_address(array, part.first, quotient(work.head, scan.sizes.group))
        _copy_tile(target, first, 2 * array.strides[0], part.count, WIDTH)
    else:
        _copy_scratch(target, scan.scratch.decayed_q if is_query else scan.scratch.decayed_k, scan, work, part, WIDTH)


@cute.jit
def _load_part(scan: Scan, work: Work, number: Int32, part: Part, stage: Int32, config: Config) -> None:
    scratch, v = scan.scratch, scan.inputs.v
    _copy_keys(stage + K, scan, work, part, False, config)
    first = tiles.row_address(v, part.first, work.head) + Int64(2 * where(work.has_values, work.first_row, 0))
    for tile in cutlass.range(quotient(scan.grid.rows, WGMMA_ROWS), unroll=1):
        rows = where(work.has_values, part.count, 0)
        _copy_tile(stage + V + tile * NARROW, first + Int64(tile * CHUNK_BYTES), 2 * v.strides[0], rows, CHUNK)
    _copy_scratch(stage + SOLVER, scratch.solvers, scan, work, part, TOKENS)
    if const_expr(not config.has_factors):
        _copy_scratch(stage + LAST_K, scratch.last_k, scan, work, part, WIDTH)
    if work.writes:
        _copy_keys(stage + Q, scan, work, part, True, config)
        _copy_scratch(stage + SCORES, scratch.scores, scan, work, part, TOKENS)
    decay_bytes = 4 * (4 * TOKENS if const_expr(config.has_factors) else WIDTH)
    if 16 * thread() < decay_bytes:
        decays = (
            scratch.decays + (Int64(work.local_head) * Int64(scan.schedule.part_count) + Int64(number)) * decay_bytes
        )
        _copy_vector(stage + DECAYS + 16 * thread(), decays + Int64(16 * thread()), Int32(16))


@cute.jit
def run(scan: Scan, work: Work, config: Config) -> None:
    """Fill a stage for each part that has tokens."""
    iteration, following = Int32(0), read_part(scan, work, work.piece.begin)
    for number in cutlass.range(work.piece.begin, work.piece.end, unroll=1):
        part = Part(memory.uniform(following.first), memory.uniform(following.count), following.slot)
        following = read_part(scan, work, number + 1)
        if part.count > 0:
            _load_part(scan, work, number, part, pipeline.producer_acquire(scan_layout.pipe(config), iteration), config)
            pipeline.producer_commit_cp_async(scan_layout.pipe(config), iteration)
            iteration += 1
    cute.arch.inline_ptx("cp.async.wait_all;")  # a thread must not exit before its copies land
