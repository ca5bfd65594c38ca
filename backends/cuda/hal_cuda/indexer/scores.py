"""`triton`: `indexer_scores` for any GPU from sm80 on. `triton_scores` and `triton_tile` have the device code."""

import functools
from collections.abc import Callable, Iterator

import torch

import hal
from hal_cuda import platform
from hal_cuda.common.arguments import leaves, power_of_two
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.common.sequences import UNBOUNDED, batch_sizes
from hal_cuda.compile import driver, launch
from hal_cuda.compile.binding import Binder, BoundKernel, Launch, Planner, data_ptr
from hal_cuda.indexer import traits
from hal_cuda.indexer.params import WINDOW, Call, describe

OPTIONS = ("unpaged", "table_rows", "shard", "fp8", "fp8_q", "ratio")
MAX_HEAD_SIZE = 256


class Scorer:
    """Launches the kernel for the calls of one layout."""

    def __init__(self, call: Call) -> None:
        self._inputs, self._gpu = describe(call), platform.gpu(call.device)
        self._binder = Binder(call.device, self._inputs, [variable.name for variable in leaves(WINDOW, [])])
        self._runtime = driver.runtime(call.device.type)
        self._kernels: dict[int, tuple[BoundKernel, int]] = {}  # with their programs, by the queries of a sequence

    def plan(self, call: Call) -> Launch:
        sizes = batch_sizes(call, most_keys=call.batch.max_kv_len)
        queries = min(power_of_two(-(-sizes.tokens // sizes.sequences)), traits.MAX_TILE_QUERIES)
        if queries not in self._kernels:
            self._kernels[queries] = self._bind(traits.plan(call, self._gpu))
        kernel, programs = self._kernels[queries]
        for_entries = {"capacity": UNBOUNDED, "entries": sizes.capacity} if call.batch.ratio > 1 else {}
        return kernel.at((programs, 1, 1), sizes._asdict() | for_entries)

    def score(
        self,
        planned: Launch,
        call: Call,
        out: torch.Tensor,
        row: int = 0,
        column: int = 0,
        ends: int = 0,
        short: int = 0,
    ) -> None:
        """Fill `out` with the scores from that row and column on. `ends` and `short` are as in `Window`."""
        index, (rows, columns) = self._binder.device.index, out.shape
        if self._runtime.current_device() != index:
            with torch.cuda.device(index):
                return self.score(planned, call, out, row, column, ends, short)
        window = out.data_ptr(), *out.stride(), row, row + rows, column, min(column + columns, UNBOUNDED), ends, short
        values = [*map(data_ptr, self._binder.tensors_of(call)), *window]
        kernel, grid, sizes = planned
        return kernel.launch(grid, self._runtime.current_stream(index), values, sizes)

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
    scorer = Scorer(call)

    def plan(first: hal.IndexerScoresCall) -> Callable[[hal.IndexerScoresCall], None]:
        planned = scorer.plan(first)
        return lambda call: scorer.score(planned, call, call.out)

    return plan
