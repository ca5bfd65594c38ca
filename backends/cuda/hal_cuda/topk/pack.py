"""The `triton` kernel of `pack_topk`: one gather, in one launch. The device code is in `triton_pack.py`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import hal
from hal_cuda import platform
from hal_cuda.common.arguments import Divisor, Int32, divisor, vector
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.compile import launch
from hal_cuda.compile.specialization import Specialization

# Programs are large, so that only a few pile up on an SM that the previous kernel has left idle.
BLOCK, WARPS = 512, 16


class Layout(NamedTuple):
    """The kernel's arguments that are the same for all calls with one dispatch key."""

    columns: Int32
    k: int
    blocks: Divisor  # programs per row
    first: Int32  # the global position of the shard's first token
    interleave: Divisor  # how many of the shard's tokens are adjacent
    gap: Int32  # how many tokens of other ranks follow each such run
    paired: Int32  # whether a candidate can be stored as 8 aligned bytes


def _layout(call: hal.PackTopkCall) -> Layout:
    shard, k, (row_stride, stride, field_stride) = call.shard, call.indices.shape[1], call.out.stride()
    paired = field_stride == 1 and row_stride % 2 == stride % 2 == call.out.data_ptr() % 8 == 0
    runs = Int32(shard.to_global(0)), divisor(shard.interleave), Int32((shard.world_size - 1) * shard.interleave)
    return Layout(Int32(call.scores.shape[1]), k, divisor(math.ceil(k / BLOCK)), *runs, Int32(paired))


def _arguments(call: hal.PackTopkCall, layout: Layout) -> tuple[object, ...]:
    scores, indices, out = call.scores, call.indices, call.out
    return scores, scores.stride(), indices, indices.stride(), vector(call.starts), out, out.stride(), layout


def specialization(call: hal.PackTopkCall, gpu: platform.Gpu) -> Specialization:
    from hal_cuda.topk.triton_pack import pack_rows

    constants = {"BLOCK": BLOCK, "OVERLAP": gpu.overlaps_launches}
    return Specialization.of(pack_rows, _arguments(call, _layout(call)), constants, WARPS)


@triton_kernel("pack_topk", options=("starts",))
def pack_topk(call: hal.PackTopkCall) -> Callable[[hal.PackTopkCall], None]:
    run, layout = launch.launcher(specialization(call, platform.gpu(call.device)), call.device), _layout(call)
    grid = len(call.indices) * layout.blocks.value, 1, 1
    return lambda call: run(grid, *_arguments(call, layout))
