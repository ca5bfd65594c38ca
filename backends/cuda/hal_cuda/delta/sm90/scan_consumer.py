"""A consumer warpgroup of the scan. It keeps 64 rows of the state S in fp32, and runs five GEMMs for each part.

They are the transposes of `triton_scan`'s formulas, so that the A operand is always in registers: the rows of every
accumulator are channels of v, and its columns are tokens, or for S channels of k.
"""

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute

from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import WARPGROUP_THREADS, lane
from hal_cuda.common.cute_dtypes import unpack
from hal_cuda.common.sm90 import pipeline, wgmma
from hal_cuda.common.sm90.layout import CHUNK_BYTES, WGMMA_ROWS
from hal_cuda.common.sm90.wgmma import WGMMA_K
from hal_cuda.delta.params import Scan
from hal_cuda.delta.records import Part
from hal_cuda.delta.sm90 import scan_layout, tiles
from hal_cuda.delta.sm90 import scan_states as states
from hal_cuda.delta.sm90.config import NARROW, TOKENS, WIDTH, Config
from hal_cuda.delta.sm90.scan_layout import DECAYS, LAST_K, OUTPUTS, SCORES, SOLVER, K, Q, V
from hal_cuda.delta.sm90.scan_work import Work, read_part

OF_K, OF_Q, OF_LAST_K, DECAY = (DECAYS + 4 * TOKENS * index for index in range(4))  # the factors in a stage


def _decay(state: cute.Tensor, stage: Int32, config: Config) -> None:
    if config.has_factors:
        state.store(state.load() * memory.load(stage + DECAY)[0].bitcast(Float32))
    else:
        tiles.scale_columns(state, stage + DECAYS)


def _matrix_rows(tile: Int32, step: int) -> Int32:
    """Return this lane's address for a transposing `ldmatrix` or `stmatrix` of 16 tokens in the warp's 16 channels."""
    token, vector = (lane() & 7) + 8 * (lane() >> 4), 2 * tiles.warp() + ((lane() >> 3) & 1)
    return tile + memory.swizzled(token, vector) + step * WGMMA_K * CHUNK_BYTES


def _subtract_from_values(residuals: cute.Tensor, values: Int32, config: Config) -> None:
    for step in range(TOKENS // WGMMA_K):
        words = memory.load_fragment(_matrix_rows(values, step), transposed=True)
        for i, value in enumerate((half for word in words for half in unpack(word, config)), 8 * step):
            residuals[i] = value - residuals[i]


def _sync(consumer: Int32) -> None:
    cute.arch.barrier(barrier_id=1 + consumer, number_of_threads=WARPGROUP_THREADS)


def _store_outputs(results: cute.Tensor, scan: Scan, work: Work, part: Part, consumer: Int32, config: Config) -> None:
    """Transpose the results through shared memory, so that eight threads store 128 contiguous bytes of a token."""
    tile, words = memory.shared(OUTPUTS) + consumer * NARROW, tiles.rounded(results, config)
    _sync(consumer)  # the last part's outputs have been read
    for step in range(TOKENS // WGMMA_K):
        memory.store_fragment(_matrix_rows(tile, step), [words[4 * step + i] for i in range(4)], transposed=True)
    _sync(consumer)
    first = tiles.row_address(scan.out, part.first, work.head) + Int64(2 * (work.first_row + consumer * WGMMA_ROWS))
    tiles.copy_out(tile, first, 2 * scan.out.strides[0], part.count)


def _advance(state: cute.Tensor, iteration: Int32, consumer: Int32, writes: bool, config: Config) -> cute.Tensor:
    """Take the state through one part, and return the part's outputs if it `writes`."""
    rounded = tiles.rounded(state, config)
    residuals, updates, results = (wgmma.new_fragment_c(TOKENS) for _ in range(3))  # the first begins as `S @ k.T`
    stage = pipeline.consumer_wait_operand(scan_layout.pipe(config), iteration)
    tiles.gemm(residuals, rounded, stage + K, config, transposes_b=True)
    if writes:
        tiles.gemm(results, rounded, stage + Q, config, transposes_b=True)
    _decay(state, stage, config)
    wgmma.wait_wgmma(pending=int(writes))
    if config.has_factors:
        tiles.scale_columns(residuals, stage + OF_K)
    _subtract_from_values(residuals, stage + V + consumer * NARROW, config)
    tiles.gemm(updates, tiles.rounded(residuals, config), stage + SOLVER, config, transposes_b=True)
    if writes and config.has_factors:
        wgmma.wait_wgmma(pending=1)
        tiles.scale_columns(results, stage + OF_Q)
    wgmma.wait_wgmma()
    for_outputs = for_state = tiles.rounded(updates, config) if writes or not config.has_factors else None
    if config.has_factors:
        tiles.scale_columns(updates, stage + OF_LAST_K)
        for_state = tiles.rounded(updates, config)
    if writes:
        tiles.gemm(results, for_outputs, stage + SCORES, config, transposes_b=True, adds=True)
    last_k = stage + (K if config.has_factors else LAST_K)
    tiles.gemm(state, for_state, last_k, config, transposes_b=False, adds=True)
    wgmma.wait_wgmma()
    pipeline.consumer_release(scan_layout.pipe(config), iteration)
    return results


@cute.jit
def _run_piece(
    state: cute.Tensor, scan: Scan, work: Work, consumer: Int32, row: Int32, writes: bool, config: Config
) -> None:
    iteration, following = Int32(0), read_part(scan, work, work.piece.begin)
    for number in cutlass.range(work.piece.begin, work.piece.end, unroll=1):
        part = Part(memory.uniform(following.first), memory.uniform(following.count), memory.uniform(following.slot))
        following = read_part(scan, work, number + 1)
        if part.count > 0:
            results = _advance(state, iteration, consumer, writes, config)
            if const_expr(writes):
                _store_outputs(results, scan, work, part, consumer, config)
            iteration += 1
        if const_expr(writes):  # noqa: SIM102 - only the outer one is decided while compiling
            if part.slot > 0:
                states.store_slot(state, scan, work, part.slot, row, config)
        cute.arch.sync_warp()


@cute.jit
def run(scan: Scan, work: Work, consumer: Int32, config: Config) -> None:
    state, row = wgmma.new_fragment_c(WIDTH), work.first_row + consumer * WGMMA_ROWS + tiles.own_row()
    states.load_initial(state, scan, work, row, config)
    if work.writes:
        _run_piece(state, scan, work, consumer, row, True, config)
    else:
        _run_piece(state, scan, work, consumer, row, False, config)
    if work.summarizes:
        states.store_summary(state, scan, work, row, config)
