"""A consumer warpgroup. Its WGMMA has 64 keys as rows, and its queries' heads as columns.

A thread holds 32 of the 128 columns. The heads are ordered so that those are all the heads of one or two queries, or
with 64 heads half of a query's. So the sum over the heads needs at most one shuffle.

The sum has the same order as in `triton_tile`, so both kernels give the same bits: a query's heads form four chains of
FMAs, whose results are added in pairs. The code numbers the terms of these sums by query, then by chain, and then by
their place in the chain.
"""

import cutlass
from cutlass import Float8E4M3FN, Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup
from quack.sm90_utils import make_tiled_mma

from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import WARPGROUP_THREADS, lane, thread, warp
from hal_cuda.common.ptx import ceil_div, minimum, quotient, where
from hal_cuda.common.sm90 import pipeline, wgmma
from hal_cuda.common.sm90.layout import WGMMA_ROWS
from hal_cuda.indexer.params import Inputs, Window
from hal_cuda.indexer.sm90.config import (
    BLOCK_BYTES,
    COLUMNS,
    CONSUMERS,
    HEAD_SIZE,
    KEY_PIPE,
    QUERY_BYTES,
    SCALES,
    STAGE_BLOCKS,
    STAGE_KEYS,
    WORK_PIPE,
    Config,
    Work,
)

OWN_TERMS = COLUMNS // 4


def _query_and_head(term: Int32, config: Config) -> tuple[Int32, Int32]:
    chain_length = config.tile_heads // 4
    chain, place = quotient(term, chain_length) & 3, term & (chain_length - 1)
    return quotient(term, config.tile_heads), 8 * (place >> 1) + 2 * chain + (place & 1)


def _sync(consumer: Int32) -> None:
    cute.arch.barrier(barrier_id=1 + consumer, number_of_threads=WARPGROUP_THREADS)


def _load_queries(inputs: Inputs, token: Int32, count: Int32, consumer: Int32, config: Config) -> list[Float32]:
    """Copy `count` queries to shared memory, and return this thread's weights. Both are 0 for padding terms."""
    _sync(consumer)  # the other warps' WGMMAs may still read the queries before
    for start in range(0, COLUMNS, 16):
        column, piece = start + ((thread() >> 3) & 15), thread() & 7
        query, head = _query_and_head(OWN_TERMS * ((column >> 1) & 3) + 2 * (column >> 3) + (column & 1), config)
        is_real = (query < count) & (head < config.heads)
        source = Int64(token + query) * inputs.q.strides[0] + Int64(HEAD_SIZE * head + 16 * piece)
        target = memory.shared(consumer * QUERY_BYTES) + memory.swizzled(column, piece)
        arguments = [target, inputs.q.start + where(is_real, source, 0), where(is_real, Int32(16), 0)]
        cute.arch.inline_ptx("cp.async.cg.shared.global [{$r0}], [{$r1}], 16, {$r2};", read_only_args=arguments)
    weights = []
    for own in range(OWN_TERMS):
        query, head = _query_and_head(OWN_TERMS * memory.lane_in_quad() + own, config)
        address = inputs.weights.start + 4 * (Int64(token + query) * inputs.weights.strides[0] + Int64(head))
        weights.append(memory.load_or(0, (query < count) & (head < config.heads), address)[0].bitcast(Float32))
    cute.arch.inline_ptx("cp.async.wait_all; fence.proxy.async.shared::cta;")
    _sync(consumer)
    return weights


