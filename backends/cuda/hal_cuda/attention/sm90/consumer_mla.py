"""The consumer main loop of MLA. O for 64 rows is too wide for one warpgroup, so two consumers divide its channels.

The first consumer computes a block's S and P, and sends P through shared memory: each thread to the thread with the
same index in the second. Then both run the PV GEMM on their own channels of the same latents. A block is released
before the next is awaited, so that the producer always has a load in flight.
"""

from collections.abc import Sequence

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from hal_cuda.attention.cute import work_tiles
from hal_cuda.attention.cute.warpgroups import sync_both_consumers
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.sm90 import accumulators, barriers, epilogue, masks, mma, softmax
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.attention.sm90.softmax import Accumulator
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import WARPGROUP_THREADS, thread
from hal_cuda.common.sm90 import pipeline, wgmma
from hal_cuda.common.sm90.layout import CHUNK, CHUNK_BYTES


def _message_vectors(count: int, config: Sm90Config) -> list[tuple[Int32, int]]:
    """Return the addresses and sizes of the vectors that hold this thread's `count` words of a message."""
    sizes, own = {start: min(4, count - start) for start in range(0, count, 4)}, thread() & WARPGROUP_THREADS - 1
    return [
        (memory.shared(config.memory.probs + 4 * (start * WARPGROUP_THREADS + own * size)), size)
        for start, size in sizes.items()
    ]


def _send(words: Sequence[cute.Numeric], config: Sm90Config) -> None:
    """Send words to the second consumer. Call `sync_both_consumers` first, so that the last message has been read."""
    for i, (address, size) in enumerate(_message_vectors(len(words), config)):
        memory.store(address, words[4 * i : 4 * i + size])
    sync_both_consumers()


def _receive(count: int, config: Sm90Config) -> list[Int32]:
    sync_both_consumers()  # the buffer is free
    sync_both_consumers()  # the buffer is filled
    return [word for address, size in _message_vectors(count, config) for word in memory.load(address, size)]


def _send_probs(probs: cute.Tensor, rescales: Sequence[Float32], config: Sm90Config) -> None:
    _send([*(probs[i] for i in range(cute.size(probs))), *rescales], config)


def _receive_probs(config: Sm90Config) -> tuple[cute.Tensor, list[Float32]]:
    probs = wgmma.new_fragment_a(config.tile_n)
    words = _receive(cute.size(probs) + 2, config)
    for i, word in enumerate(words[:-2]):
        probs[i] = word
    return probs, [word.bitcast(Float32) for word in words[-2:]]


def _receive_row_stats(acc: Accumulator, config: Sm90Config) -> None:
    acc.row_max[0], acc.row_max[1], acc.row_sum[0], acc.row_sum[1] = (
        word.bitcast(Float32) for word in _receive(4, config)
    )


@cute.jit
def _accumulate_block(
    acc: Accumulator, probs: cute.Tensor, values: Int32, iteration: Int32, is_last: Boolean, config: Sm90Config
) -> None:
    """Run the PV GEMM and release the block. A staged output needs the last block's buffer, and releases it later."""
    mma.gemm_pv(acc.acc_o, probs, values, config)
    wgmma.wait_wgmma()
    if const_expr(not config.stages_output):  # noqa: SIM114 - this one is decided while compiling
        pipeline.consumer_release(config.memory.keys, iteration)
    elif ~is_last:
        pipeline.consumer_release(config.memory.keys, iteration)


@cute.jit
def _softmax(
    p: AttentionParams, scores: cute.Tensor, acc: Accumulator, probs: cute.Tensor, is_first: Boolean, config: Sm90Config
) -> tuple[Float32, Float32]:
    """Do what `softmax.update` does. Tiles of compressed keys are short, so their first block sets the max at once."""
    rescales = Float32(1), Float32(1)
    if const_expr(config.traits.keys != "compressed"):
        rescales = softmax.update(p, scores, acc, probs, config)
    elif is_first:
        softmax.update_with_new_max(p, scores, acc, probs, config)
    else:
        rescales = softmax.update(p, scores, acc, probs, config)
    return rescales


def _first_consumer_chunks(config: Sm90Config) -> int:
    return config.value_chunks // 2


