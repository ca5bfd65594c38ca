"""The producer's loads for `compressed_attention`, whose work tiles have only about ten KV blocks.

A row's latent and rope part lie apart in the cache, and go side by side into the K tile. The row comes in one of three
ways: as it is if it has 16 bits, from the widened copy of a prompt, or through `fp8_rows`.
"""

from typing import Any

from cutlass import Int32, Int64, const_expr, cute

from hal_cuda.attention.cute.compressed_rows import Found
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.sm90 import copies, fp8_rows, masks
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.attention.sm90.dequantize import Block
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import WARPGROUP_THREADS, thread
from hal_cuda.common.ptx import minimum
from hal_cuda.common.sm90 import pipeline
from hal_cuda.common.sm90.layout import CHUNK_BYTES, chunks


def prefetch_queries(p: AttentionParams, token: Int32, first_head: Int32, config: Sm90Config) -> None:
    """Prefetch a token's Q for a tile of heads into L2, if it is contiguous. One warpgroup calls this."""
    address = p.q.pointer + 2 * (Int64(token) * p.q.token + Int64(first_head) * p.q.head)
    count = 2 * config.traits.key_size * minimum(p.group.value - first_head, config.tile_m)
    wanted = (p.q.head == config.traits.key_size) & (thread() & WARPGROUP_THREADS - 1 == 0)
    memory.run_if(wanted, "cp.async.bulk.prefetch.L2.global [{$r0}], {$r1};", address, count)


def _rope_bytes(config: Sm90Config) -> int:
    return 2 * (config.traits.key_size - config.traits.listed_latent)


def prefetch_row(row: Found, config: Sm90Config) -> None:
    """Prefetch a row into L2 if it is FP8, as the producer has to wait for those to convert them."""
    if config.traits.fp8:
        copies.prefetch_row(row.exponents, 1)
        copies.prefetch_row(row.fp8_latent(), config.traits.listed_latent)
        if _rope_bytes(config):
            copies.prefetch_row(row.rope, _rope_bytes(config))


def _copy_rope(target: Int32, row: Found, policy: Int64, config: Sm90Config) -> None:
    if _rope_bytes(config):
        target += chunks(config.traits.listed_latent) * config.tile_n * CHUNK_BYTES
        copies.copy_cp_async(target, row.rope, config.tile_n, _rope_bytes(config), policy)


@cute.jit
def load_block(
    row: Found, following: Found, in_flight: Block, iteration: Int32, policy: Int64, config: Sm90Config
) -> Block:
    """Acquire the next stage of the K pipeline, and load a block into it. `in_flight` is only for FP8 rows."""
    pipe = config.memory.keys
    next_row: Any = fp8_rows.row_of(following) if const_expr(config.traits.fp8) else None
    target = pipeline.producer_acquire(pipe, iteration)
    masks.flag_keys(row.latent != 0, iteration, config)
    if const_expr(not config.traits.fp8):
        _copy_rope(target, row, policy, config)
        copies.copy_cp_async(target, row.latent, config.tile_n, 2 * config.traits.listed_latent, policy)
        pipeline.producer_commit_cp_async(pipe, iteration)
    elif row.is_widened:
        copies.copy_cp_async(target, row.latent, config.tile_n, 2 * config.traits.key_size, policy)
        pipeline.producer_commit_cp_async(pipe, iteration)
    else:
        _copy_rope(target, row, policy, config)
        pipeline.producer_commit_copies(pipe, iteration)  # before the copies for the next block start
        in_flight = fp8_rows.store(target, in_flight, next_row, policy, config)
        pipeline.producer_commit_stores(pipe, iteration)
    return in_flight
