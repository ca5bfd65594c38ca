"""The host's side of any kernel that writes a window of the indexer's scores."""

import abc
import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import torch

import hal
from hal_cuda import platform
from hal_cuda.common.arguments import leaves
from hal_cuda.common.sequences import UNBOUNDED, batch_sizes
from hal_cuda.compile import driver
from hal_cuda.compile.binding import Binder, data_ptr
from hal_cuda.indexer.params import WINDOW, Call, describe

Submit: TypeAlias = Callable[[int, list[int], int], None]
"""Launches on a stream, with the values of a call and its window, which has that many rows."""


class Fill(Protocol):
    def __call__(
        self, call: Call, out: torch.Tensor, row: int = 0, column: int = 0, ends: int = 0, short: int = 0
    ) -> None:
        """Fill `out` with the scores from that row and column on. `ends` and `short` are as in `Window`."""


class Scorer(abc.ABC):
    """Launches a kernel for the calls of one layout. `scratch` has more variables that each launch supplies."""

    def __init__(self, call: Call, scratch: tuple[Any, ...] = ()) -> None:
        self._inputs, self._gpu = describe(call), platform.gpu(call.device)
        self._binder = Binder(call.device, self._inputs, [variable.name for variable in leaves((WINDOW, scratch), [])])
        self._runtime = driver.runtime(call.device.type)

    def plan(self, call: Call) -> Fill:
        """Return the function that scores for the calls of these sizes."""
        sizes = batch_sizes(call, most_keys=call.batch.max_kv_len)
        for_entries = {"capacity": UNBOUNDED, "entries": sizes.capacity} if call.batch.ratio > 1 else {}
        return functools.partial(self._fill, self._plan_launch(call, sizes._asdict() | for_entries))

    def plan_scores(self, first: hal.IndexerScoresCall) -> Callable[[hal.IndexerScoresCall], None]:
        """The planner of `indexer_scores`."""
        fill = self.plan(first)
        return lambda call: fill(call, call.out)

    @abc.abstractmethod
    def _plan_launch(self, call: Call, sizes: dict[str, int]) -> Submit: ...

    def _fill(
        self,
        submit: Submit,
        call: Call,
        out: torch.Tensor,
        row: int = 0,
        column: int = 0,
        ends: int = 0,
        short: int = 0,
    ) -> None:
        index, (rows, columns) = self._binder.device.index, out.shape
        if self._runtime.current_device() != index:
            with torch.cuda.device(index):
                return self._fill(submit, call, out, row, column, ends, short)
        window = out.data_ptr(), *out.stride(), row, row + rows, column, min(column + columns, UNBOUNDED), ends, short
        values = [*map(data_ptr, self._binder.tensors_of(call)), *window]
        return submit(self._runtime.current_stream(index), values, rows)
