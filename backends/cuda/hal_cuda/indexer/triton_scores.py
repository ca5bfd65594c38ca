"""The indexer's scores, spread evenly over the chip. `p` is a `problem.Inputs`, and `w` a `problem.Window`.

Each sequence's queries are cut into tiles, and its keys into blocks. All tiles' blocks are laid end to end and cut into
equal shares, from the lengths on the device. So the work follows the sequences and not the table's width, one long
sequence among short ones is as fast as an even batch, and a captured graph suits any later lengths.
"""

import triton
import triton.language as tl

from hal_cuda.attention.triton_sequences import keys_before, locate, query_start
from hal_cuda.indexer.triton_tile import score_tile
from hal_cuda.jit.language import await_previous_kernel, steps

SEARCH = tl.constexpr(128)  # sequences looked at in one step
LEAD = tl.constexpr(2)  # what it costs to start a tile, in blocks. It also gives a tile without keys an owner


@triton.jit
def _end(p: tl.tuple, keys: tl.tensor) -> tl.tensor:
    """Of a row that scores that many keys on all ranks."""
    return keys_before(p.batch.shard, tl.maximum(keys, 0))


@triton.jit
def _columns(p: tl.tuple, w: tl.tuple, keys: tl.tensor) -> tl.tensor:
    """How many of the window's columns such a row needs."""
    end = _end(p, keys)
    return tl.where(end > w.short, tl.maximum(tl.minimum(end, w.stop_column) - w.first_column, 0), 0)


@triton.jit
def _survey(p: tl.tuple, w: tl.tuple, b: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Of the sequences `b`, within the window: how many tiles, the blocks of each, and the range of rows.

    Then what to add to a row for the number of keys that it scores on all ranks, and the home of the keys.
    """
    first, count, keys, home = locate(p.batch, b)
    shift = tl.minimum(keys, p.longest) - count - first + 1
    first, stop = tl.maximum(first, w.first_row), tl.minimum(first + count, w.stop_row)
    tiles = tl.cdiv(tl.maximum(stop - first, 0), F.queries)
    return tiles, LEAD + tl.cdiv(_columns(p, w, stop - 1 + shift), F.keys), first, stop, shift, home


@triton.jit
def _work(p: tl.tuple, w: tl.tuple, start: tl.tensor, F: tl.constexpr) -> tl.tensor:
    survey = _survey(p, w, start + tl.arange(0, SEARCH), F)
    return survey[0] * survey[1]


@triton.jit
def _find_share(p: tl.tuple, w: tl.tuple, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's first sequence, and its range of blocks, counted from where that sequence starts."""
    zero = tl.full((), 0, tl.int32)
    ends = tl.cumsum(_work(p, w, zero, F))
    passed = tl.max(ends)
    total = passed
    for start in steps(SEARCH, p.batch.size, SEARCH):
        total += tl.sum(_work(p, w, start, F))
    share, shares = tl.program_id(0).to(tl.uint64), tl.num_programs(0).to(tl.uint64)
    begin = (total.to(tl.uint64) * share // shares).to(tl.int32)
    end = (total.to(tl.uint64) * (share + 1) // shares).to(tl.int32)

    b, at, start = tl.sum((ends <= begin).to(tl.int32)), tl.max(tl.where(ends <= begin, ends, 0)), zero + SEARCH
    while (passed <= begin) & (start < p.batch.size):
        ends = passed + tl.cumsum(_work(p, w, start, F))
        b, at = b + tl.sum((ends <= begin).to(tl.int32)), tl.max(tl.where(ends <= begin, ends, at))
        passed, start = tl.max(ends), start + SEARCH
    return b, begin - at, end - at


@triton.jit
def _write_ends(w: tl.tuple, rows: tl.tensor, ends: tl.tensor, mask: tl.tensor) -> None:
    cells = (w.ends + 4 * (rows - w.first_row).to(tl.int64)).to(tl.pointer_type(tl.int32))
    tl.store(cells, ends, mask=mask & (w.ends != 0))


@triton.jit
def score_shares(p: tl.tuple, w: tl.tuple, F: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    """`F` is a `form.Form`."""
    await_previous_kernel(OVERLAP)
    b, begin, end = _find_share(p, w, F)
    while (begin < end) & (b < p.batch.size):
        tiles, length, first, stop, shift, home = _survey(p, w, b, F)
        while begin < tl.minimum(end, tiles * length):
            tile = begin // length
            low, high = begin - tile * length, tl.minimum(end - tile * length, length)
            begin += high - low
            # Late queries score the most keys. Taken in turn with early ones, they even out a share.
            token = first + F.queries * tl.where(tile % 2 == 0, tiles - 1 - tile // 2, tile // 2)
            count = tl.minimum(stop - token, F.queries)
            if low == 0:
                rows = token + tl.arange(0, F.queries)
                _write_ends(w, rows, _end(p, rows + shift), rows < stop)
            start = w.first_column + tl.maximum(low - LEAD, 0) * F.keys
            last = w.first_column + tl.minimum(_columns(p, w, token + count - 1 + shift), (high - LEAD) * F.keys)
            if start < last:
                if F.all_heads > F.heads:
                    for head in steps(0, F.all_heads, F.heads):
                        score_tile(p, w, home, token, count, head, start, last, F)
                        tl.debug_barrier()
                else:
                    score_tile(p, w, home, token, count, 0, start, last, F)
        b, begin, end = b + 1, begin - tiles * length, end - tiles * length

    if w.ends != 0:
        padding = tl.maximum(query_start(p.batch, p.batch.size), w.first_row)
        for row in steps(padding + tl.program_id(0) * SEARCH, w.stop_row, tl.num_programs(0) * SEARCH):
            rows = row + tl.arange(0, SEARCH)
            _write_ends(w, rows, tl.zeros_like(rows), rows < w.stop_row)
