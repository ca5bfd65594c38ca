"""Attention for long queries, with one program for each tile of rows and KV head, or for each KV split of one."""

import triton
import triton.language as tl

from hal_cuda.attention.records import WORK_TILE_BYTES, WorkTile
from hal_cuda.attention.triton.epilogue import fill_padding, mark_broken, store_output, store_partial
from hal_cuda.attention.triton.keys import visible, visible_to_all
from hal_cuda.attention.triton.mainloop import attend, make_tile, new_accumulator
from hal_cuda.attention.triton.masks import tile_masks, within_ranges
from hal_cuda.common.triton_language import await_previous_kernel, divide
from hal_cuda.common.triton_sequences import find_tile, locate, starts_ascend

WORDS = tl.constexpr(WORK_TILE_BYTES // 4)


@triton.jit
def _describe_tile(
    p: tl.tuple, sequence: tl.tuple, row: tl.tensor, kv_head: tl.tensor, has_work: tl.tensor, M: tl.constexpr
) -> tuple[tl.tuple, tl.tuple, tl.tuple]:
    """Return the tile that starts at `row` of a sequence, and its bounds and masks for `attend`."""
    q_start, q_len, kv_len = sequence
    first_query, last_query = divide(row, p.group), tl.minimum(divide(row + M - 1, p.group), q_len - 1)
    earliest, latest = kv_len - q_len + first_query, kv_len - q_len + last_query
    queries = tl.where(has_work, last_query - first_query + 1, 0)
    low, high = within_ranges(p, visible(p, earliest, latest, kv_len), q_start + first_query, queries, queries, M)
    unmasked_low, unmasked_high = visible_to_all(p, earliest, latest, kv_len)
    tile = make_tile(p, sequence, row + tl.arange(0, M), kv_head)
    masks = tile_masks(p, tile[0], tile[3] & has_work, q_len, kv_len)
    return tile, (low, high, unmasked_low, unmasked_high), masks


@triton.jit
def own_tile(p: tl.tuple, max_short: tl.tensor, band: tl.tensor, M: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return whether this program has work, its sequence, table row, KV head and tile, and `attend`'s bounds and masks.

    Grid axis 0 is the tiles times the `band` KV heads of a band, and axis 1 is the bands. A band's keys stay in L2
    while its tiles run.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # late queries see the most keys, so they start first
    kv_head = tl.program_id(1) * band + program % band
    b, row = find_tile(p.batch, program // band, p.group.value, M)
    q_start, q_len, kv_len, table_row = locate(p.batch, b)
    has_work = (q_len > max_short) & (row >= 0) & (divide(row, p.group) < q_len) & (kv_head < p.kv_heads)
    tile, bounds, masks = _describe_tile(p, (q_start, q_len, kv_len), row, kv_head, has_work, M)
    return has_work, b, table_row, kv_head, tile, bounds, masks


@triton.jit
def q_tiled(
    p: tl.tuple, max_short: tl.tensor, band: tl.tensor, M: tl.constexpr, N: tl.constexpr, TRAITS: tl.constexpr
) -> None:
    """Attend for the sequences with more than `max_short` queries, and mark those that break a bound."""
    has_work, _, table_row, kv_head, tile, bounds, masks = own_tile(p, max_short, band, M)
    if has_work:
        acc = new_accumulator(M, TRAITS)
        acc = attend(p, None, table_row, kv_head, tile, acc, bounds, masks, N, TRAITS)
        store_output(p, kv_head, tile, acc, 0, TRAITS)
    mark_broken(p, TRAITS)


@triton.jit
def attend_work_tile(
    p: tl.tuple,
    queue: tl.tensor,
    partials: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    TRAITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attend for one `WorkTile` from `build_work_queue`. The GPU starts programs in order, and so the longest first."""
    await_previous_kernel(OVERLAP)
    is_queued, words = tl.program_id(0) < tl.load(queue + 1), queue + (1 + tl.program_id(0)).to(tl.int64) * WORDS
    fields: tl.tuple = ()
    for field in tl.static_range(WORDS):
        fields += (tl.load(words + field, is_queued, 0),)
    work = WorkTile(*fields)
    if work.block_begin < work.block_end:
        sequence = work.q_start, work.q_len, work.kv_len
        tile, bounds, masks = _describe_tile(p, sequence, work.first_row, work.kv_head, is_queued, M)
        low, high = tl.maximum(bounds[0], work.block_begin * N), tl.minimum(bounds[1], work.block_end * N)
        bounds = low, high, bounds[2], bounds[3]
        acc = new_accumulator(M, TRAITS)
        acc = attend(p, None, work.table_row, work.kv_head, tile, acc, bounds, masks, N, TRAITS)
        if work.partial_row >= 0:
            store_partial(partials, work.partial_row + tl.arange(0, M), tile[3], acc, 0, TRAITS)
        else:
            store_output(p, work.kv_head, tile, acc, 0, TRAITS)


@triton.jit
def write_padding(p: tl.tuple, TRAITS: tl.constexpr) -> None:
    """Write the rows past the last query, if no split-KV launch follows `q_tiled` to do so."""
    fill_padding(p, starts_ascend(p.batch), TRAITS)
