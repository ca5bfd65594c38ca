"""The scheduler of short steps, which needs no work queue: each CTA computes its work tiles from the lengths.

Building a queue takes as long as several KV blocks, which a short prompt cannot afford. But under a causal mask, a
tile that lies later in its sequence sees more keys. So give each tile a position, counted in tiles from its sequence's
first token. A warp then finds the batch's n-th latest tile by bisection over the positions, with no sort.

The CTAs take the tiles in that order, and none is split. If the sequences are alike, every other wave runs from the
last CTA to the first, which gives all about as many keys. Otherwise a CTA claims its next tile from a counter,
which a tiny kernel clears first.
"""

from typing import NamedTuple

from cutlass import Int32, cute

from hal_cuda.attention.cute import fill, work_tiles
from hal_cuda.attention.cute.config import CuteConfig
from hal_cuda.attention.cute.params import TILE_COUNT_BITS, QueuelessParams, WorkQueue
from hal_cuda.attention.cute.schedulers import Load, Progress, claim
from hal_cuda.attention.cute.sequences import clamp, descends, divide, is_selected, locate, visible
from hal_cuda.attention.cute.warpgroups import any_in_producer
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import WorkTile
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import lane, thread, warp_scan, warp_sum
from hal_cuda.common.ptx import ceil_div, maximum, minimum, quotient, where
from hal_cuda.common.sequences import UNBOUNDED

MAX_SORTED_KEYS = 1 << 14  # longer contexts sort as equals, so that counting their rows does not overflow
MAX_POSITION = UNBOUNDED >> TILE_COUNT_BITS


class Tiles(NamedTuple):
    """A sequence's tiles of one KV head, which lie at consecutive positions."""

    first_position: Int32
    number: Int32  # 0 if another launch takes the sequence


def _store_own_tiles(p: AttentionParams, params: QueuelessParams, config: CuteConfig) -> None:
    """Store the `Tiles` of this thread's sequence in shared memory, as one word."""
    _, q_len, kv_len, _ = locate(p.batch, thread())
    is_long = (q_len > params.rule.max_queries) | (kv_len < params.rule.min_keys)
    rows = where(is_long & is_selected(p.batch, params.selection, thread()), q_len * p.group.value, 0)
    position = quotient(clamp(kv_len - q_len, MAX_SORTED_KEYS) * p.group.value, config.tile_m)
    word = minimum(position, MAX_POSITION) << TILE_COUNT_BITS | ceil_div(rows, config.tile_m)
    memory.store(memory.shared(config.scheduler_memory.sequences + 4 * thread()), [word])


def _load_tiles(b: Int32, count: int, config: CuteConfig) -> list[Tiles]:
    words = memory.load(memory.shared(config.scheduler_memory.sequences + 4 * b), count)
    return [Tiles(word >> TILE_COUNT_BITS, word & (1 << TILE_COUNT_BITS) - 1) for word in words]


def _count_from(position: Int32, sequences: list[Tiles]) -> Int32:
    """Return how many of the sequences' tiles lie at that position or later."""
    return sum((clamp(first + number - position, number) for first, number in sequences), Int32(0))


def _span(own: list[Tiles]) -> tuple[Int32, Int32]:
    """Return the range of positions at which the warp's sequences have tiles."""
    low, high = Int32(UNBOUNDED), Int32(0)
    for first, number in own:
        low, high = where(number > 0, minimum(low, first), low), where(number > 0, maximum(high, first + number), high)
    return cute.arch.warp_redux_sync(low, "min"), cute.arch.warp_redux_sync(high, "max")


def _sequence_at(position: Int32, n: Int32, own: list[Tiles]) -> Int32:
    """Return the sequence of the n-th latest tile, which lies at `position`. Ties go by sequence index."""
    is_there = [Int32((first <= position) & (position < first + number)) for first, number in own]
    upto = warp_sum(_count_from(position + 1, own)) + warp_scan(sum(is_there, Int32(0)))
    passed = Int32(0)
    for flag in reversed(is_there):
        passed, upto = passed + Int32(upto <= n), upto - flag
    return warp_sum(passed)


@cute.jit
def _nth_latest(n: Int32, config: CuteConfig) -> tuple[Int32, Int32]:
    """Return the sequence and the position of the batch's n-th latest tile. A lane looks at four sequences."""
    own = _load_tiles(4 * lane(), 4, config)
    low, high = _span(own)
    while high - low > 1:
        middle = (low + high) >> 1
        is_reached = warp_sum(_count_from(middle, own)) > n
        low, high = where(is_reached, middle, low), where(is_reached, high, middle)
    return _sequence_at(low, n, own), low


def _work_tile(p: AttentionParams, index: Int32, config: CuteConfig) -> WorkTile:
    """Return a work tile, with the blocks that `build_work_queue` would give it. The KV head varies fastest."""
    n = quotient(index, p.kv_heads)
    b, position = _nth_latest(n, config)
    q_start, q_len, kv_len, table_row = locate(p.batch, b)
    row = (position - _load_tiles(b, 1, config)[0].first_position) * config.tile_m
    first_query, last_query = divide(row, p.group), minimum(divide(row + config.tile_m - 1, p.group), q_len - 1)
    low, high = visible(p, kv_len - q_len + first_query, kv_len - q_len + last_query, kv_len)
    # A tile that sees no key still has one block. With a `kv_len` of 0, none of it is read.
    has_keys = high > low
    fields = {
        "block_begin": where(has_keys, quotient(low, config.tile_n), 0),
        "block_end": where(has_keys, ceil_div(high, config.tile_n), 1),
        "kv_len": where(has_keys, kv_len, 0),
        "q_len": q_len,
        "q_start": q_start,
        "first_row": row,
        "kv_head": index - n * p.kv_heads,
        "table_row": table_row,
    }
    uniform = {name: memory.uniform(value) for name, value in fields.items()}
    return work_tiles.empty_tile()._replace(**uniform, partial_row=Int32(-1))


@cute.jit
def run(load: Load, p: AttentionParams, queue: WorkQueue, params: QueuelessParams, config: CuteConfig) -> Progress:
    """Load this CTA's work tiles. Then write the rows that none covers, while the consumers finish."""
    _store_own_tiles(p, params, config)
    in_order = Int32(any_in_producer(descends(p.batch, thread()))) == 0  # this barrier also publishes the `Tiles`
    total = where(in_order, warp_sum(_count_from(Int32(0), _load_tiles(4 * lane(), 4, config))) * p.kv_heads, 0)
    progress, index, waves = Progress(Int32(0), Int32(0)), Int32(cute.arch.block_idx()[0]), Int32(0)
    while index < total:
        progress, waves = load(_work_tile(p, index, config), progress), waves + 1
        ctas = Int32(cute.arch.grid_dim()[0])
        index = 2 * waves * ctas - 1 - index  # each wave runs in the opposite order of the one before
        if params.claims != 0:
            index = ctas + claim(queue, waves, config)
    if in_order:
        fill.zero_padding(p, params.rule.max_queries == 0, config)  # otherwise split-KV's combine kernel does
        fill.mark_broken(p, params.selection, config)
    else:
        fill.mark_all(p, config)
    return progress
