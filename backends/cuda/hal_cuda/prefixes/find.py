"""`triton`: `find_prefixes` in three small launches. `triton_find` has the device code."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import hal
from hal_cuda.common.arguments import Int32, Vector, field, int32, int64, pointer_to, vector_of
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.common.sequences import Matrix, matrix
from hal_cuda.compile import launch
from hal_cuda.compile.binding import Binder, Plan, Planner, Stage


class Table(NamedTuple):
    size: Int32  # B
    kv_lens: Vector
    table_rows: Vector
    entries: Matrix
    is_wide: Int32  # whether the entries are int64
    rows: Int32
    width: Int32
    page_size: Int32  # 0 if the caller gave none


class Found(NamedTuple):
    """Scratch memory with an int32 for each sequence."""

    leaders: torch.Tensor  # the first sequence of its group
    common: torch.Tensor  # the pages that it has in common with that one
    sharers: torch.Tensor  # the sequences of its group that have at least as many


@triton_kernel("find_prefixes", any_size=True, batch_invariant=False)
def find_prefixes(call: hal.FindPrefixesCall) -> Planner[hal.FindPrefixesCall]:
    from hal_cuda.prefixes.triton_find import choose_prefixes, compare_with_leaders, count_sharers

    entries = field(call, "batch.page_table")
    table = Table(
        size=int32("sequences"),
        kv_lens=vector_of(field(call, "batch.kv_lens")),
        table_rows=vector_of(field(call, "batch.table_rows")),
        entries=matrix(entries)._replace(row=int64("table_stride")),
        is_wide=Int32(entries.value.itemsize == 8),
        rows=int32("rows"),
        width=int32("width"),
        page_size=Int32(call.page_size or 0),
    )
    found, out = Found._make(pointer_to(name, torch.int32) for name in Found._fields), vector_of(field(call, "out"))
    binder = Binder(call.device, (table, out), Found._fields)
    kernels = [
        launch.bind(binder, compare_with_leaders, (table, found), {}),
        launch.bind(binder, count_sharers, (table, found), {}),
        launch.bind(binder, choose_prefixes, (table, found, out), {}),
    ]

    def plan(call: hal.FindPrefixesCall) -> Callable[[hal.FindPrefixesCall], None]:
        pages = call.batch.page_table
        assert pages is not None
        count, (rows, width) = len(call.batch), pages.shape
        sizes = {"sequences": count, "table_stride": pages.stride(0) * pages.itemsize, "rows": rows, "width": width}
        launches = [kernel.at((count, 1, 1), sizes) for kernel in kernels]
        return Plan(binder, Stage(launches, dict.fromkeys(Found._fields, 4 * count))).run

    return plan
