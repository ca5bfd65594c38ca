"""`triton`: `indexer_scores` for any GPU from sm80 on. `triton_scores` and `triton_tile` have the device code."""

import functools
from collections.abc import Iterator

import hal
from hal_cuda.common.arguments import power_of_two
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.compile import launch
from hal_cuda.compile.binding import BoundKernel, Planner
from hal_cuda.indexer import traits
from hal_cuda.indexer.params import WINDOW, Call
from hal_cuda.indexer.scorer import Scorer, Submit

OPTIONS = ("unpaged", "table_rows", "shard", "fp8", "fp8_q", "ratio")
MAX_HEAD_SIZE = 256


class TritonScorer(Scorer):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._kernels: dict[int, tuple[BoundKernel, int]] = {}  # with their programs, by the queries of a sequence

    def _plan_launch(self, call: Call, sizes: dict[str, int]) -> Submit:
        queries = min(power_of_two(-(-sizes["tokens"] // sizes["sequences"])), traits.MAX_TILE_QUERIES)
        if queries not in self._kernels:
            self._kernels[queries] = self._bind(traits.plan(call, self._gpu))
        kernel, programs = self._kernels[queries]
        _, grid, own_sizes = kernel.at((programs, 1, 1), sizes)
        return lambda stream, values, rows: kernel.launch(grid, stream, values, own_sizes)

    def _bind(self, plan: traits.Plan) -> tuple[BoundKernel, int]:
        from triton.language import constexpr

        from hal_cuda.indexer.triton_scores import score_splits

        fields = traits.Traits._make(map(constexpr, plan.traits))  # Triton takes no plain int for a shape
        constants = {"TRAITS": fields, "OVERLAP": self._gpu.overlaps_launches}
        options = {"warps": traits.WARPS, "stages": plan.stages, "registers": plan.registers}
        kernel = launch.bind(self._binder, score_splits, (self._inputs, WINDOW), constants, **options)
        return kernel, plan.resident * self._gpu.multiprocessors


def _declines(call: Call) -> Iterator[str]:
    if call.cache.head_size > MAX_HEAD_SIZE:
        yield f"needs a head size of at most {MAX_HEAD_SIZE}, got {call.cache.head_size}"


declare = functools.partial(triton_kernel, declines=_declines, any_size=True)


@declare("indexer_scores", options=OPTIONS)
def indexer_scores(call: hal.IndexerScoresCall) -> Planner[hal.IndexerScoresCall]:
    return TritonScorer(call).plan_scores
