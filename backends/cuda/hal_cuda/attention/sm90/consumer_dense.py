"""The consumer main loop of ordinary attention. Each consumer warpgroup has 64 rows of the tile, with all channels.

A consumer issues the QK GEMM of one block together with the PV GEMM of the block before, and then runs the softmax. Two
consumers ping-pong: barriers make them take turns to issue their GEMMs, so that one's softmax runs beside the other's
WGMMAs. Without the barriers, that overlap would depend on how they happen to start.

Heads of 64 halve the time of a block's GEMMs, but not of its softmax. With two consumers the tensor cores would often
idle, so the persistent schedule uses three, which take turns in the same way. In so tall a tile, a consumer often sees
none of the first or the last block, and skips it.
"""

import cutlass
from cutlass import Int32, Int64, const_expr, cute

from hal_cuda.attention.cute import output, work_tiles
from hal_cuda.attention.cute.numerics import magnitude
from hal_cuda.attention.cute.warpgroups import pass_turn, wait_for_turn
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import WorkTile
from hal_cuda.attention.sm90 import accumulators, barriers, epilogue, masks, mma, softmax
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.common.sm90 import pipeline, wgmma
from hal_cuda.common.sm90.layout import CHUNK, WGMMA_ROWS, Pipeline


def _with_key_scale(p: AttentionParams, kv_head: Int32, config: Sm90Config) -> AttentionParams:
    """Fold the scale of widened keys into that of the scores. Its sign is in the keys already."""
    if not config.scaled:
        return p
    return p._replace(scale=p.scale._replace(number=magnitude(p.scale.number * output.read_scale(p.k_scale, kv_head))))


def _finish_pv(iteration: Int32, config: Sm90Config) -> None:
    wgmma.wait_wgmma()
    pipeline.consumer_release(config.memory.values, iteration)


def _skip(pipe: Pipeline, iteration: Int32) -> None:
    pipeline.consumer_wait(pipe, iteration)
    pipeline.consumer_release(pipe, iteration)


@cute.jit
def _skip_blocks(count: Int32, iteration: Int32, config: Sm90Config) -> Int32:
    for _ in cutlass.range(count, unroll=1):
        _skip(config.memory.keys, iteration)
        _skip(config.memory.values, iteration)
        iteration += 1
    return iteration


@cute.jit
def _skip_turns(count: Int32, consumer: Int32, config: Sm90Config) -> None:
    for _ in cutlass.range(count, unroll=1):
        wait_for_turn(consumer)
        pass_turn(consumer, config.consumers)


