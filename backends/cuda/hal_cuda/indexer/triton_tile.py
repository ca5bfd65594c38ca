"""The scores of a tile of one sequence's queries, for a range of its keys.

The queries and their weights stay on chip while the keys stream past. The MMA has keys as rows, and queries times heads
as columns. So the four threads of a quad hold all the terms of a score, and add them at two instructions per term. The
order of that sum is spelled out, so that it is the same for every tile, row and column.

`params` is a `params.Inputs`, `window` a `params.Window`, and `TRAITS` a `traits.Traits`.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import add_offset, dot, nan, spread, steps, widen_fp8
from hal_cuda.common.triton_sequences import existing, is_missing, pages_of, places_of


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    """Load the rows of queries or keys that `mask` names, and convert them to the MMA's dtype."""
    mask = mask[:, None]
    if TRAITS.block_d != TRAITS.head_size:
        mask &= (tl.arange(0, TRAITS.block_d) < TRAITS.head_size)[None, :]
    block = tl.load(pointers, mask=mask, other=0.0)
    if block.dtype == tl.uint8:
        if TRAITS.mma_dtype == "fp8e4nv":
            block = block.to(tl.float8e4nv, bitcast=True)
        else:
            block = widen_fp8(block, tl.dtype(TRAITS.mma_dtype), TRAITS.native_fp8)
    return block


