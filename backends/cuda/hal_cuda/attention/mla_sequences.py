"""The sequences that split-KV gets in absorbed MLA. An extra launch first divides a ragged batch into short runs."""

from typing import Any, NamedTuple

import torch

import hal
from hal_cuda.attention import mla
from hal_cuda.attention.layout import NAN_KEY, SCRATCH, Layout
from hal_cuda.common.arguments import Int32, pointer_to, scratch_vector
from hal_cuda.common.sequences import BatchSizes, batch_sizes
from hal_cuda.compile import launch
from hal_cuda.compile.binding import Binder, Stage

RUN_ROWS = 64  # the tallest tile of an MLA kernel


class Runs(NamedTuple):
    """The scratch buffers that stand in for the batch's tensors."""

    q_starts: torch.Tensor
    kv_lens: torch.Tensor
    table_rows: torch.Tensor


class Prepared(NamedTuple):
    stages: list[Stage]  # what must run before the attention kernel
    sizes: BatchSizes
    sequences: int  # that the split-KV schedule sees
    queries: int  # the most of each


class Whole:
    """Passes a decode's sequences on as they are. In a sparse call each query is a sequence."""

    def __init__(self, call: hal.MLACall) -> None:
        self.layout = Layout(call, mla.describe(call), mla.traits_of(call))

    def plan(self, call: hal.MLACall) -> Prepared:
        sizes = batch_sizes(call, is_decode=call.positions is None)
        if call.positions is None:
            return Prepared([], sizes, sizes.sequences, max(sizes.q_len, 1))
        return Prepared([], sizes, sizes.tokens, 1)


class ShortRuns:
    """Divides a ragged batch. `layout` is the call as the attention kernel then sees it."""

    def __init__(self, call: hal.MLACall) -> None:
        from hal_cuda.attention.short_runs import divide_into_runs

        params, self._queries = mla.describe(call), max(1, RUN_ROWS // call.out.shape[1])
        vectors: dict[str, Any] = {name: scratch_vector(name) for name in Runs._fields}
        binder = Binder(call.device, params, (*SCRATCH, NAN_KEY, *Runs._fields))
        self.layout = Layout(call, params._replace(batch=params.batch._replace(**vectors)), mla.traits_of(call), binder)
        runs = Runs._make(pointer_to(name, torch.int32) for name in Runs._fields)
        arguments = params.batch, runs, Int32(self._queries), Int32(call.causal)
        self._kernel = launch.bind(binder, divide_into_runs, arguments, {"OVERLAP": self.layout.gpu.overlaps_launches})

    def plan(self, call: hal.MLACall) -> Prepared:
        sizes = batch_sizes(call)
        count = sizes.tokens // self._queries + sizes.sequences
        launches = [self._kernel.at((sizes.sequences, 1, 1), sizes._asdict())]
        stage = Stage(launches, dict.fromkeys(Runs._fields, 4 * (count + 1)))
        return Prepared([stage], sizes._replace(sequences=count), count, self._queries)


def preparation(call: hal.MLACall) -> Whole | ShortRuns:
    return ShortRuns(call) if call.ragged else Whole(call)
