"""A batch as the kernels see it. `triton_sequences` and `attention.cute.sequences` have the device's side."""

from typing import Any, NamedTuple, TypeAlias

import hal
from hal_cuda.common.arguments import Divisor, Field, Int32, Vector, divisor, field, int32, int64, vector_of

UNBOUNDED = 2**31 - 1

Absent: TypeAlias = tuple[()]
"""Stands for a part that a call lacks. Whether a part is there is compiled in."""


class Matrix(NamedTuple):
    """A tensor of two axes, or none. Kernels read int64 elements as two 32-bit halves."""

    address: int  # 0 if there is none
    row: int  # strides in bytes
    column: int


def matrix(values: Field) -> Matrix:
    if (tensor := values.value) is None:
        return Matrix(0, 0, 0)
    row, column = tensor.stride()
    return Matrix(values.address, row * tensor.itemsize, column * tensor.itemsize)


class ShardParams(NamedTuple):
    """A `hal.Shard`. In every `period` tokens, this rank holds `interleave`, from `offset` on."""

    offset: Int32
    interleave: Divisor
    period: Divisor


def shard_params(shard: hal.Shard | None) -> ShardParams | Absent:
    if shard is None or shard.world_size == 1:
        return ()
    tokens = shard.interleave
    return ShardParams(Int32(shard.rank * tokens), divisor(tokens), divisor(shard.world_size * tokens))


class Sequences(NamedTuple):
    size: Int32  # B
    tokens: Int32  # T
    q_len: Int32  # the queries of every sequence, if there are no `q_starts`
    q_starts: Vector
    kv_lens: Vector  # without them, every sequence is as long as it can be
    table_rows: Vector  # `table_rows`, or `kv_starts` if there is no table
    row_count: Int32  # the rows of the table, or the tokens of an unpaged cache
    table: Matrix
    wide_table: Int32  # whether the table is int64
    capacity: Int32  # the keys that a row of the table can name, or the tokens of an unpaged cache
    pages: Int32  # of the cache
    page_size: Divisor
    shard: ShardParams | Absent
    # A sequence with more than these breaks a bound. They are set only where the launch has no room for more.
    most_keys: Int32 = Int32(UNBOUNDED)
    most_queries: Int32 = Int32(UNBOUNDED)


class BatchSizes(NamedTuple):
    """The values of the variables in `describe_sequences`, which change from step to step."""

    sequences: int
    tokens: int
    q_len: int
    row_count: int
    table_stride: int
    capacity: int
    most_keys: int
    most_queries: int


def describe_table(call: Any, batch: str = "batch", cache: str = "cache") -> dict[str, Any]:
    """Return the fields of `Sequences` that say where the keys lie. `batch` and `cache` name fields of the call."""
    held, table = getattr(call, cache), field(call, f"{batch}.page_table")
    row_count, table_stride, capacity = _size_names(batch)
    return {
        "table_rows": vector_of(field(call, f"{batch}.table_rows" if held.is_paged else f"{batch}.kv_starts")),
        "row_count": int32(row_count),
        "table": matrix(table)._replace(row=int64(table_stride)),
        "wide_table": Int32(held.is_paged and table.value.itemsize == 8),
        "capacity": int32(capacity),
        "pages": Int32(min(UNBOUNDED, held.pages)),
        "page_size": divisor(held.page_size),
    }


def _size_names(batch: str) -> list[str]:
    return [name if batch == "batch" else f"{batch}.{name}" for name in ("row_count", "table_stride", "capacity")]


def _table_sizes(batch: hal.Batch, cache: hal.Cache) -> tuple[int, int, int]:
    table, capacity = batch.page_table, min(UNBOUNDED, batch.reach(cache))
    rows, stride = (capacity, 0) if table is None else (table.shape[0], table.stride(0) * table.itemsize)
    return min(rows, UNBOUNDED), stride, capacity


def table_sizes(batch: hal.Batch, cache: hal.Cache, name: str) -> dict[str, int]:
    """Return the values of the variables in `describe_table`, for the batch in the field `name`."""
    return dict(zip(_size_names(name), _table_sizes(batch, cache), strict=True))


def describe_sequences(call: Any) -> Sequences:
    """Describe the batch of a call, and of all calls with its layout."""
    return Sequences(
        size=int32("sequences"),
        tokens=int32("tokens"),
        q_len=int32("q_len"),
        q_starts=vector_of(field(call, "batch.q_starts")),
        kv_lens=vector_of(field(call, "batch.kv_lens")),
        **describe_table(call),
        shard=shard_params(call.batch.shard),
        most_keys=int32("most_keys"),
        most_queries=int32("most_queries"),
    )


def batch_sizes(call: Any, *, is_decode: bool = False, most_keys: int | None = None) -> BatchSizes:
    tokens, sequences = call.out.shape[0], call.batch.kv_lens.shape[0]
    q_len = tokens // sequences
    most_keys, most_queries = UNBOUNDED if most_keys is None else most_keys, max(q_len, 1) if is_decode else UNBOUNDED
    return BatchSizes(sequences, tokens, q_len, *_table_sizes(call.batch, call.cache), most_keys, most_queries)
