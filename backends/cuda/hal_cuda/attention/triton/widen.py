"""The kernel that widens the FP8 keys of some sequences into scratch memory. `attention.widening` says when and why.

It selects the sequences with enough queries, in order, for as long as they fit, and lays their keys end to end. Every
program makes that selection itself, and then takes its turn at each selected sequence's blocks of keys.
"""

import triton
import triton.language as tl

from hal_cuda.attention.triton.keys import read, visible
from hal_cuda.attention.triton.mainloop import read_scale
from hal_cuda.common.sequences import UNBOUNDED as UNBOUNDED_INT
from hal_cuda.common.triton_language import await_previous_kernel, nan, narrow, spread, steps
from hal_cuda.common.triton_sequences import SEARCH, existing, inspect, keys_before, lacks_page, pages_of, places_of

UNBOUNDED = tl.constexpr(UNBOUNDED_INT)


@triton.jit
def _store(
    target: tl.tuple, rows: tl.tensor, head: tl.tensor, chunks: tl.tuple, mask: tl.tensor, SIZE: tl.constexpr
) -> None:
    CHUNK: tl.constexpr = chunks[0].shape[1]
    start = target.pointer + rows.to(tl.int64) * target.token + head.to(tl.int64) * target.head
    for index in tl.static_range(len(chunks)):
        there = mask[:, None] & (tl.arange(0, CHUNK) < SIZE - index * CHUNK)[None, :]
        values = narrow(chunks[index], target.pointer.dtype.element_ty)
        tl.store(spread(start + index * CHUNK, 1, CHUNK, True), values, mask=there)


@triton.jit
def _widen_block(
    p: tl.tuple,
    wide: tl.tuple,
    table_row: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    keys: tl.tensor,
    wanted: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    """Widen one head's `wanted` keys of a sequence whose first key goes to the row `start`.

    Of the cache's scales, only the tile scales and the sign of `k_scale` are applied. A key in a missing page becomes
    NaN, and so does the result of each query that sees it.
    """
    batch = p.sparse_batch if len(p.sparse_batch) > 0 else p.batch
    location = existing(batch, pages_of(batch, table_row, keys, wanted)), places_of(batch, keys), head * 0
    is_missing = lacks_page(batch, table_row, keys, wanted)
    there, rows = wanted & ~is_missing, start + keys
    k = read(p.k, p.tile_scales, head, location, there, tl.float32, TRAITS.key_size, TRAITS)
    if len(p.v) > 0:
        v = read(p.v, (), head, location, there, tl.float32, TRAITS.value_size, TRAITS)
        _store(wide.other, rows, head, v, wanted, TRAITS.value_size)
    elif TRAITS.rope_size > 0:
        rope = read(p.k_rope, (), head, location, there, tl.float32, TRAITS.rope_size, TRAITS)
        _store(wide.other, rows, head, rope, wanted, TRAITS.rope_size)
    factors = tl.where(is_missing, nan(), tl.where(read_scale(p.k_scale, head) < 0, -1.0, 1.0))[:, None]
    _store(wide.k, rows, head, [chunk * factors for chunk in k], wanted, TRAITS.key_size)


@triton.jit
def _pick(values: tl.tensor, is_own: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_own, values, 0))


@triton.jit
def widen_keys(
    p: tl.tuple, wide: tl.tuple, min_queries: tl.tensor, N: tl.constexpr, TRAITS: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """Fill `wide`, a `WideCache`. A sequence that is not selected gets a length and a start that break a bound."""
    await_previous_kernel(OVERLAP)
    batch = p.sparse_batch if len(p.sparse_batch) > 0 else p.batch
    used, turn, programs = tl.full((), 0, tl.int64), tl.program_id(0), tl.num_programs(0)
    for first in steps(0, batch.size, SEARCH):
        b = first + tl.arange(0, SEARCH)
        _, q_len, kv_len, table_row, broken = inspect(batch, b)
        is_wanted = (q_len >= min_queries) & ~broken
        high = tl.where(is_wanted, keys_before(batch.shard, kv_len), 0)
        low = high * 0 if len(p.sparse_batch) > 0 else visible(p, kv_len - q_len, kv_len - 1, kv_len)[0]
        ends = used + tl.cumsum(high.to(tl.int64))
        used, starts, pending = tl.max(ends), (ends - high).to(tl.int32), is_wanted & (ends <= wide.capacity)
        if tl.program_id(0) == 0:
            tl.store(wide.selected + b, pending.to(tl.int32), mask=b < batch.size)
            tl.store(wide.kv_starts + b, tl.where(pending, starts, -1), mask=b < batch.size)
            tl.store(wide.kv_lens + b, tl.where(pending, kv_len, UNBOUNDED), mask=b < batch.size)
        blocks = tl.where(pending, tl.cdiv(high - low, N) * p.kv_heads, 0)
        first_blocks = (turn + programs - (tl.cumsum(blocks) - blocks) % programs) % programs
        turn = (turn + programs - tl.sum(blocks) % programs) % programs
        pending = first_blocks < blocks  # a program visits only the sequences in which it has a block
        for _sequence in steps(0, tl.sum(pending.to(tl.int32))):
            is_own = b == tl.min(tl.where(pending, b, UNBOUNDED))
            pending &= ~is_own
            own_low, own_high = _pick(low, is_own), _pick(high, is_own)
            own_row, own_start = _pick(table_row, is_own), _pick(starts, is_own)
            for block in steps(_pick(first_blocks, is_own), tl.cdiv(own_high - own_low, N) * p.kv_heads, programs):
                keys = own_low + block // p.kv_heads * N + tl.arange(0, N)
                _widen_block(p, wide, own_row, own_start, block % p.kv_heads, keys, keys < own_high, TRAITS)
