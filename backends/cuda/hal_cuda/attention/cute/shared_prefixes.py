"""Split-KV that reads a shared prefix once, for a tile that has room for the queries of several sequences.

Neighbours in the batch that share a prefix form a *pack*: one tile with all their queries. Its KV blocks are the
prefix, and then each member's own. So a pack is split and combined like one long sequence. Each of these pieces is a
segment (see `sm90.accumulators`), and a member's segment counts only for that member's rows.

The batch's queries are cut at every multiple of `Prefixes.max_queries`, and no pack crosses a cut. So whether a
sequence joins the one before it depends on those two alone, and no CTA has to sort the batch.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from hal_cuda.attention.cute import combine, lookups, schedulers, work_tiles
from hal_cuda.attention.cute.config import CuteConfig
from hal_cuda.attention.cute.params import MAX_PACKED_QUERIES, SplitKVParams
from hal_cuda.attention.cute.schedulers import Load, Progress
from hal_cuda.attention.cute.sequences import divide, locate, read_index
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import AFTER_SEGMENT, BEFORE_SEGMENT, WorkTile
from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import WARPGROUP_THREADS, lane, thread, warp_scan
from hal_cuda.common.ptx import below, maximum, minimum, quotient, where
from hal_cuda.common.sequences import Sequences

OWN_LANE = MAX_PACKED_QUERIES - 1  # when a warp looks at a sequence's neighbours, this lane has the sequence
CHECKED_AT_ONCE = 4  # entries of the page table, by each thread


class Member(NamedTuple):
    """One sequence, which may or may not be in a pack."""

    q_start: Int32
    q_len: Int32
    kv_len: Int32
    table_row: Int32
    blocks: Int32  # 0 if split-KV does not take it
    shared: Int32  # the whole blocks of its prefix, if all its queries see them, or else 0
    first_page: Int32


def _read_entry(batch: Sequences, table_row: Int32, column: Int32, wanted: Boolean, word: int = 0) -> Int32:
    address = lookups.entry_address(batch, batch.table.address + Int64(table_row) * batch.table.row, column)
    return memory.load_or(0, wanted, address + 4 * word)[0]


def _describe(p: AttentionParams, split_kv: SplitKVParams, b: Int32, config: CuteConfig) -> Member:
    assert split_kv.prefixes
    b = where(below(b, p.batch.size), b, p.batch.size)
    prefix = read_index(split_kv.prefixes.lengths, b, b < p.batch.size)
    q_start, q_len, kv_len, table_row = locate(p.batch, b)
    _, blocks = schedulers.block_range(p, split_kv.rule, q_start, q_len, kv_len, config)
    shared = quotient(maximum(prefix, 0), config.tile_n)
    shared = where((blocks > 0) & (shared * config.tile_n <= kv_len - q_len), shared, 0)
    return Member(
        q_start, q_len, kv_len, table_row, blocks, shared, _read_entry(p.batch, table_row, Int32(0), shared > 0)
    )


def _joins(split_kv: SplitKVParams, own: Member, before: Member) -> Boolean:
    """Return whether a sequence is in the pack of the one before it."""
    assert split_kv.prefixes
    cut = split_kv.prefixes.max_queries
    is_near = divide(before.q_start, cut) == divide(own.q_start + own.q_len - 1, cut)
    return (own.shared > 0) & (own.shared == before.shared) & (own.first_page == before.first_page) & is_near


def _cost(p: AttentionParams, split_kv: SplitKVParams, b: Int32, config: CuteConfig) -> Int32:
    """Return the KV blocks that sequence `b` adds to the work. A pack's prefix counts for its first member."""
    own, before = _describe(p, split_kv, b, config), _describe(p, split_kv, b - 1, config)
    return own.blocks - where(_joins(split_kv, own, before), own.shared, 0)


def _from_lane(members: Member, source: Int32) -> Member:
    return Member._make(memory.shuffle(field, source) for field in members)


class Pack(NamedTuple):
    """A pack in the lanes `[first, stop)` of a warp. Most have only one member."""

    members: Member
    ends: Int32  # where each lane's own blocks end, among the pack's
    first: Int32
    stop: Int32
    before: Int32  # the pack's blocks before the sequence that it was found by


def _find_pack(p: AttentionParams, split_kv: SplitKVParams, b: Int32, config: CuteConfig) -> Pack:
    members = _describe(p, split_kv, b - OWN_LANE + lane(), config)
    joins = _joins(split_kv, members, _from_lane(members, lane() - 1)) & (lane() > 0)
    is_first = Int32(cute.arch.vote_ballot_sync(joins)) ^ -1
    first = 31 - Int32(cute.arch.clz(is_first & (2 << OWN_LANE) - 1))
    later = is_first >> OWN_LANE + 1
    stop = OWN_LANE + 32 - Int32(cute.arch.clz(later & -later))
    costs = where((lane() >= first) & (lane() < stop), members.blocks - where(joins, members.shared, 0), 0)
    ends = warp_scan(costs)
    return Pack(members, ends, memory.uniform(first), memory.uniform(stop), memory.shuffle(ends - costs, OWN_LANE))


