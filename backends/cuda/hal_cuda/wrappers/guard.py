"""Keeps the contract around a library's attention, with one small launch before it and one after. Neither syncs.

The first stages lengths and pages that are safe to read, whatever the engine's hold. The second writes the rows that
the library leaves undefined: padding, queries without keys, and sequences that break a bound.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

import hal
from hal_cuda.common.arguments import Int32, field, int32, pointer_to
from hal_cuda.common.sequences import Matrix, describe_sequences, matrix
from hal_cuda.compile import launch
from hal_cuda.compile.binding import Binder, Plan, Stage


class Varlen(NamedTuple):
    """The int32 buffers for a library that reads its lengths on the device. `stage_varlen` writes them all."""

    marks: torch.Tensor  # set for each sequence or token that lacks a page
    pages: torch.Tensor  # the page table
    q_starts: torch.Tensor
    q_lens: torch.Tensor  # 0 where the keys are dummies
    kv_lens: torch.Tensor


class Planned(NamedTuple):
    """The same for a library that plans on the host. `stage_planned` writes the first two, and reads the others."""

    marks: torch.Tensor
    pages: torch.Tensor  # those of all sequences, end to end
    page_starts: torch.Tensor
    q_starts: torch.Tensor
    kv_lens: torch.Tensor


class Mode(NamedTuple):
    per_token: Int32  # whether the library takes each token as a sequence of its own
    causal: Int32


class Result(NamedTuple):
    out: int  # the address of contiguous rows
    heads: Int32
    value_size: Int32
    lse: Matrix
    library_lse: torch.Tensor  # [H, T]


class Tensors(NamedTuple):
    """What the two kernels take their addresses from."""

    batch: hal.Batch
    out: torch.Tensor
    lse: torch.Tensor | None
    staged: Varlen | Planned
    library_lse: torch.Tensor


class Guard:
    """Binds the two kernels for all calls of one layout."""

    def __init__(self, call: Any, buffers: type[Varlen | Planned]) -> None:
        from hal_cuda.wrappers.triton_guard import finish_rows, stage_planned, stage_varlen

        batch, mode = describe_sequences(call), Mode(int32("per_token"), Int32(call.causal))
        staged = buffers._make(pointer_to(f"staged.{name}", torch.int32, is_field=True) for name in buffers._fields)
        result = Result(
            out=field(call, "out").address,
            heads=Int32(call.out.shape[1]),
            value_size=Int32(call.out.shape[2]),
            lse=matrix(field(call, "lse")),
            library_lse=pointer_to("library_lse", torch.float32, is_field=True),
        )
        self._binder = binder = Binder(call.device, (batch, staged, result))
        if buffers is Varlen:
            self._stage = launch.bind(binder, stage_varlen, (batch, mode, staged, int32("width")), {})
        else:
            self._stage = launch.bind(binder, stage_planned, (batch, staged), {})
        self._finish = launch.bind(binder, finish_rows, (batch, mode, staged.marks, result), {})

    def plan(self, sequences: int, sizes: Mapping[str, int]) -> Callable[[Any, Any, Callable[[], Any]], None]:
        """Return a function of a call, its buffers, and what runs the library into `out` and returns its LSE or None.

        `sequences` counts the library's. `sizes` has the `BatchSizes`, and the other variables of the two kernels.
        """
        stage = Plan(self._binder, Stage([self._stage.at((sequences, 1, 1), sizes)], {})).run
        finish = Plan(self._binder, Stage([self._finish.at((sizes["tokens"], 1, 1), sizes)], {})).run

        def run(call: Any, staged: Varlen | Planned, attend: Callable[[], torch.Tensor | None]) -> None:
            tensors = Tensors(call.batch, call.out, call.lse, staged, library_lse=staged.marks)
            stage(tensors)
            lse = attend()
            finish(tensors if lse is None else tensors._replace(library_lse=lse))

        return run
