"""An output that leaves through shared memory, for MLA's two consumers when work tiles are short.

A tile's O is as large as a KV block, and takes about as long to reach L2. So the consumers put it into the buffer of
the tile's last block. The second consumer, which is idle until the next P, sends it off with bulk copies and then
releases the buffer. The first one is meanwhile computing the next tile's S.
"""

from cutlass import Float32, Int32, cute

from hal_cuda.attention.cute import compressed_queries, output, work_tiles
from hal_cuda.attention.cute.numerics import NEG_INF
from hal_cuda.attention.cute.warpgroups import sync_both_consumers, warp_in_warpgroup
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import WorkTile
from hal_cuda.attention.sm90 import mma
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.attention.sm90.softmax import Accumulator
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import lane
from hal_cuda.common.cute_dtypes import pack
from hal_cuda.common.ptx import where
from hal_cuda.common.sm90 import pipeline
from hal_cuda.common.sm90.layout import CHUNK_BYTES

OVERFLOW = 4096  # where the last rows lie in the buffer for P, after the message with the row max and row sum


def sink_address(row: Int32, config: Sm90Config) -> Int32:
    """Return where `prologue` puts a row's sink. All of a CTA's work tiles have the same heads."""
    return memory.shared(config.memory.sinks) + 4 * row


def _row_address(row: Int32, iteration: Int32, config: Sm90Config) -> Int32:
    """Return where a row of O is staged. Rows are padded against bank conflicts, so the last few need other room."""
    stride = config.value_chunks * CHUNK_BYTES + 16
    fitting = config.memory.keys.size // stride
    overflow = memory.shared(config.memory.probs + OVERFLOW - fitting * stride // CHUNK_BYTES * CHUNK_BYTES)
    return where(row < fitting, pipeline.buffer(config.memory.keys, iteration), overflow) + row * stride


def _stage(
    p: AttentionParams, work: WorkTile, channel: int, acc: Accumulator, iteration: Int32, config: Sm90Config
) -> None:
    writes_lse, factors = memory.lane_in_quad() == 0 if channel == 0 else None, []
    is_padding = compressed_queries.is_padding(p, work)
    for half, index in enumerate(mma.own_rows(0)):
        row = work_tiles.row_of(p, work, index)
        sink = where(is_padding, Float32(NEG_INF), memory.load(sink_address(index, config))[0].bitcast(Float32))
        factors.append(output.finalize_row(p, row, acc.row_max[half], acc.row_sum[half], writes_lse, sink))
    address = _row_address(16 * warp_in_warpgroup() + (lane() & 15), iteration, config) + 16 * (lane() >> 4)
    for start in range(0, cute.size(acc.acc_o), 8):
        pairs = [(acc.acc_o[start + 2 * i], acc.acc_o[start + 2 * i + 1], factors[i % 2]) for i in range(4)]
        words = [pack(low * factor, high * factor, config) for low, high, factor in pairs]
        memory.store_fragment(address + 2 * channel + 4 * start, words)
    cute.arch.fence_view_async_shared()


def _send(p: AttentionParams, work: WorkTile, iteration: Int32, config: Sm90Config) -> None:
    """Copy 16 staged rows to the output with each warp, and wait until they have been read."""
    index = 16 * warp_in_warpgroup() + (lane() & 15)
    row, size = work_tiles.row_of(p, work, index), 2 * config.traits.value_size
    copy = f"cp.async.bulk.global.shared::cta.bulk_group [{{$r0}}], [{{$r1}}], {size};"
    memory.run_if(
        row.is_real & (lane() < 16), copy, work_tiles.address_of(p.out, row), _row_address(index, iteration, config)
    )
    cute.arch.inline_ptx("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")


def store(
    p: AttentionParams, work: WorkTile, channel: int, acc: Accumulator, iteration: Int32, config: Sm90Config
) -> None:
    """Write a consumer's part of the output through the KV block `iteration`, which neither consumer still reads."""
    _stage(p, work, channel, acc, iteration, config)
    sync_both_consumers()
    if channel != 0:
        _send(p, work, iteration, config)
    pipeline.consumer_release(config.memory.keys, iteration)
