"""The host function that the CuTe DSL compiles: it makes the TMA descriptors and launches the kernels."""

import cutlass
from cutlass import Int32, Int64, const_expr, cute

from hal_cuda.attention.sm90 import producer
from hal_cuda.attention.sm90.configs import COMBINE_CTAS_PER_SM
from hal_cuda.attention.sm90.kernel import hal_attention, hal_clear_counter, hal_combine
from hal_cuda.common.arguments import rebuilt
from hal_cuda.common.cute_block import WARPGROUP_THREADS
from hal_cuda.compile.cute_entry import read_arguments


@cute.jit
def launch(key: cutlass.Constexpr, table: Int64, stream: object, x: Int32, y: Int32, z: Int32) -> None:
    scalars = read_arguments(key.types, table)
    arguments = rebuilt(key.types, iter(scalars))
    descriptors = producer.make_tma_descriptors(arguments.params, key.config)
    if const_expr(key.config.persistent) and z > 0:
        hal_clear_counter(arguments.schedule.tiles).launch(
            grid=[1, 1, 1], block=[1, 1, 1], preferred_smem_carveout=-1, use_pdl=True, stream=stream
        )
    hal_attention(key, scalars, descriptors).launch(
        grid=[x, y, 1],
        block=[WARPGROUP_THREADS * (1 + key.config.consumers), 1, 1],
        min_blocks_per_mp=1,
        smem=key.config.memory.end,
        preferred_smem_carveout=-1,  # left unset, the DSL would ask a GPU while compiling
        use_pdl=True,
        stream=stream,
    )
    if const_expr(not key.config.persistent) and z > 0:
        hal_combine(key, scalars).launch(
            grid=[x, y, z],
            block=[WARPGROUP_THREADS, 1, 1],
            min_blocks_per_mp=COMBINE_CTAS_PER_SM,
            preferred_smem_carveout=-1,
            use_pdl=True,
            stream=stream,
        )
