"""Where a sequence's queries and keys lie. This is the CuTe version of `common.triton_sequences`."""

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from hal_cuda.attention.cute.warpgroups import any_in_warpgroup
from hal_cuda.attention.params import AttentionParams, Selection
from hal_cuda.common.arguments import Divisor, Vector
from hal_cuda.common.cute_block import WARPGROUP_THREADS, lane, thread
from hal_cuda.common.cute_memory import load_or, mul_wide
from hal_cuda.common.ptx import below, ceil_div, maximum, minimum, where
from hal_cuda.common.sequences import UNBOUNDED, Absent, Sequences, ShardParams


def divide(n: Int32, by: Divisor) -> Int32:
    """Return `n // by` by a multiplication and a shift."""
    return Int32(Uint32(mul_wide(n * 2, by.magic) >> 32) >> Uint32(by.bits))


def clamp(x: Int32, most: Int32 | int) -> Int32:
    """Clamp `x` to `[0, most]`."""
    return maximum(minimum(x, most), 0)


def _periods(shard: ShardParams, position: Int32) -> tuple[Int32, Int32]:
    """Return this rank's keys in the whole periods before a position, and the position's offset from its next key."""
    periods = divide(position, shard.period)
    return periods * shard.interleave.value, position - periods * shard.period.value - shard.offset


def keys_before(shard: ShardParams | Absent, position: Int32) -> Int32:
    """Return how many of this rank's keys come before a position."""
    if not shard:
        return position
    keys, offset = _periods(shard, position)
    return keys + clamp(offset, shard.interleave.value)


def key_at(shard: ShardParams | Absent, position: Int32) -> Int32:
    """Return the index of the key at a position, or -1 if another rank holds it."""
    if not shard:
        return position
    keys, offset = _periods(shard, position)
    return where(below(offset, shard.interleave.value), keys + offset, -1)


def position_of(shard: ShardParams | Absent, key: Int32) -> Int32:
    if not shard:
        return key
    return divide(key, shard.interleave) * (shard.period.value - shard.interleave.value) + key + shard.offset


def _read(values: Vector, index: Int32, wanted: Boolean, default: Int32) -> tuple[Int32, Int32]:
    """Start the load of an int32 or int64 element, and return its lower and upper halves for `_narrowed`."""
    address = values.address + Int64(index) * values.stride
    (low,) = load_or(default, wanted & (values.kind != 0), address)
    return low, load_or(0, wanted & (values.kind == 2), address + 4)[0]


def _narrowed(values: Vector, halves: tuple[Int32, Int32]) -> Int32:
    """Return the halves as an int32. A value that does not fit becomes -1 or `UNBOUNDED`, by its sign."""
    low, high = halves
    return where((values.kind != 2) | (high == (low >> 31)), low, where(high < 0, Int32(-1), UNBOUNDED))


def read_index(values: Vector, index: Int32, wanted: Boolean, default: Int32 | int = 0) -> Int32:
    """Return an element as an int32, or `default` if it is not `wanted` or there is no vector."""
    return _narrowed(values, _read(values, index, wanted, Int32(default)))


def _read_start(batch: Sequences, b: Int32) -> tuple[Int32, Int32]:
    b = minimum(b, batch.size)
    return _read(batch.q_starts, b, b >= 0, b * batch.q_len)


def query_start(batch: Sequences, b: Int32) -> Int32:
    return clamp(_narrowed(batch.q_starts, _read_start(batch, b)), batch.tokens)


def room_in(batch: Sequences, table_row: Int32) -> Int32:
    """Return how many keys that row of the table can name, or how many follow that start in an unpaged cache."""
    exists = below(table_row, batch.row_count)
    return where(exists, where(batch.table.address != 0, batch.capacity, batch.capacity - table_row), 0)


def inspect(batch: Sequences, b: Int32) -> tuple[Int32, Int32, Int32, Int32, Boolean]:
    """Return a sequence's `q_start`, `q_len`, `kv_len` and table row, and whether it breaks a bound."""
    real = b < batch.size
    starts = _read_start(batch, b), _read_start(batch, b + 1)
    lengths, table_rows = _read(batch.kv_lens, b, real, batch.capacity), _read(batch.table_rows, b, real, b)
    q_start, stop = (_narrowed(batch.q_starts, start) for start in starts)
    q_start, table_row = clamp(q_start, batch.tokens), _narrowed(batch.table_rows, table_rows)
    q_len, kv_len = maximum(clamp(stop, batch.tokens) - q_start, 0), maximum(_narrowed(batch.kv_lens, lengths), 0)
    room = room_in(batch, table_row)
    too_many_keys = (keys_before(batch.shard, kv_len) > room) | (kv_len > batch.most_keys)
    broken = real & (too_many_keys | (stop > batch.tokens) | (q_len > batch.most_queries))
    return q_start, q_len, where(broken, Int32(0), where(real, kv_len, 0)), table_row, broken


def locate(batch: Sequences, b: Int32) -> tuple[Int32, Int32, Int32, Int32]:
    """Return what `inspect` does, with no queries for a sequence that breaks a bound. `fill` writes its rows."""
    q_start, q_len, kv_len, table_row, broken = inspect(batch, b)
    return q_start, where(broken, Int32(0), q_len), kv_len, table_row


def is_selected(batch: Sequences, selection: Selection | Absent, b: Int32) -> Boolean:
    if not selection:
        return Boolean(True)
    return read_index(selection.flags, b, b < batch.size, selection.wanted) == selection.wanted


def descends(batch: Sequences, b: Int32) -> Boolean:
    """Return whether sequence `b` ends before it starts, or is the first and does not start at 0."""
    low, high = _read_start(batch, b), _read_start(batch, b + 1)
    first, stop = _narrowed(batch.q_starts, low), _narrowed(batch.q_starts, high)
    return (stop < first) | ((b == 0) & (first != 0))


@cute.jit
def starts_ascend(batch: Sequences) -> Boolean:
    """Return whether `q_starts` ascends from 0. The CTA must be one warpgroup, and all its threads must call this."""
    descents = Int32(0)
    for start in cutlass.range(0, batch.size, WARPGROUP_THREADS, unroll=1):
        descents += Int32(descends(batch, start + thread()))
    return Int32(any_in_warpgroup(descents != 0)) == 0


@cute.jit
def sequence_of(batch: Sequences, token: Int32) -> Int32:
    """Return the sequence of a query token by a 32-way search, in which each lane probes one sequence."""
    b, left = Int32(0), batch.size
    while left > 0:
        step = ceil_div(left, 32)
        probe = (lane() + 1) * step
        is_passed = (probe <= left) & (query_start(batch, b + probe) <= token)
        passed = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(is_passed))) * step
        b, left = b + passed, minimum(step - 1, left - passed)
    return b


def visible(p: AttentionParams, first: Int32, last: Int32, kv_len: Int32) -> tuple[Int32, Int32]:
    """Return the range of keys that some query at the positions `first` to `last` sees.

    With `first` and `last` swapped, it is the range that all of them see.
    """
    low = maximum(first, p.window_left) - p.window_left
    high = maximum(minimum(last, kv_len - 1 - p.window_right) + p.window_right + 1, low)
    return keys_before(p.batch.shard, low), keys_before(p.batch.shard, high)
