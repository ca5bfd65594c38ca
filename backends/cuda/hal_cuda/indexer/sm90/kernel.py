"""The indexer's scores as a persistent, warp-specialized kernel, and the host function that launches it.

The epilogue takes two instructions for each product of a head and a key, which is about as long as the WGMMA that made
it. So three consumer warpgroups share an SM, and some sum over their heads while another multiplies. Each has its
own queries of a tile, and all read the keys that one producer warpgroup loads, which spares L2. The few queries of a
decode go to all consumers, which then divide the keys.
"""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from hal_cuda.common import cute_memory as memory
from hal_cuda.common.arguments import rebuilt
from hal_cuda.common.cute_block import WARPGROUP_THREADS, thread
from hal_cuda.common.sm90 import pipeline
from hal_cuda.compile.cute_entry import read_arguments
from hal_cuda.indexer.sm90 import consumer, producer
from hal_cuda.indexer.sm90.config import CONSUMERS, KEY_PIPE, SHARED_BYTES, WORK_PIPE

PRODUCER_REGISTERS, CONSUMER_REGISTERS = 56, 152  # they average the 128 at launch


@cute.kernel
def hal_indexer_scores(config: cutlass.Constexpr, scalars: Any) -> None:
    inputs, window, tiles = rebuilt(config.types, iter(scalars))
    if thread() == 0:
        pipeline.init(KEY_PIPE, CONSUMERS)
        pipeline.init(WORK_PIPE, CONSUMERS)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    role = (memory.uniform(thread()) >> 7) - 1
    if role < 0:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        producer.run(inputs, window, tiles, config)
    else:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        consumer.run(inputs, window, role, config)


@cute.jit
def launch(config: cutlass.Constexpr, table: Int64, stream: object, x: Int32, y: Int32, z: Int32) -> None:
    hal_indexer_scores(config, read_arguments(config.types, table)).launch(
        grid=[x, y, z],
        block=[WARPGROUP_THREADS * (1 + CONSUMERS), 1, 1],
        min_blocks_per_mp=1,
        smem=SHARED_BYTES,
        preferred_smem_carveout=-1,  # left unset, the DSL would ask a GPU while compiling
        use_pdl=True,
        stream=stream,
    )
