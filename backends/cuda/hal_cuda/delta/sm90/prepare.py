"""The work of `triton_prepare`, with a warpgroup for each head of each part, and the host function that launches it.

`prepare_gdn` or `prepare_kda` leaves the two triangles in shared memory, and `prepare_triangles` inverts one of them.
"""

from typing import Any

import cutlass
from cutlass import Int32, Int64, const_expr, cute

from hal_cuda.common import cute_memory as memory
from hal_cuda.common.arguments import rebuilt
from hal_cuda.common.cute_block import WARPGROUP_THREADS
from hal_cuda.common.ptx import quotient
from hal_cuda.compile.cute_entry import read_arguments
from hal_cuda.delta.params import Preparation
from hal_cuda.delta.records import RECORD_WORDS, Part
from hal_cuda.delta.sm90 import prepare_gdn, prepare_kda, prepare_triangles, tiles
from hal_cuda.delta.sm90.config import TOKENS, WIDE, WIDTH, Config
from hal_cuda.delta.sm90.prepare_inputs import Work


def _find_work(p: Preparation, config: Config) -> Work:
    """CTAs are ordered by part, and then by head."""
    program = Int32(cute.arch.block_idx()[0])
    number = quotient(program, p.sizes.heads)
    local_head = program - number * p.sizes.heads
    words = memory.load(p.schedule.parts + Int64(number) * (4 * RECORD_WORDS), RECORD_WORDS)
    row, floats = (
        Int64(local_head) * Int64(p.schedule.part_count) + Int64(number),
        4 * TOKENS if config.has_factors else WIDTH,
    )
    part = Part(*map(memory.uniform, words[: len(Part._fields)]))
    return Work(part, local_head, p.sizes.first_head + local_head, p.scratch.decays + row * (4 * floats))


def _copy_out(tile: int, buffer: Int64, p: Preparation, work: Work) -> None:
    first = tiles.scratch_address(buffer, p.sizes, work.local_head, work.part, TOKENS)
    tiles.copy_out(memory.shared(tile), first, 2 * TOKENS, work.part.count)


@cute.kernel
def hal_prepare(config: cutlass.Constexpr, scalars: Any) -> None:
    p = rebuilt(config.types, iter(scalars))
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    work = _find_work(p, config)
    if work.part.count > 0:
        if const_expr(config.has_factors):
            prepare_gdn.store_triangles(p, work, config)
        else:
            prepare_kda.store_triangles(p, work, config)
        _copy_out(prepare_triangles.SCORES, p.scratch.scores, p, work)
        prepare_triangles.solve(config)
        _copy_out(prepare_triangles.SOLVER, p.scratch.solvers, p, work)


@cute.jit
def launch(config: cutlass.Constexpr, table: Int64, stream: object, x: Int32, y: Int32, z: Int32) -> None:
    hal_prepare(config, read_arguments(config.types, table)).launch(
        grid=[x, y, z],
        block=[WARPGROUP_THREADS, 1, 1],
        min_blocks_per_mp=4 if const_expr(config.has_factors) else 2,
        smem=prepare_triangles.LEFT_K + (0 if const_expr(config.has_factors) else WIDE),
        preferred_smem_carveout=-1,  # left unset, the DSL would ask a GPU while compiling
        use_pdl=True,
        stream=stream,
    )
