"""The consumers' WGMMAs. `gemm_qk` and `gemm_pv` only issue theirs, and `wait_wgmma` waits for them."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cutlass import Float8E4M3FN, Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup
from quack.sm90_utils import make_tiled_mma

from hal_cuda.attention.cute.warpgroups import warp_in_warpgroup
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import lane
from hal_cuda.common.cute_dtypes import element
from hal_cuda.common.sm90 import pipeline
from hal_cuda.common.sm90.layout import CHUNK, CHUNK_BYTES, WGMMA_ROWS
from hal_cuda.common.sm90.wgmma import (
    FP8_K,
    WGMMA_K,
    fp8_tile,
    from_registers,
    issue,
    new_fragment_a,
    new_fragment_c,
    operand_a,
    operand_b,
    tile,
    transposed,
    wait_wgmma,
)

STEPS = CHUNK // WGMMA_K


def own_rows(first: Int32 | int) -> tuple[Int32, Int32]:
    """Return the two rows of the tile that this thread has in its warpgroup's accumulators."""
    row = first + 16 * warp_in_warpgroup() + (lane() >> 2)
    return row, row + 8


def _by_channels(values: Int32, chunks: int, config: Sm90Config) -> cute.Tensor:
    """Return a block of V as `[channels, keys]`."""
    return transposed(tile(values, config.tile_n, chunks, config))