@cute.jit
def _run_work_tile(
    params: AttentionParams,
    scratch: Int64,
    carry: Int64,
    consumer: Int32,
    work_index: Int32,
    iteration: Int32,
    config: Sm90Config,
) -> Int32:
    """Run one work tile's main loop and epilogue. Return the next iteration of the K and V pipelines."""
    first_row = consumer * WGMMA_ROWS
    work, queries = work_tiles.fetch(work_index, config), mma.q_operand(first_row, work_index, config)
    p = _with_key_scale(params, work.kv_head, config)
    if const_expr(config.q_in_registers):
        pipeline.consumer_release(config.memory.queries, work_index)
    begin, end = work.block_begin, work.block_end
    if const_expr(config.consumers == 3):
        begin, end = masks.own_blocks(p, work, first_row, config)
        iteration = _skip_blocks(begin - work.block_begin, iteration, config)
    acc = softmax.new_accumulator(wgmma.new_fragment_c(config.value_chunks * CHUNK))
    probs = wgmma.new_fragment_a(config.tile_n)

    first_scores = mma.gemm_qk(queries, pipeline.consumer_wait_operand(config.memory.keys, iteration), config)
    unmasked = masks.unmasked_keys(p, work, first_row)
    wgmma.wait_wgmma()
    pipeline.consumer_release(config.memory.keys, iteration)
    softmax.apply_softcap(p, first_scores)
    masks.mask(p, work_index, first_row, begin, unmasked, first_scores, config)
    softmax.update_with_new_max(p, first_scores, acc, probs, config)

    for block in cutlass.range(begin + 1, end, unroll=1):
        gathered, gathered_before = (masks.may_be_gathered(work, block - back, unmasked, config) for back in (0, 1))
        if const_expr(config.consumers > 1):
            wait_for_turn(consumer)
        scores = mma.gemm_qk(
            queries, pipeline.consumer_wait_operand(config.memory.keys, iteration + 1, gathered), config
        )
        mma.gemm_pv(
            acc.acc_o, probs, pipeline.consumer_wait_operand(config.memory.values, iteration, gathered_before), config
        )
        if const_expr(config.consumers > 1):
            pass_turn(consumer, config.consumers)
        wgmma.wait_wgmma(pending=1)
        pipeline.consumer_release(config.memory.keys, iteration + 1)
        softmax.apply_softcap(p, scores)
        masks.mask(p, work_index, first_row, block, unmasked, scores, config)
        _finish_pv(iteration, config)
        softmax.update(p, scores, acc, probs, config)
        iteration += 1

    if const_expr(not config.q_in_registers):
        pipeline.consumer_release(config.memory.queries, work_index)
    mma.gemm_pv(acc.acc_o, probs, pipeline.consumer_wait_operand(config.memory.values, iteration), config)
    softmax.reduce_row_sum(acc)
    _finish_pv(iteration, config)
    iteration += 1
    if const_expr(config.consumers == 3):  # all consumers must take as many turns
        _skip_turns(work.block_end - work.block_begin - (end - begin), consumer, config)
        iteration = _skip_blocks(work.block_end - end, iteration, config)
    epilogue.run(p, scratch, carry, work_index, epilogue.Origin(first_row, 0), acc, config)
    return iteration


@cute.jit
def _skip_work_tile(work: WorkTile, consumer: Int32, work_index: Int32, iteration: Int32, config: Sm90Config) -> Int32:
    """As a consumer without rows, pass all the barriers of `_run_work_tile`, and issue no GEMM."""
    pipeline.consumer_release(config.memory.queries, work_index)
    _skip(config.memory.keys, iteration)
    for _ in cutlass.range(work.block_begin + 1, work.block_end, unroll=1):
        wait_for_turn(consumer)
        pass_turn(consumer, config.consumers)
        _skip(config.memory.keys, iteration + 1)
        _skip(config.memory.values, iteration)
        iteration += 1
    _skip(config.memory.values, iteration)
    return iteration + 1


@cute.jit
def attend(p: AttentionParams, scratch: Int64, consumer: Int32, config: Sm90Config) -> None:
    """Run work tiles until the producer has no more."""
    work_index, iteration = Int32(0), Int32(0)
    if const_expr(config.consumers > 1):
        pass_turn(consumer, config.consumers, consumer == config.consumers - 1)
    carry = accumulators.new_carry(config)
    while barriers.wait_work_tile(work_index, config):
        work = work_tiles.fetch(work_index, config)
        # With `batch_invariant`, decodes get this tile too, and give rows only to the first consumer.
        if const_expr(config.consumers == 1):  # noqa: SIM114 - only this test is decided while compiling
            iteration = _run_work_tile(p, scratch, carry, consumer, work_index, iteration, config)
        elif (consumer == 0) | (work.first_row + consumer * WGMMA_ROWS < work.q_len * p.group.value):
            iteration = _run_work_tile(p, scratch, carry, consumer, work_index, iteration, config)
        else:
            iteration = _skip_work_tile(work, consumer, work_index, iteration, config)
        work_index += 1
    if const_expr(config.consumers > 1):
        wait_for_turn(consumer, consumer == 0)  # matches the last `pass_turn`, so no arrival is pending at exit
