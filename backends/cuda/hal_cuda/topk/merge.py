"""The two kernels of `merge_topk`, each a single launch.

`cute` (`cute/merge.py`) shares its selection with `persistent`, and `triton` (`triton_merge.py`) with `per_row`.
"""

from collections.abc import Callable

import hal
from hal_cuda.common.arguments import Int32, divisor
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.compile import launch
from hal_cuda.compile.specialization import Specialization
from hal_cuda.topk import per_row, persistent
from hal_cuda.topk.cute.launch import specialize_merge


@hal.kernel(
    "merge_topk",
    backend="cuda",
    name="cute",
    preference=hal.Preference.TUNED,
    options=("order",),
    requires=persistent.requires,
    specializes=True,
    graph_safe=True,
    batch_invariant=True,
)
def merge_topk(call: hal.MergeTopkCall) -> Callable[[hal.MergeTopkCall], None]:
    return specialize_merge(call)


def _arguments(call: hal.MergeTopkCall) -> tuple[object, ...]:
    candidates, out = call.candidates, call.out
    ranks, _, count, _ = candidates.shape
    sizes = Int32(ranks * count), divisor(count)
    return candidates, candidates.stride(), *sizes, out, out.stride(), Int32(call.k), Int32(call.order == "index")


def specialization(call: hal.MergeTopkCall) -> Specialization:
    from hal_cuda.topk.triton_merge import merge_rows

    return Specialization.of(merge_rows, _arguments(call), per_row.SEARCH, per_row.WARPS)


@triton_kernel("merge_topk", options=("order",))
def triton_merge_topk(call: hal.MergeTopkCall) -> Callable[[hal.MergeTopkCall], None]:
    run, grid = launch.launcher(specialization(call), call.device), (len(call.out), 1, 1)
    return lambda call: run(grid, *_arguments(call))
