"""The first consumer's prologue in `compressed_attention`, which it runs while it waits for its first work tile.

A decode has only a few KV blocks, so much of its time goes to the producer's dependent loads before the first block.
Before the PDL wait, the consumer prefetches what those will read. After it, the consumer loads the sinks and checks
`q_starts`, which would otherwise delay the epilogue or the producer.
"""

import cutlass
from cutlass import Int32, const_expr, cute

from hal_cuda.attention.cute import combine, compressed_queries, output, work_tiles
from hal_cuda.attention.cute.params import SplitKVParams
from hal_cuda.attention.cute.sequences import descends
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.sm90 import compressed_loads, staged_output
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import WARPGROUP_THREADS, thread
from hal_cuda.common.ptx import quotient, where


def _own_thread() -> Int32:
    return thread() & WARPGROUP_THREADS - 1


@cute.jit
def _mark_if_unordered(p: AttentionParams, config: Sm90Config) -> None:
    """Make all work tiles faulty if `q_starts` descends. Where there is a combine kernel, that one checks."""
    batch = compressed_queries.caches_of(p).recent.batch
    for first in cutlass.range(0, where(batch.q_starts.kind != 0, batch.size, 0), WARPGROUP_THREADS, unroll=1):
        work_tiles.report_fault_in_all(descends(batch, first + _own_thread()), config)


@cute.jit
def run(p: AttentionParams, split_kv: SplitKVParams, config: Sm90Config) -> None:
    """The first consumer calls this. The main loop's barriers make its stores visible to the epilogues."""
    first_row = combine.own_head_tile(p, config)[0]
    # This is the CTA's first query if queries are not split, or if they are all equally long.
    split, splits = Int32(cute.arch.block_idx()[1]), Int32(cute.arch.grid_dim()[1])
    token = where(split_kv.rows == 0, split, quotient(split * p.batch.size, splits))
    compressed_queries.prefetch_lookups(p, token, _own_thread())
    compressed_loads.prefetch_queries(p, token, first_row, config)
    cute.arch.griddepcontrol_wait()
    if const_expr(config.stages_output):
        head = first_row + _own_thread()
        sink = output.read_sink(p, head, (head < p.group.value) & (_own_thread() < config.tile_m))
        memory.store(staged_output.sink_address(_own_thread(), config), [sink], _own_thread() < config.tile_m)
    if split_kv.rows == 0:
        _mark_if_unordered(p, config)
