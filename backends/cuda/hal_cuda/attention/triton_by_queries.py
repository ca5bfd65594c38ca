"""Attention for sequences with many queries: a program for each tile of queries and cache head.

The host does not know the lengths, so it launches one tile per sequence more than the queries could fill. Sequence b
owns the tiles from `q_starts[b] * group // M + b` on, which is always enough, and needs no running sum to find.
"""

import triton
import triton.language as tl

from hal_cuda.attention.triton_sequences import locate, query_start, unpack, visible
from hal_cuda.attention.triton_tile import attend, finish
from hal_cuda.jit.language import divide, steps

SEARCH = tl.constexpr(256)  # sequences looked at in one step


@triton.jit
def _first_tile(p: tl.tuple, b: tl.tensor, M: tl.constexpr) -> tl.tensor:
    return (query_start(p, b).to(tl.int64) * p.group.value // M).to(tl.int32) + b


@triton.jit
def by_queries(
    p: tl.tuple,
    few: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    ALIGNED: tl.constexpr,
    BIASED: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> None:
    """Leaves out the sequences with at most `few` queries."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # late queries see the most keys, so they start first
    index, kv_head = program // p.kv_heads, program % p.kv_heads
    b = tl.full((), -1, tl.int32)
    for start in steps(0, p.sequences, SEARCH):
        others = start + tl.arange(0, SEARCH)
        b += tl.sum(((others < p.sequences) & (_first_tile(p, others, M) <= index)).to(tl.int32))
    b = tl.maximum(b, 0)

    first, count, keys, home = locate(p, b)
    row = (index - _first_tile(p, b, M)) * M
    first_query = divide(row, p.group)
    if (count > few) & (row >= 0) & (first_query < count):
        queries, heads = unpack(p, row + tl.arange(0, M), kv_head)
        last_query = tl.minimum(divide(row + M - 1, p.group), count - 1)
        earliest, latest = keys - count + first_query, keys - count + last_query
        low, high = visible(p, earliest, latest, keys)
        plain = visible(p, latest, earliest, keys)
        tile = first + queries, heads, keys - count + queries, queries < count
        sums = attend(p, home, kv_head, tile, low, high, plain, N, DK, DV, ALIGNED, BIASED, NATIVE_FP8, ONCE=False)
        finish(p, kv_head, tile, sums, DV, ALIGNED)
