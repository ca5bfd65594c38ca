"""Split-KV attention for short queries, which would leave most SMs idle if each sequence got one program.

The KV blocks of all sequences are laid end to end and divided into equal KV splits, from the lengths on the device. So
one long sequence among short ones is as fast as an even batch, and a captured graph suits any later lengths. A split
may cover many sequences, but only its first and its last can be incomplete. For those it stores partial results, which
`combine` merges.

Each split has a program for every head tile: a KV head, or a tile of its rows if they need several. The head tiles read
the same pages at about the same time.
"""

import triton
import triton.language as tl

from hal_cuda.attention.triton.epilogue import add_partials, fill_padding, mark_broken, store_output, store_partial
from hal_cuda.attention.triton.keys import visible, visible_to_all, write_nan_key
from hal_cuda.attention.triton.mainloop import attend, make_tile, new_accumulator
from hal_cuda.attention.triton.masks import tile_masks, within_ranges
from hal_cuda.common.triton_language import await_previous_kernel, steps
from hal_cuda.common.triton_sequences import inspect, locate, query_start, starts_ascend
from hal_cuda.common.triton_splits import find_split, owner


@triton.jit
def _keys(p: tl.tuple, sequence: tl.tuple, max_short: tl.tensor) -> tl.tuple:
    """Return the range of keys that a sequence's queries see. It is given as `(q_start, q_len, kv_len)`."""
    q_start, q_len, kv_len = sequence
    keys = visible(p, kv_len - q_len, kv_len - 1, kv_len)
    return within_ranges(p, keys, q_start, q_len, max_short, STEP=4)


