"""The consumer main loop with transposed GEMMs: M is a block's keys for S and the channels for O, and N is the rows.

MLA uses it for 16 or 32 rows, which would leave most of a WGMMA's 64 rows empty. On an FP8 cache with one scale, all
tiles of up to 64 rows use it, for the reasons in `fp8`. With two consumers, each has half of the tile's rows, and
neither waits for the other.
"""

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute

from hal_cuda.attention.cute import output, work_tiles
from hal_cuda.attention.cute.masks import is_hidden_by_tree
from hal_cuda.attention.cute.numerics import NEG_INF, magnitude
from hal_cuda.attention.cute.warpgroups import warp_in_warpgroup
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import BEFORE_SEGMENT, WorkTile
from hal_cuda.attention.sm90 import accumulators, barriers, epilogue, fp8, masks, mma, softmax, softmax_transposed
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.attention.sm90.softmax import Accumulator
from hal_cuda.attention.sm90.softmax_transposed import Factors, elements, own_rows
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import lane
from hal_cuda.common.cute_dtypes import pack
from hal_cuda.common.ptx import LOG2_E, where
from hal_cuda.common.sm90 import pipeline
from hal_cuda.common.sm90.layout import CHUNK, CHUNK_BYTES, WGMMA_ROWS


def _mask_block(
    p: AttentionParams, work: WorkTile, block: Int32, scores: cute.Tensor, consumer: Int32, config: Sm90Config
) -> None:
    keys = [key for start in range(0, config.tile_n, WGMMA_ROWS) for key in mma.own_rows(block * config.tile_n + start)]
    for c, row in enumerate(own_rows(consumer, config)):
        low, high = masks.keys_of_row(p, work, row)
        for key, i in zip(keys, elements(scores, c, config), strict=True):
            scores[i] = where((key >= low) & (key < high), scores[i], NEG_INF)
            if p.masks:
                scores[i] = where(is_hidden_by_tree(p, work, row, key), Float32(NEG_INF), scores[i])


def _mask_sparse(iteration: Int32, scores: cute.Tensor, config: Sm90Config) -> None:
    """Mask the sparse keys that are skipped. The flags are in the order of `lookups.own_row`."""
    flags = memory.shared(config.memory.flags + 16 * pipeline.stage(config.memory.keys, iteration) + 4 * (lane() >> 4))
    for h in (0, 1):
        is_there = (memory.load(flags + 8 * h)[0] >> 4 * warp_in_warpgroup() + ((lane() >> 2) & 3)) & 1 != 0
        for i in softmax.elements(scores, h):
            scores[i] = where(is_there, scores[i], NEG_INF)