def _multiply(keys: Int32, consumer: Int32) -> cute.Tensor:
    """Return the products of a block of keys and this consumer's heads."""
    mma, products = make_tiled_mma(Float8E4M3FN, "K", "K", COLUMNS), wgmma.new_fragment_c(COLUMNS)
    a = wgmma.operand_a(mma, wgmma.fp8_tile(keys, WGMMA_ROWS, 1, WGMMA_ROWS))
    b = wgmma.operand_b(mma, wgmma.fp8_tile(memory.shared(consumer * QUERY_BYTES), COLUMNS, 1, COLUMNS))
    warpgroup.fence()
    for step in range(HEAD_SIZE // wgmma.FP8_K):
        wgmma.issue(mma, products, a[None, None, step], b[None, None, step], step > 0)
    warpgroup.commit_group()
    wgmma.wait_wgmma()
    return products


def _relu(x: Float32) -> Float32:
    """Keep a NaN, as torch does."""
    return cute.arch.inline_ptx("max.NaN.f32 {$w0}, {$r0}, 0f00000000;", write_only_types=[Float32], read_only_args=[x])


def _fma(a: Float32, b: Float32, c: Float32) -> Float32:
    code = "fma.rn.f32 {$w0}, {$r0}, {$r1}, {$r2};"
    return cute.arch.inline_ptx(code, write_only_types=[Float32], read_only_args=[a, b, c])


def _in_chain_order(terms: range) -> list[int]:
    """Return the even terms and then the odd ones, each again in this order."""
    return [*terms] if len(terms) == 1 else _in_chain_order(terms[::2]) + _in_chain_order(terms[1::2])


def _add_pairs(sums: list[Float32]) -> list[Float32]:
    return [a + b for a, b in zip(sums[::2], sums[1::2], strict=True)]


def _half_scores(products: cute.Tensor, weights: list[Float32], config: Config) -> list[list[Float32]]:
    """Return, for each of this thread's two keys, the sum of each pair of chains: half of a query's score."""
    length = config.tile_heads // 4
    chains = [[Float32(0.0)] * (OWN_TERMS // length) for _ in range(2)]
    for place in _in_chain_order(range(length)):
        for chain, term in enumerate(range(place, OWN_TERMS, length)):
            for row, sums in enumerate(chains):
                sums[chain] = _fma(_relu(products[4 * (term // 2) + 2 * row + term % 2]), weights[term], sums[chain])
    return [_add_pairs(sums) for sums in chains]


def _own_scores(halves: list[list[Float32]]) -> list[tuple[int, int, Float32]]:
    """Return `(query, key, unscaled score)` for each score of this thread. The indices count from `_own_cell`."""
    if len(halves[0]) > 1:
        return [(query, 8 * row, x) for row in range(2) for query, x in enumerate(_add_pairs(halves[row]))]
    (first,), (second,) = halves
    is_odd = (lane() & 1) != 0
    return [(0, 0, where(is_odd, second, first) + cute.arch.shuffle_sync_bfly(where(is_odd, first, second), 1))]


def _own_cell(config: Config) -> tuple[Int32, Int32]:
    """Return the query and the key of this thread's first score. Two threads that share a query take a key each."""
    key = 16 * (warp() & 3) + (lane() >> 2)
    query = quotient(OWN_TERMS * memory.lane_in_quad(), config.tile_heads)
    return query, key + 8 * (lane() & 1) if config.tile_heads > OWN_TERMS else key


def _write(
    scores: list[tuple[int, int, Float32]], scales: Int32, cell: Int64, row_stride: Int64, queries: Int32, keys: Int32
) -> None:
    """Scale and store this thread's scores, of which those for `queries` queries and `keys` keys are wanted."""
    for query, key, score in scores:
        scaled = score * memory.load(scales + 4 * key)[0].bitcast(Float32)
        memory.store(cell + 4 * (query * row_stride + key), [scaled], (query < queries) & (key < keys))


@cute.jit
def _score_tile(inputs: Inputs, window: Window, work: Work, consumer: Int32, iteration: Int32, config: Config) -> Int32:
    """Score this consumer's share of a tile, and return the key pipeline's next iteration.

    If the queries need only some of the consumers, several take the same queries, and divide the blocks of keys.
    """
    needed = ceil_div(work.count, config.consumer_queries)
    sharers, first_block = quotient(Int32(CONSUMERS), needed), quotient(consumer, needed)
    skipped = (consumer - first_block * needed) * config.consumer_queries
    first_block = where(first_block < sharers, first_block, STAGE_BLOCKS)
    weights = _load_queries(inputs, work.token + skipped, work.count - skipped, consumer, config)
    query, key = _own_cell(config)
    row, queries = work.token + skipped + query - window.first_row, work.count - skipped - query
    cells = window.out.start + 4 * (Int64(row) * window.out.strides[0] + Int64(key))
    for start in cutlass.range(work.begin, work.end, STAGE_KEYS, unroll=1):
        stage = pipeline.consumer_wait_operand(KEY_PIPE, iteration)
        block, blocks = first_block, minimum(ceil_div(work.end - start, WGMMA_ROWS), STAGE_BLOCKS)
        while block < blocks:
            products = _multiply(stage + block * BLOCK_BYTES, consumer)
            scores, column = _own_scores(_half_scores(products, weights, config)), start + block * WGMMA_ROWS
            scales, cell = stage + SCALES + 4 * (block * WGMMA_ROWS + key), cells + memory.mul_wide(column, 4)
            _write(scores, scales, cell, window.out.strides[0], queries, work.end - column - key)
            block += sharers
        pipeline.consumer_release(KEY_PIPE, iteration)
        iteration += 1
    return iteration


def _receive(iteration: Int32) -> Work:
    work = Work(*map(memory.uniform, memory.load(pipeline.consumer_wait(WORK_PIPE, iteration), 4)))
    pipeline.consumer_release(WORK_PIPE, iteration)
    return work


@cute.jit
def run(inputs: Inputs, window: Window, consumer: Int32, config: Config) -> None:
    received, iteration, more = Int32(0), Int32(0), Int32(1)
    while more > 0:
        work = _receive(received)
        received, more = received + 1, work.count
        if more > 0:
            iteration = _score_tile(inputs, window, work, consumer, iteration, config)
