"""Attention for sequences with few queries, which would leave the chip idle if each got one program.

The sequences' blocks of keys are laid end to end and cut into equal shares, from the lengths on the device. So one long
sequence among short ones is as fast as an even batch, and a captured graph suits any later lengths. A share may cover
many sequences, but only its first and its last can be cut. For those it leaves partial sums, which `join` adds up.

Each share has a program for every lane: a cache head, or a tile of one if its rows need several. The lanes read the
same pages at about the same time.
"""

import triton
import triton.language as tl

from hal_cuda.attention.triton_sequences import locate, query_start, unpack, visible
from hal_cuda.attention.triton_tile import NEVER, attend, finish, finite, write
from hal_cuda.jit.language import await_previous_kernel, padded, spread, steps

SEARCH = tl.constexpr(128)  # sequences looked at in one step


@triton.jit
def _cost(p: tl.tuple, count: tl.tensor, keys: tl.tensor, few: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Of sequences with that many queries and keys, in blocks."""
    low, high = visible(p, keys - count, keys - 1, keys)
    blocks = tl.where(high > low, (high - 1) // N + 1 - low // N, 1)  # one without keys needs an owner too
    return tl.where((count > 0) & (count <= few), blocks, 0)


@triton.jit
def _work(p: tl.tuple, b: tl.tensor, few: tl.tensor, N: tl.constexpr) -> tl.tensor:
    _, count, keys, _ = locate(p, b)
    return _cost(p, count, keys, few, N)


@triton.jit
def _boundary(share: tl.tensor, shares: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Where a share starts. Rounding does not add up, so an even batch is cut no more than it must be."""
    return (total.to(tl.uint64) * tl.minimum(share, shares).to(tl.uint64) // shares.to(tl.uint64)).to(tl.int32)


@triton.jit
def _owner(block: tl.tensor, shares: tl.tensor, total: tl.tensor) -> tl.tensor:
    return (((block + 1).to(tl.uint64) * shares.to(tl.uint64) - 1) // total.to(tl.uint64)).to(tl.int32)


@triton.jit
def _find_share(p: tl.tuple, few: tl.tensor, N: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The shares in use and all their work; this share's range, its first sequence, and where that one starts."""
    zero = tl.full((), 0, tl.int32)
    ends = tl.cumsum(_work(p, tl.arange(0, SEARCH), few, N))
    passed = tl.max(ends)
    total = passed
    for start in steps(SEARCH, p.sequences, SEARCH):
        total += tl.sum(_work(p, start + tl.arange(0, SEARCH), few, N))
    shares = tl.minimum(tl.num_programs(2), tl.maximum(total, 1))
    begin, end = _boundary(tl.program_id(2), shares, total), _boundary(tl.program_id(2) + 1, shares, total)

    b, at, start = tl.sum((ends <= begin).to(tl.int32)), tl.max(tl.where(ends <= begin, ends, 0)), zero + SEARCH
    while (passed <= begin) & (start < p.sequences):
        ends = passed + tl.cumsum(_work(p, start + tl.arange(0, SEARCH), few, N))
        b, at = b + tl.sum((ends <= begin).to(tl.int32)), tl.max(tl.where(ends <= begin, ends, at))
        passed, start = tl.max(ends), start + SEARCH
    return shares, total, begin, end, b, at


@triton.jit
def _tile(p: tl.tuple, sequence: tl.tuple, rows: tl.tensor, M: tl.constexpr) -> tuple[tl.tensor, tl.tuple]:
    """This lane's cache head, and those of its rows in a sequence, as `attend` takes them."""
    first, count, keys = sequence
    lane, kv_heads = tl.program_id(0).to(tl.uint32), p.kv_heads.to(tl.uint32)
    kv_head = (lane % kv_heads).to(tl.int32)
    queries, heads = unpack(p, (lane // kv_heads).to(tl.int32) * M + rows, kv_head)
    return kv_head, (first + queries, heads, keys - count + queries, queries < count)


@triton.jit
def _cells(parts: tl.tuple, part: tl.tensor, rows: tl.tensor, DV: tl.constexpr) -> tl.tensor:
    """This lane's rows of a part: the values, top and weight. Share s has the parts 2s and 2s + 1, for its two ends."""
    return parts.sums + ((part * tl.num_programs(0) + tl.program_id(0)) * parts.rows + rows) * (padded(DV) + 4)


@triton.jit
def by_keys(
    p: tl.tuple,
    few: tl.tensor,
    parts: tl.tuple,
    M: tl.constexpr,
    N: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    ALIGNED: tl.constexpr,
    BIASED: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Takes the sequences with at most `few` queries. With no rows for parts, each stays whole, where it starts."""
    await_previous_kernel(OVERLAP)
    shares, total, begin, end, b, at = _find_share(p, few, N)
    share, may_cut = tl.program_id(2), parts.rows > 0
    zero = tl.full((), 0, tl.int32)
    cut_first, cut_count, later_parts = zero, zero, zero
    while (begin < end) & (at < end):
        first, count, keys, home = locate(p, b)
        work = _cost(p, count, keys, few, N)
        started, goes_on = at < begin, may_cut & (at + work > end)
        if (work > 0) & (may_cut | ~started):
            low, high = visible(p, keys - count, keys - 1, keys)
            plain = visible(p, keys - 1, keys - count, keys)
            origin = at - low // N  # where the sequence's block 0 would lie
            high = tl.where(goes_on, (end - origin) * N, high)
            low = tl.where(started, tl.maximum((begin - origin) * N, low), low)

            rows = tl.arange(0, M)
            kv_head, tile = _tile(p, (first, count, keys), rows, M)
            sums = attend(p, home, kv_head, tile, low, high, plain, N, DK, DV, ALIGNED, BIASED, NATIVE_FP8, ONCE=True)
            if started | goes_on:
                cells = _cells(parts, 2 * share + tl.where(started, 0, 1), rows, DV)
                tl.store(spread(cells, 1, padded(DV), True), sums[0], mask=tile[3][:, None])
                tl.store(cells + padded(DV), sums[1], mask=tile[3])
                tl.store(cells + padded(DV) + 1, sums[2], mask=tile[3])
            else:
                finish(p, kv_head, tile, sums, DV, ALIGNED)
            if goes_on & ~started:
                cut_first, cut_count, later_parts = first, count, _owner(at + work - 1, shares, total) - share
        at += work
        b += 1
    if tl.program_id(0) == 0:
        tl.store(parts.cuts + 3 * share, cut_first)
        tl.store(parts.cuts + 3 * share + 1, cut_count)
        tl.store(parts.cuts + 3 * share + 2, later_parts)


@triton.jit
def join(
    p: tl.tuple,
    parts: tl.tuple,
    M: tl.constexpr,
    PARTS: tl.constexpr,
    DV: tl.constexpr,
    ALIGNED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Finishes the sequence that starts in this share and was cut, a row at a time. Also fills the padding."""
    await_previous_kernel(OVERLAP)
    share = tl.program_id(2)
    cut = parts.cuts + 3 * share
    first, count, later_parts = tl.load(cut), tl.load(cut + 1), tl.load(cut + 2)
    for row in steps(tl.program_id(1), tl.where(later_parts > 0, parts.rows, 0), tl.num_programs(1)):
        kv_head, tile = _tile(p, (first, count, count), row + tl.arange(0, 1), M)
        total = tl.zeros((PARTS, padded(DV)), tl.float32)
        top, weight = tl.full((PARTS,), NEVER, tl.float32), tl.zeros((PARTS,), tl.float32)
        for start in steps(0, later_parts + 1, PARTS):
            index = start + tl.arange(0, PARTS)
            there = (index <= later_parts) & tile[3]
            cells = _cells(parts, 2 * (share + index) + tl.where(index == 0, 1, 0), row, DV)
            totals = tl.load(spread(cells, 1, padded(DV), True), mask=there[:, None], other=0.0)
            tops = tl.load(cells + padded(DV), mask=there, other=NEVER)
            weights = tl.load(cells + padded(DV) + 1, mask=there, other=0.0)
            new_top = tl.maximum(top, tops)
            shrink, shrinks = tl.exp2(top - finite(new_top)), tl.exp2(tops - finite(new_top))
            total = total * shrink[:, None] + totals * shrinks[:, None]
            top, weight = new_top, weight * shrink + weights * shrinks
        shrink = tl.exp2(top - finite(tl.max(top)))
        sums = (
            tl.sum(total * shrink[:, None], 0, True),
            tl.max(top, 0, keep_dims=True),
            tl.sum(weight * shrink, 0, True),
        )
        finish(p, kv_head, tile, sums, DV, ALIGNED)
    if p.q_starts.kind != 0:
        _fill_padding(p, DV, ALIGNED)


@triton.jit
def _fill_padding(p: tl.tuple, DV: tl.constexpr, ALIGNED: tl.constexpr) -> None:
    ROWS: tl.constexpr = 4
    first, heads = query_start(p, p.sequences), p.kv_heads * p.group.value
    count = (p.tokens - first) * heads
    program = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    for start in steps(program * ROWS, count, tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2) * ROWS):
        rows = start + tl.arange(0, ROWS)
        zeros, never = tl.zeros((ROWS, padded(DV)), tl.float32), tl.full((ROWS,), NEVER, tl.float32)
        write(p, first + rows // heads, rows % heads, rows < count, zeros, never, DV, ALIGNED)