@cute.jit
def _differs(batch: Sequences, table_row: Int32, other_row: Int32, keys: Int32) -> Boolean:
    """Return whether this thread finds that two rows of the table name different pages for their first `keys`."""
    columns, differences = where(keys > 0, divide(keys - 1, batch.page_size) + 1, 0), Int32(0)
    for start in cutlass.range(0, columns, CHECKED_AT_ONCE * WARPGROUP_THREADS, unroll=1):
        differences |= _compare_entries(batch, (table_row, other_row), start + thread(), columns)
    return differences != 0


def _compare_entries(batch: Sequences, rows: tuple[Int32, Int32], first: Int32, columns: Int32) -> Int32:
    pairs = [
        [_read_entry(batch, row, column, (column < columns) & (batch.wide_table >= word), word) for row in rows]
        for column in (first + i * WARPGROUP_THREADS for i in range(CHECKED_AT_ONCE))
        for word in (0, 1)
    ]
    differences = Int32(0)
    for own, other in pairs:
        differences |= own ^ other
    return differences


@cute.jit
def _load_pack(
    load: Load, p: AttentionParams, pack: Pack, tile: WorkTile, progress: Progress, config: CuteConfig
) -> Progress:
    """Load the pieces of a pack that overlap `tile`, whose blocks are counted among the pack's."""
    leader, is_shared = _from_lane(pack.members, pack.first), pack.stop - pack.first > 1
    shared = where(is_shared, leader.shared, 0)
    for piece in cutlass.range(pack.first - Int32(is_shared), pack.stop, unroll=1):
        is_prefix, source = piece < pack.first, maximum(piece, pack.first)
        own = _from_lane(pack.members, source)
        origin = where(is_prefix, Int32(0), memory.shuffle(pack.ends, source) - own.blocks)  # of the sequence's block 0
        start, stop = where(is_prefix, Int32(0), origin + shared), where(is_prefix, shared, origin + own.blocks)
        low, high = maximum(start, tile.block_begin), minimum(stop, tile.block_end)
        if low < high:
            # The hint may be false. The CTA that begins a member's own keys checks it, and makes that member NaN.
            checked = where((piece > pack.first) & (low == start), shared * config.tile_n, 0)
            is_false = _differs(p.batch, own.table_row, leader.table_row, memory.uniform(checked))
            work_tiles.report_fault(progress.work_tiles, is_false, config)
            work = tile._replace(
                block_begin=low - origin,
                block_end=high - origin,
                kv_len=where(is_prefix, shared * config.tile_n + tile.q_len, own.kv_len),  # so that no mask hides it
                table_row=own.table_row,
                flags=where(low > tile.block_begin, Int32(AFTER_SEGMENT), 0)
                | where(high < tile.block_end, Int32(BEFORE_SEGMENT), 0),
                only_queries=where(is_shared & (piece >= pack.first), _bits(own.q_start - tile.q_start, own.q_len), 0),
            )
            progress = load(_uniform(work), progress)
    return progress


def _bits(first: Int32, count: Int32) -> Int32:
    code = "bmsk.clamp.b32 {$w0}, {$r0}, {$r1};"
    return cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[first, count])


def _uniform(work: WorkTile) -> WorkTile:
    return WorkTile._make(map(memory.uniform, work))


@cute.jit
def run_split_kv(load: Load, p: AttentionParams, split_kv: SplitKVParams, config: CuteConfig) -> Progress:
    """Do what `schedulers.run_split_kv` does, with packs for sequences. The call must be causal, without a window."""
    progress, none = Progress(Int32(0), Int32(0)), Int32(0)
    row, head = combine.own_head_tile(p, config)
    split, b, seq_begin = schedulers.find_split(_cost, p, split_kv, config)
    schedulers.clear_records(split_kv)
    while (split.begin < split.end) & (seq_begin < split.end):
        pack = _find_pack(p, split_kv, b, config)
        seq_begin, cost = memory.uniform(seq_begin - pack.before), memory.uniform(memory.shuffle(pack.ends, 31))
        q_start = memory.shuffle(pack.members.q_start, pack.first)
        q_len = memory.shuffle(pack.members.q_start + pack.members.q_len, pack.stop - 1) - q_start
        low, high = split.overlap(seq_begin, cost)
        is_split = high - low < cost
        partial_row = schedulers.partial_row_of(split_kv, split, seq_begin, is_split)
        if memory.uniform(row) < memory.uniform(q_len * p.group.value):
            tile = WorkTile(low, high, none, q_len, q_start, row, head, none, partial_row, none, none, none)
            progress = _load_pack(load, p, pack, tile, progress, config)
        if is_split:
            schedulers.record(split_kv, split, q_start, q_len, seq_begin, cost)
        b, seq_begin = b + pack.stop - OWN_LANE, seq_begin + cost
    return progress