@cute.jit
def _run_first_consumer(
    p: AttentionParams, scratch: Int64, carry: Int64, work_index: Int32, iteration: Int32, config: Sm90Config
) -> Int32:
    """Run a work tile. Send P to the second consumer for each KV block, and the row max and row sum at the end."""
    work, queries = work_tiles.fetch(work_index, config), mma.q_operand(0, work_index, config)
    acc = softmax.new_accumulator(wgmma.new_fragment_c(_first_consumer_chunks(config) * CHUNK))
    unmasked = masks.unmasked_keys(p, work, 0)
    cute.arch.fence_view_async_shared()  # for Q, as in `pipeline.consumer_wait_operand`
    for block in cutlass.range(work.block_begin, work.block_end, unroll=1):
        keys = pipeline.consumer_wait_operand(
            config.memory.keys, iteration, masks.may_be_gathered(work, block, unmasked, config)
        )
        scores, probs = mma.gemm_qk(queries, keys, config), wgmma.new_fragment_a(config.tile_n)
        sync_both_consumers()
        seen = masks.sparse_columns(iteration, config) if const_expr(config.traits.has_gaps) else None
        wgmma.wait_wgmma()
        if block == work.block_end - 1:
            pipeline.consumer_release(config.memory.queries, work_index)
        if const_expr(config.traits.has_gaps):
            masks.mask_sparse(seen, scores, config)
        else:
            masks.mask(p, work_index, 0, block, unmasked, scores, config)
        _send_probs(probs, _softmax(p, scores, acc, probs, block == work.block_begin, config), config)
        _accumulate_block(acc, probs, keys, iteration, block == work.block_end - 1, config)
        iteration += 1
    softmax.reduce_row_sum(acc)
    sync_both_consumers()
    _send([acc.row_max[0], acc.row_max[1], acc.row_sum[0], acc.row_sum[1]], config)
    epilogue.run(p, scratch, carry, work_index, epilogue.Origin(0, 0), acc, config, iteration - 1)
    return iteration


@cute.jit
def _run_second_consumer(
    p: AttentionParams, scratch: Int64, carry: Int64, work_index: Int32, iteration: Int32, config: Sm90Config
) -> Int32:
    """Run the PV GEMMs and the epilogue for the later channels of a work tile, with the first consumer's P."""
    work, first = work_tiles.fetch(work_index, config), _first_consumer_chunks(config)
    pipeline.consumer_release(config.memory.queries, work_index)
    acc = softmax.new_accumulator(wgmma.new_fragment_c((config.value_chunks - first) * CHUNK))
    for block in cutlass.range(work.block_begin, work.block_end, unroll=1):
        keys = pipeline.consumer_wait_operand(config.memory.keys, iteration)
        probs, rescales = _receive_probs(config)
        if cute.arch.vote_any_sync((rescales[0] != 1.0) | (rescales[1] != 1.0)):
            softmax.rescale_rows(acc.acc_o, rescales)
        values = keys + first * config.tile_n * CHUNK_BYTES
        _accumulate_block(acc, probs, values, iteration, block == work.block_end - 1, config)
        iteration += 1
    _receive_row_stats(acc, config)
    epilogue.run(p, scratch, carry, work_index, epilogue.Origin(0, first * CHUNK), acc, config, iteration - 1)
    return iteration


@cute.jit
def attend(p: AttentionParams, scratch: Int64, consumer: Int32, config: Sm90Config) -> None:
    """Run work tiles until the producer has no more."""
    work_index, iteration = Int32(0), Int32(0)
    carry = accumulators.new_carry(config)
    if consumer == 0:
        if const_expr(len(config.registers) == 3):
            cute.arch.setmaxregister_increase(config.registers[1])
        while barriers.wait_work_tile(work_index, config):
            work_index, iteration = (
                work_index + 1,
                _run_first_consumer(p, scratch, carry, work_index, iteration, config),
            )
    else:
        if const_expr(len(config.registers) == 3):
            cute.arch.setmaxregister_increase(config.registers[2])
        while barriers.wait_work_tile(work_index, config):
            work_index, iteration = (
                work_index + 1,
                _run_second_consumer(p, scratch, carry, work_index, iteration, config),
            )
