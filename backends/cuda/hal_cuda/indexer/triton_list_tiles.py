"""The pre-pass of the Hopper kernel. Each program lists one tile of queries, as a `params.QueryTile`.

It also checks the tile's lengths and pages, and writes its rows' ends or marks. So the Hopper kernel checks nothing.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import await_previous_kernel
from hal_cuda.common.triton_sequences import find_tile, scan_pages, starts_ascend
from hal_cuda.indexer.triton_window import (
    inspect_sequences,
    local_keys,
    needed_columns,
    write_ends,
    write_nan,
    write_other_rows,
)


@triton.jit
def list_query_tiles(
    params: tl.tuple, window: tl.tuple, tiles: tl.tuple, QUERIES: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """`params` is a `params.Inputs`, `window` a `params.Window`, and `tiles` a `params.QueryTiles`."""
    await_previous_kernel(OVERLAP)
    in_order = starts_ascend(params.batch)
    write_other_rows(params, window, in_order)
    # A tile that begins before the window may reach into it.
    b, row = find_tile(params.batch, tl.maximum(window.first_row // QUERIES - 1, 0) + tl.program_id(0), 1, QUERIES)
    first, count, keys, table_row, is_unreadable = inspect_sequences(params, b)
    token = tl.maximum(first + row, window.first_row)
    stop = tl.minimum(first + tl.minimum(row + QUERIES, count), window.stop_row)
    columns = tl.zeros_like(token)
    if in_order & (row >= 0) & (token < stop):
        shift = keys - count - first + 1  # from a row to the number of keys that it scores
        seen = local_keys(params, stop - 1 + shift)
        is_unreadable |= tl.max(scan_pages(params.batch, table_row, columns, seen)) != 0
        rows = token + tl.arange(0, triton.next_power_of_2(QUERIES))
        write_ends(window, rows, tl.where(is_unreadable, 0, local_keys(params, rows + shift)), rows < stop)
        if not is_unreadable:
            columns = needed_columns(params, window, stop - 1 + shift)
        elif window.ends == 0:
            write_nan(window, token, stop, window.first_column, window.stop_column)
    record = tiles.start + 4 * tl.program_id(0)
    tl.store(record, token)
    tl.store(record + 1, stop - token)
    tl.store(record + 2, table_row)
    tl.store(record + 3, columns)