@triton.jit
def _count_blocks(keys: tl.tuple, q_len: tl.tensor, max_short: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Return the KV blocks of sequences that see these keys, or 0 for those without 1 to `max_short` queries."""
    low, high = keys
    blocks = tl.where(high > low, (high - 1) // N + 1 - low // N, 1)  # one block without keys, so it is written
    return tl.where((q_len > 0) & (q_len <= max_short), blocks, 0)


@triton.jit
def _cost(p: tl.tuple, max_short: tl.tensor, b: tl.tensor, N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    q_start, q_len, kv_len, _, broken = inspect(p.batch, b)
    keys = _keys(p, (q_start, q_len, kv_len), max_short)
    return tl.where(broken, 0, _count_blocks(keys, q_len, max_short, N)), broken


@triton.jit
def _tile(p: tl.tuple, sequence: tl.tuple, rows: tl.tensor, M: tl.constexpr) -> tuple[tl.tensor, tl.tuple]:
    """Return this head tile's KV head, and the tile for its `rows` in a sequence."""
    head_tile, kv_heads = tl.program_id(0).to(tl.uint32), p.kv_heads.to(tl.uint32)
    kv_head = (head_tile % kv_heads).to(tl.int32)
    return kv_head, make_tile(p, sequence, (head_tile // kv_heads).to(tl.int32) * M + rows, kv_head)


@triton.jit
def _partial_rows(scratch: tl.tuple, partial: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Return this head tile's scratch rows in a partial result. Split s has 2s for its start and 2s + 1 for its end."""
    return (partial * tl.num_programs(0) + tl.program_id(0)) * scratch.rows + rows


@triton.jit
def _store_record(scratch: tl.tuple, slot: tl.tensor, record: tl.tuple) -> None:
    """Store `(q_start, q_len, first split, number of later splits)` of a split sequence for `combine`."""
    if tl.program_id(0) == 0:
        for field in tl.static_range(len(record)):
            tl.store(scratch.records + len(record) * (1 + slot) + field, record[field])


@triton.jit
def _run_split(
    p: tl.tuple,
    max_short: tl.tensor,
    scratch: tl.tuple,
    found: tl.tuple,
    M: tl.constexpr,
    N: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    """Attend for each sequence in this program's KV split, which `find_split` has `found`."""
    splits, total, begin, end, b, seq_begin = found
    split, may_split = tl.program_id(2), scratch.rows > 0
    zero = tl.zeros_like(b)
    record = zero, zero, zero, zero
    while (begin < end) & (seq_begin < end):
        q_start, q_len, kv_len, table_row = locate(p.batch, b)
        keys = _keys(p, (q_start, q_len, kv_len), max_short)
        cost = _count_blocks(keys, q_len, max_short, N)
        began_earlier, continues = seq_begin < begin, may_split & (seq_begin + cost > end)
        if (cost > 0) & (may_split | ~began_earlier):
            low, high = keys
            unmasked_low, unmasked_high = visible_to_all(p, kv_len - q_len, kv_len - 1, kv_len)
            origin = seq_begin - low // N  # where the sequence's block 0 would lie
            high = tl.where(continues, (end - origin) * N, high)
            low = tl.where(began_earlier, tl.maximum((begin - origin) * N, low), low)

            rows = tl.arange(0, M)
            kv_head, tile = _tile(p, (q_start, q_len, kv_len), rows, M)
            # Any sparse key may be skipped, so every block of them needs a mask.
            bounds = low, high, unmasked_low, unmasked_high if TRAITS.keys != "sparse" else unmasked_low
            acc, masks = new_accumulator(M, TRAITS), tile_masks(p, tile[0], tile[3], q_len, kv_len)
            acc = attend(p, scratch.nan_key, table_row, kv_head, tile, acc, bounds, masks, N, TRAITS)
            if began_earlier | continues:
                own = _partial_rows(scratch, 2 * split + tl.where(began_earlier, 0, 1), rows)
                store_partial(scratch.partials, own, tile[3], acc, 0, TRAITS)
            else:
                store_output(p, kv_head, tile, acc, 0, TRAITS)
            if continues & ~began_earlier:
                record = q_start, q_len, split, owner(seq_begin + cost - 1, splits, total) - split
            if (scratch.by_sequence != 0) & ~began_earlier:
                _store_record(scratch, b, record)
        seq_begin += cost
        b += 1
    if scratch.by_sequence == 0:
        _store_record(scratch, split, record)


@triton.jit
def split_kv(
    p: tl.tuple,
    max_short: tl.tensor,
    scratch: tl.tuple,
    M: tl.constexpr,
    N: tl.constexpr,
    TRAITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attend for the sequences with at most `max_short` queries. The grid is head tiles by 1 by KV splits.

    If `scratch.rows` is 0, no sequence is split: the KV split in which it starts takes all of it.
    """
    await_previous_kernel(OVERLAP)
    if TRAITS.checks_lookups:
        write_nan_key(scratch.nan_key)
    splits, total, begin, end, b, seq_begin, any_broken = find_split(_cost, p, max_short, N, AXIS=2)
    if (tl.program_id(2) == 0) & (tl.program_id(0) == 0):
        if len(p.sparse_batch) > 0:  # `attend` marks a query whose own sequence breaks a bound
            any_broken = ~starts_ascend(p.sparse_batch)
        tl.store(scratch.records, any_broken.to(tl.int32))
    _run_split(p, max_short, scratch, (splits, total, begin, end, b, seq_begin), M, N, TRAITS)


@triton.jit
def _combine_rows(
    p: tl.tuple,
    scratch: tl.tuple,
    record: tl.tuple,
    ROWS: tl.constexpr,
    BATCH: tl.constexpr,
    M: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    """Combine this program's pieces of a sequence: chunks of channels in `ROWS` rows, `BATCH` splits at a time."""
    q_start, q_len, split, later_splits = record
    for piece in steps(tl.program_id(1), tl.cdiv(scratch.rows, ROWS) * TRAITS.value_chunks, tl.num_programs(1)):
        row, channel = piece // TRAITS.value_chunks * ROWS, piece % TRAITS.value_chunks * TRAITS.value_chunk
        rows = row + tl.arange(0, BATCH * ROWS) % ROWS
        _, tile = _tile(p, (q_start, q_len, q_len), rows, M)
        step = 2 * tl.num_programs(0) * scratch.rows
        layout = _partial_rows(scratch, 2 * split + 1, rows), _partial_rows(scratch, 2 * split, rows), step
        acc = add_partials(scratch.partials, layout, tile[3], later_splits + 1, channel, BATCH, TRAITS)
        kv_head, tile = _tile(p, (q_start, q_len, q_len), row + tl.arange(0, ROWS), M)
        store_output(p, kv_head, tile, acc, channel, TRAITS)


@triton.jit
def combine(
    p: tl.tuple,
    max_short: tl.tensor,
    scratch: tl.tuple,
    M: tl.constexpr,
    LOADED_ROWS: tl.constexpr,
    TRAITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Merge the partial results of the sequence in one slot of `scratch.records`, `LOADED_ROWS` scratch rows at a time.

    It also writes the rows that `split_kv` leaves out: the padding, and the sequences that break a bound.
    """
    slot = tl.program_id(2)
    await_previous_kernel(OVERLAP)
    record = [tl.load(scratch.records + 4 * (1 + slot) + field) for field in (0, 1, 2, 3)]
    any_broken = tl.load(scratch.records) != 0
    queries, in_order = query_start(p.batch, slot + 1) - query_start(p.batch, slot), tl.full((), 1, tl.int1)
    if any_broken:
        _, queries, _, _ = locate(p.batch, slot)
        in_order = starts_ascend(p.sparse_batch if len(p.sparse_batch) > 0 else p.batch)
        if len(p.sparse_batch) == 0 and in_order:  # otherwise `fill_padding` marks every row
            mark_broken(p, TRAITS)
    has_record = in_order & ((scratch.by_sequence == 0) | ((queries > 0) & (queries <= max_short)))
    if has_record & (record[3] >= LOADED_ROWS // 2):
        _combine_rows(p, scratch, record, 1, LOADED_ROWS, M, TRAITS)
    elif has_record & (record[3] > 0):
        _combine_rows(p, scratch, record, LOADED_ROWS // 4, 4, M, TRAITS)
    if (p.batch.q_starts.kind != 0) | ~in_order:
        fill_padding(p, in_order, TRAITS)
