"""The kernel that builds a queue of `WorkTile`s, from the lengths on the device.

The sequence with the longest work tiles comes first, and within it the last tile, so that the tiles left at the end are
short. A band of KV heads goes through all of a sequence's tiles before the next band begins, so that its keys stay in
L2.

Where memory is the limit, the running tiles share its bandwidth equally, and a very long one would run on alone at the
end. So the queue then asks a persistent kernel for only so many CTAs that each gets as many keys as the longest tile.
"""

import triton
import triton.language as tl

from hal_cuda.attention.params import BAND as BAND_HEADS
from hal_cuda.attention.records import WORK_TILE_BYTES, WorkTile
from hal_cuda.attention.triton.combine_tiles import clear_unused_slots, count_splits, split_range, store_record
from hal_cuda.attention.triton.epilogue import fill_padding, fill_rows
from hal_cuda.attention.triton.keys import visible
from hal_cuda.attention.triton.masks import within_ranges
from hal_cuda.attention.triton.mla_rounds import keys_in_round, outlasts_rounds, round_keys
from hal_cuda.common.triton_language import await_previous_kernel, divide, nan, read_index, steps
from hal_cuda.common.triton_sequences import SEARCH, inspect, keys_before, locate, starts_ascend

BAND, WORDS = tl.constexpr(BAND_HEADS), tl.constexpr(WORK_TILE_BYTES // 4)
STEP = tl.constexpr(128)  # work tiles written in one step


@triton.jit
def _is_selected(p: tl.tuple, selection: tl.tuple, b: tl.tensor) -> tl.tensor:
    return read_index(selection.flags, b, b < p.batch.size, selection.wanted) == selection.wanted


@triton.jit
def _tiles(
    p: tl.tuple, rules: tl.tuple, b: tl.tensor, q_len: tl.tensor, kv_len: tl.tensor, M: tl.constexpr
) -> tl.tensor:
    """Return the tiles per KV head of the sequences `b`. `rules` is a `SplitRule` and a `Selection`."""
    rule, selection = rules
    is_taken = ((q_len > rule.max_queries) | (kv_len < rule.min_keys)) & _is_selected(p, selection, b)
    return tl.where(is_taken, tl.cdiv(q_len * p.group.value, M), 0)


@triton.jit
def _measure(
    p: tl.tuple,
    rules: tl.tuple,
    b: tl.tensor,
    blocks_before: tl.tensor,
    span: tl.tuple,
    M: tl.constexpr,
    TRAITS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the tiles per KV head of the sequences `b`, their last tiles' keys, and the new `blocks_before`."""
    q_start, q_len, kv_len, _ = locate(p.batch, b)
    if TRAITS.keys == "expanded":
        keys, blocks_before = keys_in_round(p.batch, b, blocks_before, span)
    else:
        low, high = visible(p, kv_len - tl.minimum(q_len, tl.cdiv(M, p.group.value)), kv_len - 1, kv_len)
        low, high = within_ranges(p, (low, high), q_start + q_len - 1, tl.minimum(q_len, 1), 1, STEP=1)  # an estimate
        keys = high - low
    return _tiles(p, rules, b, q_len, kv_len, M), keys, blocks_before


@triton.jit
def _place(
    p: tl.tuple,
    rules: tl.tuple,
    own_tiles: tl.tensor,
    slots: tl.tensor,
    span: tl.tuple,
    M: tl.constexpr,
    TRAITS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Find where this program's sequence goes in the queue.

    Returns its KV splits per tile, its first index in the queue, and its first slot for partial results. Then, for the
    whole batch: the numbers of work tiles and of slots, and its keys as a multiple of the longest tile's.
    """
    b = tl.program_id(0)
    searched, zero = tl.where((own_tiles > 0) | (b == 0), p.batch.size, 0), tl.zeros_like(b)
    own_keys, most_keys, total_keys, blocks_before = zero, zero + 1, zero.to(tl.int64), zero
    for start in steps(0, searched, SEARCH):
        others = start + tl.arange(0, SEARCH)
        tiles, keys, blocks_before = _measure(p, rules, others, blocks_before, span, M, TRAITS)
        own_keys += tl.sum(tl.where(others == b, keys, 0))
        most_keys = tl.maximum(most_keys, tl.max(tl.where(tiles > 0, keys, 0)))
        total_keys += tl.sum(tiles.to(tl.int64) * keys) * p.kv_heads

    own_splits, blocks_before = count_splits(own_keys, total_keys, slots), zero
    first_index, first_slot, all_work_tiles, all_slots = zero, zero, zero, zero
    for start in steps(0, searched, SEARCH):
        others = start + tl.arange(0, SEARCH)
        tiles, keys, blocks_before = _measure(p, rules, others, blocks_before, span, M, TRAITS)
        splits = count_splits(keys, total_keys, slots)
        work_tiles, excess = tiles * p.kv_heads * splits, keys // splits - own_keys // own_splits
        is_before = (excess > 0) | ((excess == 0) & (others < b))
        first_index = first_index + tl.sum(tl.where(is_before, work_tiles, 0))
        all_work_tiles = all_work_tiles + tl.sum(work_tiles)
        if slots > 0:
            taken = tl.where(splits > 1, work_tiles, 0)
            first_slot, all_slots = first_slot + tl.sum(tl.where(is_before, taken, 0)), all_slots + tl.sum(taken)
    return own_splits, first_index, first_slot, all_work_tiles, all_slots, tl.cdiv(total_keys, most_keys).to(tl.int32)


@triton.jit
def build_work_queue(
    p: tl.tuple,
    rules: tl.tuple,
    queue: tl.tensor,
    capacity: tl.tensor,
    fewest_ctas: tl.tensor,
    tile_splits: tl.tuple,
    span: tl.tuple,
    N: tl.constexpr,
    M: tl.constexpr,
    TRAITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write up to `capacity` work tiles to `queue`, after a header of one tile's size. Grid axis 0 is the sequence.

    The header counts the tiles claimed so far, all tiles, and the CTAs that should take them: at least `fewest_ctas`.
    `tile_splits` is a `TileSplits`. With expanded keys, the queue covers one MLA round, whose blocks are `span`.
    """
    await_previous_kernel(OVERLAP)
    b = tl.program_id(0)
    q_start, all_queries, kv_len, table_row, is_broken = inspect(p.batch, b)
    q_len = tl.where(is_broken, 0, all_queries)
    tiles = _tiles(p, rules, b, q_len, kv_len, M)
    splits, first_index, first_slot, all_work_tiles, all_slots, balanced_ctas = _place(
        p, rules, tiles, tile_splits.slots, span, M, TRAITS
    )
    may_mark = tl.full((), 1, tl.int1)
    if rules[0].max_queries == 0:  # no split-KV kernel follows, which would write the padding
        in_order = starts_ascend(p.batch)
        if (span.first == 0) & (p.batch.q_starts.kind != 0):
            fill_padding(p, in_order, TRAITS)
        tiles, all_work_tiles = tl.where(in_order, tiles, 0), tl.where(in_order, all_work_tiles, 0)
        all_slots = tl.where(in_order, all_slots, 0)
        may_mark = in_order  # otherwise `fill_padding` marks every row
    if TRAITS.keys == "expanded":
        origin, round_low, round_high = round_keys(p.batch, b, span)
        table_row = origin.to(tl.int32)
        is_broken |= outlasts_rounds(origin, keys_before(p.batch.shard, kv_len), span)
    if is_broken & may_mark & (span.first == 0) & _is_selected(p, rules[1], b):
        fill_rows(p, q_start, all_queries, nan(), (tl.program_id(1), tl.num_programs(1)), TRAITS)
    if (b == 0) & (tl.program_id(1) == 0):
        tl.store(queue, 0)
        tl.store(queue + 1, tl.minimum(all_work_tiles, capacity))
        tl.store(queue + 2, tl.maximum(balanced_ctas, fewest_ctas))
        clear_unused_slots(tile_splits, all_slots)

    work_tiles = tiles * p.kv_heads * splits
    for start in steps(tl.program_id(1) * STEP, work_tiles, tl.num_programs(1) * STEP):
        index = start + tl.arange(0, STEP)
        tile, split, is_there = index // splits, index % splits, (index < work_tiles) & (first_index + index < capacity)
        band = tile // (tiles * BAND) * BAND
        heads, within = tl.maximum(tl.minimum(p.kv_heads - band, BAND), 1), tile - band * tiles
        row, head = tl.maximum(tiles - 1 - within // heads, 0) * M, band + within % heads
        first_query, last_query = divide(row, p.group), tl.minimum(divide(row + M - 1, p.group), q_len - 1)
        keys = visible(p, kv_len - q_len + first_query, kv_len - q_len + last_query, kv_len)
        queries, most_queries = last_query - first_query + 1, tl.cdiv(M, p.group.value) + 1
        low, high = within_ranges(p, keys, q_start + first_query, queries, most_queries, STEP=16)
        zero = tl.zeros_like(index)
        resume_row, carry_row, is_due = zero, zero, zero == 0
        if TRAITS.keys == "expanded":
            carried = 1 + tile_splits.slots * M + head * p.batch.tokens + q_start + row  # as in `WorkTile.resume_row`
            resume_row = tl.where((round_low > 0) & (high > 0) & (split == 0), carried, 0)
            carry_row = tl.where((round_high < high) & (high > 0), carried, 0)
            is_due = ((round_low < tl.minimum(round_high, high)) | ((high == 0) & (span.first == 0))) & ~is_broken
            low, high = zero + round_low.to(tl.int32), tl.minimum(tl.maximum(round_high, 0), high).to(tl.int32)
        block = tl.where(high > low, low // N, 0)
        stop = tl.where(is_due, tl.where(high > low, (high - 1) // N + 1, 1), 0)
        # A tile that sees no key still has one block. With a `kv_len` of 0, none of it is read.
        seen, partial_row = tl.where(high > low, kv_len, 0), carry_row - 1
        if splits > 1:
            block, stop, used = split_range(block, stop, split, splits)
            partial_row = tl.where(used > 1, (first_slot + index) * M, partial_row)
            store_record(
                tile_splits, first_slot + index, (used, split, q_start, q_len, row, head, carry_row), index < work_tiles
            )
        fields = WorkTile(
            block_begin=block,
            block_end=stop,
            kv_len=seen,
            q_len=zero + q_len,
            q_start=zero + q_start,
            first_row=row,
            kv_head=head,
            table_row=zero + table_row,
            partial_row=partial_row,
            resume_row=resume_row,
            flags=zero,
            only_queries=zero,
        )
        tl.static_assert(len(fields) == WORDS)
        pointers = queue + (first_index + index + 1).to(tl.int64) * WORDS
        for field in tl.static_range(len(fields)):
            tl.store(pointers + field, fields[field], mask=is_there)
