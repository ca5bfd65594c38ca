"""The scan of `triton_scan` as a warp-specialized kernel, and the host function that launches it.

A producer warpgroup loads each part's tiles into a pipeline. One or two consumer warpgroups each take 64 rows of the
state through the parts. They share nothing but the tiles, so one's WGMMAs run while the other converts its operands.
"""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from hal_cuda.common import cute_memory as memory
from hal_cuda.common.arguments import rebuilt
from hal_cuda.common.cute_block import WARPGROUP_THREADS, thread
from hal_cuda.common.ptx import quotient
from hal_cuda.common.sm90 import pipeline
from hal_cuda.common.sm90.layout import WGMMA_ROWS
from hal_cuda.compile.cute_entry import read_arguments
from hal_cuda.delta.sm90 import scan_consumer, scan_layout, scan_producer, scan_work
from hal_cuda.delta.sm90.config import MOST_CONSUMERS

PRODUCER_REGISTERS, CONSUMER_REGISTERS = 56, 224  # they average the 168 at launch


@cute.kernel
def hal_scan(config: cutlass.Constexpr, scalars: Any) -> None:
    scan = rebuilt(config.types, iter(scalars))
    consumers = quotient(scan.grid.rows, WGMMA_ROWS)
    if thread() == 0:
        pipeline.init(scan_layout.pipe(config), consumers)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    own, role = scan_work.find(scan), (memory.uniform(thread()) >> 7) - 1
    if role < 0:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        scan_producer.run(scan, own, config)
    else:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        if (role < consumers) & (own.piece.begin < own.piece.end):
            scan_consumer.run(scan, own, role, config)


@cute.jit
def launch(config: cutlass.Constexpr, table: Int64, stream: object, x: Int32, y: Int32, z: Int32) -> None:
    hal_scan(config, read_arguments(config.types, table)).launch(
        grid=[x, y, z],
        block=[WARPGROUP_THREADS * (1 + MOST_CONSUMERS), 1, 1],
        min_blocks_per_mp=1,
        smem=scan_layout.shared_bytes(config),
        preferred_smem_carveout=-1,  # left unset, the DSL would ask a GPU while compiling
        use_pdl=True,
        stream=stream,
    )
