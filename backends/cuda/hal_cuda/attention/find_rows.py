"""Finds the rows of a `params.RowCache` in its cache."""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import read_index
from hal_cuda.common.triton_sequences import lacks_page, pages_of, places_of, room_in


@triton.jit
def rows_of(tensor: tl.tuple, pages: tl.tensor, places: tl.tensor) -> tl.tensor:
    return tensor.pointer + pages.to(tl.int64) * tensor.page + places.to(tl.int64) * tensor.token


@triton.jit
def find(source: tl.tuple, b: tl.tensor, keys: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the pages of sequence b's keys, their places in those, and which of the `wanted` keys are in the cache."""
    batch = source.batch
    table_row = read_index(batch.table_rows, b, b < batch.size, b)
    fits = wanted & (keys < room_in(batch, table_row))
    pages, places = pages_of(batch, table_row, keys, fits), places_of(batch, keys)
    return pages, places, fits & ~lacks_page(batch, table_row, keys, fits)