def _prepare_queries(
    p: AttentionParams, work: WorkTile, queries: Int32, consumer: Int32, config: Sm90Config
) -> Factors:
    """Return what to multiply each row's scores by: for a base-2 exponent, or for the argument of a soft cap's tanh."""
    scale = p.scale.number * (cute.arch.rcp_approx(p.bias.softcap) if p.bias else LOG2_E)
    if config.traits.fp8_q:
        scale = magnitude(scale * output.read_scale(p.k_scale, work.kv_head))
    elif config.stores_fp8:
        return fp8.convert_queries(p, work.kv_head, queries, scale, consumer, config)
    return [scale] * (config.consumer_rows // 4)


def _apply_softcap(p: AttentionParams, scores: cute.Tensor, factors: Factors, config: Sm90Config) -> Factors:
    """Cap the scores if the call has a soft cap. Return the factors that then make them base-2 exponents."""
    if not p.bias:
        return factors
    for c, factor in enumerate(factors):
        for i in elements(scores, c, config):
            scores[i] = cute.math.tanh(scores[i] * factor, fastmath=True)
    return [p.bias.softcap * LOG2_E] * len(factors)


def _compute_scores(queries: Int32, iteration: Int32, config: Sm90Config) -> cute.Tensor:
    pipe = config.memory.keys
    keys = (pipeline.consumer_wait if config.stores_fp8 else pipeline.consumer_wait_operand)(pipe, iteration)
    # `uniform` keeps the compiler from hoisting 36 WGMMA descriptors out of the loop.
    scores = (fp8.gemm_qk if config.stores_fp8 else mma.gemm_qk_transposed)(memory.uniform(queries), keys, config)
    if not config.latent:
        pipeline.consumer_release(pipe, iteration)
    return scores


def _compute_fp8_scores(queries: Int32, iteration: Int32, sign: Float32, config: Sm90Config) -> cute.Tensor:
    """Multiply FP8 queries by a block of latents. `sign` is that of the cache's scale, which `Factors` lack."""
    keys = pipeline.consumer_wait_operand(config.memory.keys, iteration)
    scores = mma.gemm_qk_fp8(memory.uniform(queries), keys, config)
    scores.store(scores.load() * sign)
    return scores


def _accumulate_block(acc: Accumulator, probs: Int32, iteration: Int32, config: Sm90Config) -> None:
    pipe = config.memory.keys if config.latent else config.memory.values
    values = (pipeline.buffer if config.latent else pipeline.consumer_wait)(pipe, iteration)
    (fp8.gemm_pv if config.stores_fp8 else mma.gemm_pv_transposed)(acc.acc_o, probs, values, config)
    pipeline.consumer_release(pipe, iteration)


def _first_channel(config: Sm90Config) -> tuple[Int32, int]:
    """Return this thread's first channel in each chunk of O, and a bound that it is below in all threads."""
    per_quad = 2 if config.stores_fp8 else 1
    return 16 * warp_in_warpgroup() + per_quad * (lane() >> 2), CHUNK - 16 + 8 * per_quad


def _by_channel(acc: Accumulator, c: int, config: Sm90Config) -> list[tuple[int, list[Float32]]]:
    """Return this thread's runs of adjacent channels in one row of O, with their distances from its first channel."""
    values = [acc.acc_o[i] for i in elements(acc.acc_o, c, config)]
    if config.stores_fp8:
        return [(CHUNK * (n // 2), values[n : n + 2]) for n in range(0, len(values), 2)]
    return [(CHUNK * (n // 2) + 8 * (n % 2), [value]) for n, value in enumerate(values)]


def _store_partial(
    p: AttentionParams, scratch: Int64, work: WorkTile, acc: Accumulator, consumer: Int32, config: Sm90Config
) -> None:
    own, bound = _first_channel(config)
    for c, index in enumerate(own_rows(consumer, config)):
        address = output.partial_address(scratch, work.partial_row + index, config)
        is_real = work_tiles.row_of(p, work, index).is_real
        for channel, values in _by_channel(acc, c, config):
            wanted = epilogue.is_inside(is_real, channel, bound, own, config)
            memory.store(address + Int64(4 * own) + 4 * channel, values, wanted)
        memory.store(address + 4 * config.traits.value_width, [acc.row_max[c], acc.row_sum[c]], is_real & (own == 0))


def _store_output(p: AttentionParams, work: WorkTile, acc: Accumulator, consumer: Int32, config: Sm90Config) -> None:
    (own, bound), v_scale = _first_channel(config), output.value_scale(p, work.kv_head, config)
    for c, index in enumerate(own_rows(consumer, config)):
        row = work_tiles.row_of(p, work, index)
        factor = output.finalize_row(p, row, acc.row_max[c], acc.row_sum[c], own == 0) * v_scale
        address = work_tiles.address_of(p.out, row) + Int64(2 * own)
        for channel, values in _by_channel(acc, c, config):
            word = pack(values[0] * factor, values[-1] * factor, config)
            wanted = epilogue.is_inside(row.is_real, channel, bound, own, config)
            if len(values) == 2:
                memory.store(address + 2 * channel, [word], wanted)
            else:
                memory.store_half(address + 2 * channel, word, wanted)


def _layout(acc: Accumulator, config: Sm90Config) -> accumulators.Layout:
    return [elements(acc.acc_o, c, config) for c in range(config.consumer_rows // 4)]


@cute.jit
def _run_work_tile(
    p: AttentionParams,
    scratch: Int64,
    carry: Int64,
    consumer: Int32,
    work_index: Int32,
    iteration: Int32,
    config: Sm90Config,
) -> Int32:
    """Run one work tile's main loop and epilogue. Return the next iteration of the K and V pipelines."""
    work, queries = work_tiles.fetch(work_index, config), pipeline.buffer(config.memory.queries, work_index)
    row_factors, first_row = _prepare_queries(p, work, queries, consumer, config), consumer * config.consumer_rows
    acc = softmax.new_accumulator(mma.new_transposed_fragment(config.value_chunks, config), config.consumer_rows // 4)
    unmasked = masks.unmasked_keys(p, work, first_row)
    if const_expr(config.traits.fp8_q):
        sign = where(output.read_scale(p.k_scale, work.kv_head) < 0, Float32(-1), Float32(1))
    for block in cutlass.range(work.block_begin, work.block_end, unroll=1):
        if const_expr(config.traits.fp8_q):
            scores = _compute_fp8_scores(queries + first_row * CHUNK_BYTES, iteration, sign, config)
        else:
            scores = _compute_scores(queries + first_row * CHUNK_BYTES, iteration, config)
        factors = _apply_softcap(p, scores, row_factors, config)
        if const_expr(config.traits.has_gaps):
            _mask_sparse(iteration, scores, config)
        elif masks.needs_mask(block, unmasked, config):
            _mask_block(p, work, block, scores, consumer, config)
        if softmax_transposed.exceeds_headroom(scores, factors, acc, consumer, config):
            softmax_transposed.raise_row_max(scores, factors, acc, consumer, config)
        probs = softmax_transposed.store_probs(scores, factors, acc, consumer, config)
        _accumulate_block(acc, probs, iteration, config)
        iteration += 1
    pipeline.consumer_release(config.memory.queries, work_index)
    softmax_transposed.reduce_row_sum(acc, consumer, config)
    accumulators.close_segment(
        p, work, work_index, carry, own_rows(consumer, config), acc, _layout(acc, config), config
    )
    if work.flags & BEFORE_SEGMENT == 0:
        if work.partial_row >= 0:
            _store_partial(p, scratch, work, acc, consumer, config)
        else:
            _store_output(p, work, acc, consumer, config)
    epilogue.reconverge_warp()
    return iteration


@cute.jit
def attend(p: AttentionParams, scratch: Int64, consumer: Int32, config: Sm90Config) -> None:
    """Run work tiles until the producer has no more."""
    work_index, iteration = Int32(0), Int32(0)
    carry = accumulators.new_carry(config)
    while barriers.wait_work_tile(work_index, config):
        iteration = _run_work_tile(p, scratch, carry, consumer, work_index, iteration, config)
        work_index += 1
