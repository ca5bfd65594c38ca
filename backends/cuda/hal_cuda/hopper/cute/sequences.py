"""Where a sequence's queries and keys lie, by the rules and in the words of `attention.triton_sequences`."""

from cutlass import Boolean, Int32, Int64, Uint32, cute

from hal_cuda.attention.problem import Problem
from hal_cuda.attention.sequences import UNBOUNDED, Absent, Deal, Sequences
from hal_cuda.dsl.block import lane
from hal_cuda.dsl.ptx import below, ceil_div, maximum, minimum, where
from hal_cuda.hopper.cute.memory import load_or, times
from hal_cuda.jit.arguments import Divisor, Vector


def divide(n: Int32, by: Divisor) -> Int32:
    return Int32(Uint32(times(n * 2, by.magic) >> 32) >> Uint32(by.bits))


def within(x: Int32, most: Int32 | int) -> Int32:
    return maximum(minimum(x, most), 0)


def _rounds(shard: Deal, position: Int32) -> tuple[Int32, Int32]:
    """This rank's keys in the whole rounds before a position, and the position's place in its run."""
    rounds = divide(position, shard.round)
    return rounds * shard.run.value, position - rounds * shard.round.value - shard.first


def keys_before(shard: Deal | Absent, position: Int32) -> Int32:
    if not shard:
        return position
    keys, place = _rounds(shard, position)
    return keys + within(place, shard.run.value)


def key_at(shard: Deal | Absent, position: Int32) -> Int32:
    """Another rank's is -1."""
    if not shard:
        return position
    keys, place = _rounds(shard, position)
    return where(below(place, shard.run.value), keys + place, -1)


def _position_of(shard: Deal | Absent, key: Int32) -> Int32:
    if not shard:
        return key
    position = times(divide(key, shard.run), shard.round.value - shard.run.value) + Int64(key) + Int64(shard.first)
    return Int32(minimum(position, UNBOUNDED))


def _read(values: Vector, index: Int32, wanted: Boolean, default: Int32) -> tuple[Int32, Int32]:
    """The two halves of an index, for `_narrowed`."""
    address = values.address + Int64(index) * values.stride
    (low,) = load_or(default, wanted & (values.kind != 0), address)
    return low, load_or(0, wanted & (values.kind == 2), address + 4)[0]


def _narrowed(values: Vector, halves: tuple[Int32, Int32]) -> Int32:
    low, high = halves
    return where((values.kind != 2) | (high == (low >> 31)), low, where(high < 0, Int32(-1), UNBOUNDED))


def _read_start(batch: Sequences, b: Int32) -> tuple[Int32, Int32]:
    b = minimum(b, batch.size)
    return _read(batch.q_starts, b, b >= 0, b * batch.each)


def query_start(batch: Sequences, b: Int32) -> Int32:
    return within(_narrowed(batch.q_starts, _read_start(batch, b)), batch.tokens)


def locate(batch: Sequences, b: Int32) -> tuple[Int32, Int32, Int32, Int32]:
    """The first query, the number of queries, the length, and the home of the keys."""
    real = b < batch.size
    starts = _read_start(batch, b), _read_start(batch, b + 1)
    lengths, homes = _read(batch.kv_lens, b, real, batch.reach), _read(batch.homes, b, real, b)
    first, stop = (within(_narrowed(batch.q_starts, start), batch.tokens) for start in starts)
    home = _narrowed(batch.homes, homes)
    room = minimum(where(batch.table.address != 0, batch.reach, batch.reach - home), batch.most_keys)
    length = within(_narrowed(batch.kv_lens, lengths), _position_of(batch.shard, room))
    return first, maximum(stop - first, 0), where(real & below(home, batch.home_count), length, 0), home


@cute.jit
def sequence_of(batch: Sequences, token: Int32) -> Int32:
    """A warp looks at 32 evenly spaced sequences, and then between two of them."""
    b, left = Int32(0), batch.size
    while left > 0:
        step = ceil_div(left, 32)
        probe = (lane() + 1) * step
        is_passed = (probe <= left) & (query_start(batch, b + probe) <= token)
        passed = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(is_passed))) * step
        b, left = b + passed, minimum(step - 1, left - passed)
    return b


def visible(p: Problem, first: Int32, last: Int32, length: Int32) -> tuple[Int32, Int32]:
    """The range of keys that some query at the positions `first` to `last` sees; with the two swapped, that all see."""
    low = maximum(first, p.behind) - p.behind
    high = maximum(minimum(last, length - 1 - p.ahead) + p.ahead + 1, low)
    return keys_before(p.batch.shard, low), keys_before(p.batch.shard, high)
