"""The rows of a window of scores: how many columns each needs, where it ends, and the marks for a broken bound.

`params` is a `params.Inputs`, and `window` a `params.Window`.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import divide, nan, steps
from hal_cuda.common.triton_sequences import inspect, keys_before, query_start

FILL_WIDTH = tl.constexpr(128)  # elements per iteration when filling with NaN or with zero ends


@triton.jit
def local_keys(params: tl.tuple, keys: tl.tensor) -> tl.tensor:
    """Return how many keys this rank holds of a row that scores `keys` keys over all ranks.

    With a ratio, `keys` counts tokens, and the result their whole entries.
    """
    keys = keys_before(params.batch.shard, tl.maximum(keys, 0))
    if len(params.entries) > 0:
        keys = divide(keys, params.entries.ratio)
    return keys


@triton.jit
def inspect_sequences(params: tl.tuple, b: tl.tensor) -> tuple[tl.tensor, ...]:
    """Do `inspect`. With a ratio, it is the entries that must fit the table or the cache."""
    first, count, length, table_row, broken = inspect(params.batch, b)
    if len(params.entries) > 0:
        room = params.entries.capacity - tl.where(params.batch.table.address != 0, 0, table_row)
        broken |= (length > 0) & (divide(length, params.entries.ratio) > room)
        length = tl.where(broken, 0, length)
    return first, count, length, table_row, broken


@triton.jit
def needed_columns(params: tl.tuple, window: tl.tuple, keys: tl.tensor) -> tl.tensor:
    """Return how many of the window's columns are needed by a row that scores `keys` keys over all ranks."""
    end = local_keys(params, keys)
    return tl.where(end > window.short, tl.maximum(tl.minimum(end, window.stop_column) - window.first_column, 0), 0)


@triton.jit
def write_ends(window: tl.tuple, rows: tl.tensor, ends: tl.tensor, mask: tl.tensor) -> None:
    cells = (window.ends + 4 * (rows - window.first_row).to(tl.int64)).to(tl.pointer_type(tl.int32))
    tl.store(cells, ends, mask=mask & (window.ends != 0))


@triton.jit
def write_nan(window: tl.tuple, first_row: tl.tensor, stop_row: tl.tensor, start: tl.tensor, stop: tl.tensor) -> None:
    """Write NaN for the scores of the rows `[first_row, stop_row)` in the columns `[start, stop)`."""
    for row in steps(first_row, stop_row):
        for column in steps(start, stop, FILL_WIDTH):
            columns = (column + tl.arange(0, FILL_WIDTH)).to(tl.int64)
            cells = window.out.start + (row - window.first_row).to(tl.int64) * window.out.strides[0]
            tl.store(
                cells + (columns - window.first_column) * window.out.strides[1],
                nan(),
                mask=columns < stop,
            )


@triton.jit
def write_other_rows(params: tl.tuple, window: tl.tuple, in_order: tl.tensor) -> None:
    """With the whole grid, end the padding rows at 0. If `q_starts` is out of order, mark all rows."""
    if window.ends != 0:
        padding = tl.maximum(tl.where(in_order, query_start(params.batch, params.batch.size), 0), window.first_row)
        for row in steps(padding + tl.program_id(0) * FILL_WIDTH, window.stop_row, tl.num_programs(0) * FILL_WIDTH):
            rows = row + tl.arange(0, FILL_WIDTH)
            write_ends(window, rows, tl.zeros_like(rows), rows < window.stop_row)
    elif not in_order:
        for row in steps(window.first_row + tl.program_id(0), window.stop_row, tl.num_programs(0)):
            write_nan(window, row, row + 1, window.first_column, window.stop_column)
