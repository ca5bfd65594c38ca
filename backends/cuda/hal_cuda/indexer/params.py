"""A call of the indexer as its kernels see it. Nearly all of it is a run-time value, and so compiles nothing."""

from typing import Any, NamedTuple, TypeAlias

import torch

import hal
from hal_cuda.common.arguments import Divisor, Field, Int32, divisor, field, int32, int64, pointer_to
from hal_cuda.common.arrays import Array
from hal_cuda.common.sequences import Absent, Sequences, ShardParams, describe_sequences

Call: TypeAlias = hal.IndexerScoresCall | hal.IndexerTopkCall

# No loop looks at the shard, so its absence is not worth a compiled variant of its own.
ONE_RANK = ShardParams(Int32(0), divisor(1), divisor(1))


class Entries(NamedTuple):
    """The keys of a batch with a ratio above 1. `Inputs.batch` then counts tokens, and has no bound on them."""

    ratio: Divisor
    capacity: Int32  # the entries that a row of the table can name, or those of an unpaged cache


class Inputs(NamedTuple):
    q: Array  # [T, Hi, D]
    weights: Array
    keys: Array  # [pages, page_size, D]
    scales: Array  # read only if the keys are FP8
    batch: Sequences
    entries: Entries | Absent


class Window(NamedTuple):
    """The part of all scores that one launch writes. Its first column is a multiple of the kernel's `KEYS`."""

    out: Array
    first_row: Int32
    stop_row: Int32
    first_column: Int32
    stop_column: Int32
    ends: int  # the address of an int32 for each row, or 0. It gets the row's end, whatever the window's columns
    short: Int32  # the scores of a row that has no more than this many may be left out


WINDOW = Window(
    Array(pointer_to("scores", torch.float32), (int64("row_stride"), int64("column_stride"))),
    int32("first_row"),
    int32("stop_row"),
    int32("first_column"),
    int32("stop_column"),
    int64("ends"),
    int32("short"),
)


class QueryTile(NamedTuple):
    """Some queries of one sequence, and the keys to score for them. Each field is a 32-bit word."""

    token: Any  # the first query's row
    count: Any  # of the queries
    table_row: Any  # or the sequence's first token in an unpaged cache
    columns: Any  # how many to write, from the window's first on


class QueryTiles(NamedTuple):
    """The scratch buffer in which `triton_list_tiles` lists a window's tiles for the Hopper kernel."""

    start: torch.Tensor
    length: Int32


QUERY_TILE_BYTES = 4 * len(QueryTile._fields)
QUERY_TILES = QueryTiles(pointer_to("query_tiles", torch.int32), int32("query_tile_count"))


def describe(call: Call) -> Inputs:
    batch, is_paged, weights = describe_sequences(call), call.cache.is_paged, _array(field(call, "weights"))
    return Inputs(
        q=_array(field(call, "q")),
        weights=weights,
        keys=_array(field(call, "cache.keys"), is_paged),
        scales=weights if call.cache.scales is None else _array(field(call, "cache.scales"), is_paged),
        batch=batch if batch.shard else batch._replace(shard=ONE_RANK),
        entries=Entries(divisor(call.batch.ratio), int32("entries")) if call.batch.ratio > 1 else (),
    )


def _array(tensor: Field, is_paged: bool = True) -> Array:
    """In an unpaged cache each token starts a page, which reaches on over the later tokens."""
    strides = tensor.value.stride()
    return Array(tensor.pointer, strides if is_paged else (strides[0], *strides))
