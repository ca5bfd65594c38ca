"""Where a sequence's queries lie, and which keys they see. `p` is a `problem.Problem` in all device code.

The heads that share a cache head are packed into rows: row r of a sequence is its query `r // group`, in head
`r % group` of that group.
"""

import triton
import triton.language as tl

from hal_cuda.jit.language import divide, read_index


@triton.jit
def _read_start(p: tl.tuple, b: tl.tensor) -> tl.tensor:
    b = tl.minimum(b, p.sequences)
    return read_index(p.q_starts, b, b >= 0, b * p.each)


@triton.jit
def _within(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(x, most), 0)


@triton.jit
def query_start(p: tl.tuple, b: tl.tensor) -> tl.tensor:
    """Where the queries of the sequences `b` start; from the last one on, where the padding does."""
    return _within(_read_start(p, b), p.tokens)


@triton.jit
def locate(p: tl.tuple, b: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Of the sequences `b`: the first query, the numbers of queries and of keys, and the home of the keys.

    That is a row of the table, or else a first token. A sequence past the last, or with no such home, has no keys.
    """
    real = b < p.sequences
    # All four loads are under way before the first is needed.
    first, stop = _read_start(p, b), _read_start(p, b + 1)
    keys, home = read_index(p.kv_lens, b, real, 0), read_index(p.homes, b, real, b)
    first, stop = _within(first, p.tokens), _within(stop, p.tokens)
    room = tl.where(p.table.address != 0, p.reach, p.reach - home)
    return (
        first,
        tl.maximum(stop - first, 0),
        tl.where((home >= 0) & (home < p.home_count), _within(keys, room), 0),
        home,
    )


@triton.jit
def visible(p: tl.tuple, first: tl.tensor, last: tl.tensor, keys: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range of keys that some query at the positions `first` to `last` sees; with the two swapped, that all see."""
    low = tl.maximum(first, p.behind) - p.behind  # in this order, an unbounded window does not overflow
    return low, tl.maximum(tl.minimum(last, keys - 1 - p.ahead) + p.ahead + 1, low)


@triton.jit
def unpack(p: tl.tuple, rows: tl.tensor, kv_head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's query within its sequence, and its head."""
    queries = divide(rows, p.group)
    return queries, rows + (kv_head - queries) * p.group.value
