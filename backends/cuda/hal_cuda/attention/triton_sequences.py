"""Where a sequence's queries lie, and which keys they see. `p` is a `problem.Problem` in all device code.

The heads that share a cache head are packed into rows: row r of a sequence is its query `r // group`, in head
`r % group` of that group.
"""

import triton
import triton.language as tl

from hal_cuda.jit.language import divide, read_index


@triton.jit
def query_start(p: tl.tuple, b: tl.tensor) -> tl.tensor:
    """Where the queries of the sequences `b` start; from the last one on, where the padding does."""
    b = tl.minimum(b, p.sequences)
    even = b * p.each
    return tl.minimum(read_index(p.q_starts, b, b >= 0, even), p.tokens)


@triton.jit
def locate(p: tl.tuple, b: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first query, the number of queries and the number of keys of the sequences `b`. None past the last."""
    real = b < p.sequences
    first = query_start(p, b)
    room = tl.maximum(p.reach - read_index(p.kv_starts, b, real, 0), 0)
    keys = tl.minimum(read_index(p.kv_lens, b, real, 0), room)
    return first, tl.maximum(query_start(p, b + 1) - first, 0), keys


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
