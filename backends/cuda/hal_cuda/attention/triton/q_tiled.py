"""Attention for long queries, with one program for each tile of rows and KV head."""

import triton
import triton.language as tl

from hal_cuda.attention.triton.epilogue import fill_padding, mark_broken, store_output
from hal_cuda.attention.triton.keys import visible, visible_to_all
from hal_cuda.attention.triton.mainloop import attend, make_tile, new_accumulator
from hal_cuda.common.triton_language import divide
from hal_cuda.common.triton_sequences import find_tile, locate, starts_ascend


@triton.jit
def own_tile(p: tl.tuple, max_short: tl.tensor, band: tl.tensor, M: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return whether this program has work, its sequence, table row, KV head and tile, and the bounds for `attend`.

    Grid axis 0 is the tiles times the `band` KV heads of a band, and axis 1 is the bands. A band's keys stay in L2
    while its tiles run.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # late queries see the most keys, so they start first
    kv_head = tl.program_id(1) * band + program % band
    b, row = find_tile(p.batch, program // band, p.group.value, M)
    q_start, q_len, kv_len, table_row = locate(p.batch, b)
    first_query, last_query = divide(row, p.group), tl.minimum(divide(row + M - 1, p.group), q_len - 1)
    earliest, latest = kv_len - q_len + first_query, kv_len - q_len + last_query
    low, high = visible(p, earliest, latest, kv_len)
    unmasked_low, unmasked_high = visible_to_all(p, earliest, latest, kv_len)
    tile = make_tile(p, (q_start, q_len, kv_len), row + tl.arange(0, M), kv_head)
    has_work = (q_len > max_short) & (row >= 0) & (first_query < q_len) & (kv_head < p.kv_heads)
    return has_work, b, table_row, kv_head, tile, (low, high, unmasked_low, unmasked_high)


@triton.jit
def q_tiled(
    p: tl.tuple, max_short: tl.tensor, band: tl.tensor, M: tl.constexpr, N: tl.constexpr, TRAITS: tl.constexpr
) -> None:
    """Attend for the sequences with more than `max_short` queries, and mark those that break a bound."""
    has_work, _, table_row, kv_head, tile, bounds = own_tile(p, max_short, band, M)
    if has_work:
        acc = attend(p, None, table_row, kv_head, tile, new_accumulator(M, TRAITS), bounds, N, TRAITS, PROMOTE=True)
        store_output(p, kv_head, tile, acc, 0, TRAITS)
    mark_broken(p, TRAITS)


@triton.jit
def write_padding(p: tl.tuple, TRAITS: tl.constexpr) -> None:
    """Write the rows past the last query, if no split-KV launch follows `q_tiled` to do so."""
    fill_padding(p, starts_ascend(p.batch), TRAITS)