def q_operand(first_row: Int32 | int, work_index: Int32, config: Sm90Config) -> cute.Tensor:
    """Return a consumer's rows of Q: loaded into registers if `q_in_registers`, or else in shared memory."""
    start = pipeline.buffer(config.memory.queries, work_index) + first_row * CHUNK_BYTES
    if not config.q_in_registers:
        return tile(start, WGMMA_ROWS, config.key_chunks, config, config.tile_m)
    held, row = new_fragment_a(config.key_chunks * CHUNK), 16 * warp_in_warpgroup() + (lane() & 15)
    for step in range(config.key_chunks * STEPS):
        piece = memory.swizzled(row, 2 * (step % STEPS) + (lane() >> 4))
        for i, word in enumerate(memory.load_fragment(start + step // STEPS * config.tile_m * CHUNK_BYTES + piece)):
            held[4 * step + i] = word
    return held


def gemm_qk(queries: cute.Tensor, keys: Int32, config: Sm90Config) -> cute.Tensor:
    """Issue `S = Q @ K.T`, and return S."""
    mma = make_tiled_mma(element(config), "K", "K", config.tile_n, "RS" if config.q_in_registers else "SS")
    scores = new_fragment_c(config.tile_n)
    b = operand_b(mma, tile(keys, config.tile_n, config.key_chunks, config))
    warpgroup.fence()
    for step in range(config.key_chunks * STEPS):
        a = (
            from_registers(queries, step, config)
            if config.q_in_registers
            else operand_a(mma, queries)[None, None, step]
        )
        issue(mma, scores, a, b[None, None, step], step > 0)
    warpgroup.commit_group()
    return scores


def gemm_pv(acc_o: cute.Tensor, probs: cute.Tensor, values: Int32, config: Sm90Config) -> None:
    """Issue `acc_o += P @ V`."""
    columns = 2 * cute.size(acc_o)
    mma = make_tiled_mma(element(config), "K", "MN", columns, "RS")
    b = operand_b(mma, _by_channels(values, columns // CHUNK, config))
    warpgroup.fence()
    for step in range(config.tile_n // WGMMA_K):
        issue(mma, acc_o, from_registers(probs, step, config), b[None, None, step], True)
    warpgroup.commit_group()


def new_transposed_fragment(chunks: int, config: Sm90Config) -> cute.Tensor:
    return cute.make_rmem_tensor(((2, 2, config.consumer_rows // 8), chunks, 1), Float32)


def gemm_qk_transposed(queries: Int32, keys: Int32, config: Sm90Config) -> cute.Tensor:
    """Compute `K @ Q.T`, wait for it, and return it.

    WGMMAs this narrow would stall on one accumulator, so they alternate among several.
    """
    mma = make_tiled_mma(element(config), "K", "K", config.tile_m)
    partials = [new_transposed_fragment(1, config) for _ in range(STEPS)]
    a = operand_a(mma, tile(keys, config.tile_n, config.key_chunks, config))
    b = operand_b(mma, tile(queries, config.tile_m, config.key_chunks, config))
    warpgroup.fence()
    for step in range(config.key_chunks * STEPS):
        issue(mma, partials[step % STEPS], a[None, None, step], b[None, None, step], step >= STEPS)
    warpgroup.commit_group()
    wait_wgmma()
    scores = new_transposed_fragment(1, config)
    scores.store((partials[0].load() + partials[1].load()) + (partials[2].load() + partials[3].load()))
    return scores


def gemm_qk_fp8(queries: Int32, keys: Int32, config: Sm90Config) -> cute.Tensor:
    """Compute `K @ Q.T` of two FP8 operands, wait for it, and return it.

    FP8 WGMMAs truncate their sums early. So the channels alternate among accumulators, which are added up in fp32.
    """
    mma = make_tiled_mma(Float8E4M3FN, "K", "K", config.consumer_rows)
    key_chunks, rope_chunks = map(config.stored_chunks, sizes := (config.traits.key_size, config.traits.rope_size))
    a = operand_a(mma, fp8_tile(keys, config.tile_n, key_chunks + rope_chunks, config.tile_n))
    b = operand_b(mma, fp8_tile(queries, config.consumer_rows, key_chunks + rope_chunks, config.tile_m))
    starts = 0, key_chunks * CHUNK_BYTES
    steps = [k // FP8_K for at, size in zip(starts, sizes, strict=True) for k in range(at, at + size, FP8_K)]
    scores, *others = partials = [new_transposed_fragment(1, config) for _ in range(64 // config.consumer_rows)]
    warpgroup.fence()
    for i, step in enumerate(steps):
        issue(mma, partials[i % len(partials)], a[None, None, step], b[None, None, step], i >= len(partials))
    warpgroup.commit_group()
    wait_wgmma()
    for other in others:
        scores.store(scores.load() + other.load())
    return scores


def gemm_pv_transposed(acc_o: cute.Tensor, probs: Int32, values: Int32, config: Sm90Config) -> None:
    """Compute `acc_o += V.T @ P.T`, and wait for it."""
    mma = make_tiled_mma(element(config), "MN", "K", config.tile_m)
    a = operand_a(mma, _by_channels(values, config.value_chunks, config))
    b = operand_b(mma, tile(probs, config.tile_m, 1, config))
    warpgroup.fence()
    for step in range(config.tile_n // WGMMA_K):
        issue(mma, acc_o, a[None, None, step], b[None, None, step], True)
    warpgroup.commit_group()
    wait_wgmma()


class Step(NamedTuple):
    """One WGMMA of a transposed GEMM."""

    acc: cute.Tensor
    m: int  # which 64 rows of `acc`
    k: int  # which 16 columns of B
    accumulate: bool


StepPair = tuple[list[Int32], list[Step]]
"""Two WGMMAs, and the four words that were loaded for their A operands."""


def gemm_from_registers(
    pairs: Iterator[StepPair],
    to_fragments: Callable[[list[Int32]], list[Int32]],
    b_start: Int32,
    b_chunks: int,
    config: Sm90Config,
) -> None:
    """Run WGMMAs on a consumer's rows of Q or P, and wait for them. `to_fragments` makes a pair's A operands.

    They go in batches. While one batch runs, the next is converted, and the one after that is loaded.
    """
    operands = config.of_operands
    mma = make_tiled_mma(element(operands), "K", "K", config.consumer_rows, "RS")
    b = operand_b(mma, tile(b_start, config.consumer_rows, b_chunks, operands, config.tile_m))
    batch = list(itertools.islice(pairs, config.wgmma_batch // 2))
    while batch:
        steps, held = [step for _, both in batch for step in both], new_fragment_a(2 * WGMMA_K * len(batch))
        for i, word in enumerate(word for words, _ in batch for word in to_fragments(words)):
            held[i] = word
        batch = list(itertools.islice(pairs, config.wgmma_batch // 2))
        warpgroup.fence()
        for i, step in enumerate(steps):
            acc = cute.make_tensor(step.acc[None, step.m, 0].iterator, ((2, 2, config.consumer_rows // 8), 1, 1))
            issue(mma, acc, from_registers(held, i, operands), b[None, None, step.k], step.accumulate)
        warpgroup.commit_group()
        wait_wgmma(pending=1 if batch else 0)
