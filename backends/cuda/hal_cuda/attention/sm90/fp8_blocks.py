"""The producer of a 128-row tile on an FP8 cache with one scale. It widens K and V for the 16-bit consumers.

Such a tile's consumers are bound by their GEMMs and their softmax, while its producer is mostly idle. So `cp.async`
brings the FP8 bytes of one block of K and one of V into a staging buffer, and the producer converts them into the
pipelines. As in `fp8_rows`, four threads share a row, and a thread reads back only what it has copied itself.

Widening is exact. The consumers apply the cache's scales in fp32, except that the sign of `k_scale` goes into K.
"""

import itertools

import cutlass
import torch
from cutlass import Int32, Int64, cute

from hal_cuda.attention.cute import lookups, output
from hal_cuda.attention.cute.lookups import Cursor
from hal_cuda.attention.cute.schedulers import Progress
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import WorkTile
from hal_cuda.attention.sm90 import copies, fp8, queries
from hal_cuda.attention.sm90.configs import QUAD_ROWS, Sm90Config
from hal_cuda.attention.sm90.dequantize import to_fp32
from hal_cuda.attention.sm90.load_policy import LoadPolicy
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import thread
from hal_cuda.common.ptx import where
from hal_cuda.common.sm90 import pipeline
from hal_cuda.common.sm90.layout import CHUNK, CHUNK_BYTES, chunks

SIGN_BITS = 0x80808080 - (1 << 32)  # of a word's four FP8 values
LOADS_AHEAD = 2  # loads from the staging buffer that are issued early, to hide their latency


def _size(is_value: bool, config: Sm90Config) -> int:
    return config.traits.value_size if is_value else config.traits.key_size


def _slot(is_value: bool, part: int, chunk: int, config: Sm90Config) -> int:
    """Return where a chunk of `QUAD_ROWS` rows is staged. Each thread has 16 bytes of it."""
    return ((is_value * config.key_chunks + chunk) * config.tile_n + part * QUAD_ROWS) * CHUNK


def _own_staging(config: Sm90Config) -> Int32:
    return memory.shared(config.memory.staging) + 16 * thread()


def _stage(p: AttentionParams, head: Int32, cursor: Cursor, is_value: bool, policy: Int64, config: Sm90Config) -> None:
    """Start the copy of a block of K or V, as one `cp.async` group. Unwanted keys become zeros."""
    assert p.v
    address, own = lookups.key_address(p.v if is_value else p.k, head, cursor, 1), 16 * memory.lane_in_quad()
    for part in range(config.tile_n // QUAD_ROWS):
        row = copies.from_quad_owner(address, part)
        count, source = where(row != 0, Int32(16), 0), row + Int64(own)
        for chunk in range(chunks(_size(is_value, config))):
            left, slot = _size(is_value, config) - chunk * CHUNK, _slot(is_value, part, chunk, config)
            wanted = count if left >= CHUNK else where(own < left, count, 0)
            copies.copy_piece(_own_staging(config), slot, source, chunk * CHUNK, wanted, policy)
    cute.arch.cp_async_commit_group()


def _widen(word: Int32, config: Sm90Config) -> list[Int32]:
    """Return four FP8 values as two packed words. In bf16 they are the upper halves of their fp32 bits."""
    if config.dtype == torch.float16:
        return fp8.to_fp16(word)
    bits = [value.bitcast(Int32) for value in to_fp32(word)]
    return [Int32(cute.arch.prmt(bits[i], bits[i + 1], 0x7632)) for i in (0, 2)]


def _convert(is_value: bool, signs: Int32 | int, iteration: Int32, config: Sm90Config) -> None:
    """Widen the staged block into the next stage of the K or V pipeline. Its copies must have landed."""
    pipe = config.memory.values if is_value else config.memory.keys
    pieces = copies.quad_pieces(pipeline.producer_acquire(pipe, iteration))
    places = list(itertools.product(range(config.tile_n // QUAD_ROWS), range(chunks(_size(is_value, config)))))
    loads = (memory.load(_own_staging(config) + _slot(is_value, *place, config), 4) for place in places)
    loaded = list(itertools.islice(loads, LOADS_AHEAD))
    for part, chunk in places:
        loaded += itertools.islice(loads, 1)
        pairs = [pair for word in loaded.pop(0) for pair in _widen(word ^ signs, config)]
        for piece, words in zip(pieces, (pairs[:4], pairs[4:]), strict=True):
            memory.store(piece + (chunk * config.tile_n + part * QUAD_ROWS) * CHUNK_BYTES, words)
    # Plain stores filled the stage, so it takes the commit without `cp.async`. The consumers run the proxy fence.
    pipeline.producer_commit_tma(pipe, iteration)


@cute.jit
def load_segment(
    p: AttentionParams, policy: LoadPolicy, work: WorkTile, progress: Progress, config: Sm90Config
) -> Progress:
    """Load Q, K and V for one segment. V stays one block behind K, so the `cp.async` groups alternate between them."""
    work_index, iteration, head = progress.work_tiles, progress.blocks, work.kv_head
    source, first = lookups.start(p, work, work_index, config)
    cursor = lookups.look_ahead(p, source, first, config)
    ahead = lookups.look_ahead(p, source, cursor, config)
    # Q goes first: its mbarrier waits for every earlier `cp.async` of the thread, so it would wait for K and V too.
    queries.load(p, policy, work, work_index, config)
    cursor = lookups.check_page(p, cursor, work_index, config)
    _stage(p, head, cursor, False, policy.policy, config)
    _stage(p, head, cursor, True, policy.policy, config)
    ahead = lookups.check_page(p, ahead, work_index, config)
    signs = memory.uniform(where(output.read_scale(p.k_scale, head) < 0, Int32(SIGN_BITS), 0))
    for block in cutlass.range(work.block_begin, work.block_end, unroll=1):
        further = lookups.look_ahead(p, source, ahead, config)
        cute.arch.cp_async_wait_group(1)
        _convert(False, signs, iteration, config)
        _stage(p, head, ahead, False, policy.policy, config)  # past the last block, this reads nothing
        further = lookups.check_page(p, further, work_index, config)
        if block == work.block_begin:
            cute.arch.cp_async_commit_group()  # an empty group keeps the count: V's first block is already staged
        else:
            cute.arch.cp_async_wait_group(1)
            _convert(True, 0, iteration - 1, config)
            _stage(p, head, cursor, True, policy.policy, config)
        cursor, ahead, iteration = ahead, further, iteration + 1
    cute.arch.cp_async_wait_group(0)
    _convert(True, 0, iteration - 1, config)
    return Progress(work_index + 1, iteration)