@triton.jit
def _to_fragments(x: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    """Reshape `[keys, queries * heads]` to `[keys, queries, 4, heads / 4]`, by thread of the accumulator's quads."""
    x = x.reshape(x.shape[0], TRAITS.tile_queries, TRAITS.tile_heads // 8, 4, 2).permute(0, 1, 3, 2, 4)
    return x.reshape(x.shape[0], TRAITS.tile_queries, 4, TRAITS.tile_heads // 4)


@triton.jit
def _add_terms(products: tl.tensor, weights: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Add `weights * products` to `total`, one term at a time along the last axis."""
    KEYS: tl.constexpr = products.shape[0]
    QUERIES: tl.constexpr = products.shape[1]
    HALF: tl.constexpr = products.shape[3] // 2
    even, odd = tl.split(products.reshape(KEYS, QUERIES, 4, HALF, 2))
    even_weights, odd_weights = tl.split(weights.reshape(1, QUERIES, 4, HALF, 2))
    if HALF == 1:
        total = tl.fma(odd, odd_weights, tl.fma(even, even_weights, total))
    else:
        total = _add_terms(odd, odd_weights, _add_terms(even, even_weights, total))
    return total


@triton.jit
def _sum_heads(products: tl.tensor, weights: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    """Return the weighted sum of the ReLUs over the heads, as `[queries, keys]`.

    The four threads' partial sums meet in shared memory, which costs less than the shuffles of `tl.sum`.
    """
    products = _to_fragments(tl.maximum(products, 0.0, tl.PropagateNan.ALL), TRAITS)
    sums = _add_terms(products, weights, tl.zeros((TRAITS.tile_keys, TRAITS.tile_queries, 4, 1), tl.float32))
    even, odd = tl.split(sums.reshape(TRAITS.tile_keys, TRAITS.tile_queries, 2, 2))
    even, odd = tl.split(even + odd)
    return tl.trans(even + odd)


@triton.jit
def _load_queries(
    params: tl.tuple, token: tl.tensor, count: tl.tensor, first_head: tl.tensor, TRAITS: tl.constexpr
) -> tl.tuple:
    """Load a tile of queries and their weights. Both are 0 for the queries and heads that pad the tile."""
    columns = tl.arange(0, TRAITS.tile_queries * TRAITS.tile_heads)
    query, head = columns // TRAITS.tile_heads, first_head + columns % TRAITS.tile_heads
    real, tokens, heads = (query < count) & (head < TRAITS.num_heads), (token + query).to(tl.int64), head.to(tl.int64)
    q = (
        params.q.start
        + tokens * params.q.strides[0]
        + heads * (TRAITS.head_size if TRAITS.dense else params.q.strides[1])
    )
    weights = (
        params.weights.start
        + tokens * params.weights.strides[0]
        + heads * (1 if TRAITS.dense else params.weights.strides[1])
    )
    q = _load(spread(q, params.q.strides[2], TRAITS.block_d, TRAITS.dense), real, TRAITS)
    return q, _to_fragments(tl.load(weights, mask=real, other=0.0)[None, :], TRAITS)


@triton.jit
def _look_up_pages(
    params: tl.tuple, table_row: tl.tensor, first: tl.tensor, end: tl.tensor, TRAITS: tl.constexpr
) -> tl.tuple:
    """Return the pages of a block of keys, and their offsets there.

    If all share a page, these are the first key's. Otherwise the last key stands in for those past the end.
    """
    keys = first if TRAITS.tile_in_one_page else tl.minimum(first + tl.arange(0, TRAITS.tile_keys), end - 1)
    pages = pages_of(params.batch, table_row, keys, first < end, TRAITS.whole_tiles)
    return pages, places_of(params.batch, keys)


@triton.jit
def _pointers(
    part: tl.tuple, pages: tl.tensor, offsets: tl.tensor, SIZE: tl.constexpr, TRAITS: tl.constexpr
) -> tl.tensor:
    """Return pointers to a block of keys or of their scales, which have `SIZE` elements each."""
    if TRAITS.dense:
        pointers = part.start + add_offset(0, pages, part.strides[0]) + offsets.to(tl.uint32).to(tl.int64) * SIZE
    else:
        pointers = part.start + pages.to(tl.int64) * part.strides[0] + offsets.to(tl.int64) * part.strides[1]
    return pointers


@triton.jit
def _load_keys(params: tl.tuple, location: tl.tuple, count: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    """Load a block with `count` keys left. Repeating the last one takes fewer instructions than a mask.

    A key is a row of the MMA, so whatever a whole tile holds past the last key reaches no stored score.
    """
    pages, offsets = existing(params.batch, location[0]), location[1]
    rows, last = tl.arange(0, TRAITS.tile_keys), tl.minimum(count, TRAITS.tile_keys) - 1
    if TRAITS.tile_in_one_page and TRAITS.dense:  # one 64-bit address will do
        channels = tl.arange(0, TRAITS.block_d)[None, :]
        elements = rows[:, None] * TRAITS.head_size + channels
        if not TRAITS.whole_tiles:
            elements = tl.minimum(elements, last * TRAITS.head_size + channels)
        pointers = _pointers(params.keys, pages, offsets, TRAITS.head_size, TRAITS) + elements
        pointers = tl.max_contiguous(tl.multiple_of(pointers, [1, 16]), [1, TRAITS.block_d])
    else:
        offsets = offsets + tl.minimum(rows, last) if TRAITS.tile_in_one_page else offsets
        pointers = _pointers(params.keys, pages, offsets, TRAITS.head_size, TRAITS)
        pointers = spread(pointers, params.keys.strides[2], TRAITS.block_d, TRAITS.dense)
    return _load(pointers, tl.full((TRAITS.tile_keys,), 1, tl.int1), TRAITS)


@triton.jit
def _load_scales(params: tl.tuple, location: tl.tuple, count: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    """Load the scales of a block with `count` keys left. A key in a missing page gets NaN, and so do its scores."""
    pages, offsets = location
    columns = tl.arange(0, TRAITS.tile_keys)
    is_there = (columns < count) & ~is_missing(params.batch, pages)
    if params.keys.start.dtype.element_ty == tl.uint8:
        offsets = offsets + columns if TRAITS.tile_in_one_page else offsets
        scales = tl.load(_pointers(params.scales, pages, offsets, 1, TRAITS), mask=is_there, other=nan())
    else:
        scales = tl.where(is_there, 1.0, nan())
    return scales


@triton.jit
def score_tile(
    params: tl.tuple,
    window: tl.tuple,
    table_row: tl.tensor,
    token: tl.tensor,
    count: tl.tensor,
    first_head: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    TRAITS: tl.constexpr,
) -> None:
    """Score the keys `[start, end)` for `count` queries from `token` on, over `TRAITS.tile_heads` heads.

    If `first_head` is above 0, add to the scores that earlier heads have written.
    """
    # Pages and scales are loaded one block ahead by hand, as Triton pipelines only the loads that feed an MMA.
    next_location = _look_up_pages(params, table_row, start, end, TRAITS)
    q, weights = _load_queries(params, token, count, first_head, TRAITS)
    next_scales = _load_scales(params, next_location, end - start, TRAITS)

    rows, columns = tl.arange(0, TRAITS.tile_queries)[:, None], tl.arange(0, TRAITS.tile_keys)
    stride = 1 if TRAITS.dense else window.out.strides[1].to(tl.int64)
    out = (
        window.out.start
        + (token - window.first_row + rows).to(tl.int64) * window.out.strides[0]
        + columns[None, :] * stride
    )
    for first in steps(start, end, TRAITS.tile_keys):
        location, scales, in_range = next_location, next_scales, columns < end - first
        next_location = _look_up_pages(params, table_row, first + TRAITS.tile_keys, end, TRAITS)
        next_scales = _load_scales(params, next_location, end - first - TRAITS.tile_keys, TRAITS)
        keys = _load_keys(params, location, end - first, TRAITS)
        scores = _sum_heads(dot(keys, tl.trans(q)), weights, TRAITS) * scales[None, :]
        pointers, mask = out + (first - window.first_column) * stride, (rows < count) & in_range[None, :]
        if TRAITS.num_heads > TRAITS.tile_heads:
            scores += tl.load(pointers, mask=mask & (first_head > 0), other=0.0)
        tl.store(pointers, scores, mask=mask)
