"""Merging partial attention results: an online softmax over the parts, with each part's LSE as its score.

A row is one head of one token. A program owns whole rows, and stores an element only once all its threads have read
that element of every part, so the result may alias one of the parts.

The kernel moves few bytes per thread, so its address arithmetic matters. Each thread therefore stays in one row, of
which it holds a vector of each chunk. A row's scalars are columns, `[ROWS, 1]`, which keeps them in the same threads.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import await_previous_kernel, narrow, own_rows, spread, steps

INF = tl.constexpr(float("inf"))


@triton.jit
def _lses(stack: tl.tuple, part: tl.tensor, tokens: tl.tensor, heads: tl.tensor) -> tl.tensor:
    part_stride, token_stride, head_stride = stack.lse_strides
    return (stack.lse + tl.cast(part, tl.int64) * part_stride + tokens * token_stride + heads * head_stride)[:, None]


@triton.jit
def _outs(stack: tl.tuple, part: tl.tensor, place: tl.tuple, ALIGNED: tl.constexpr) -> tl.tuple:
    """Return the pointers of each chunk."""
    tokens, heads, first, _, masks = place
    CHUNK: tl.constexpr = masks[0].shape[1]
    part_stride, token_stride, head_stride, stride = stack.out_strides
    stride = 1 if ALIGNED else stride
    start = stack.out + tl.cast(part, tl.int64) * part_stride + first.to(tl.int64) * stride
    rows = start + tokens * token_stride + heads * head_stride
    chunks: tl.tuple = ()
    for index in tl.static_range(len(masks)):
        chunks += (spread(rows + index * CHUNK * stride, stride, CHUNK, ALIGNED),)
    return chunks


@triton.jit
def _load(stack: tl.tuple, part: tl.tensor, place: tl.tuple, ALIGNED: tl.constexpr) -> tl.tuple:
    """Return a part's output and LSE. One that the stack lacks has an LSE of -inf."""
    tokens, heads, _, is_row, masks = place
    pointers, exists = _outs(stack, part, place, ALIGNED), part < stack.parts
    out: tl.tuple = ()
    for index in tl.static_range(len(masks)):
        out += (tl.load(pointers[index], mask=masks[index] & exists),)
    return out, tl.load(_lses(stack, part, tokens, heads), mask=is_row & exists, other=-INF)


@triton.jit
def _add(acc: tl.tuple, part: tl.tuple) -> tl.tuple:
    acc_o, old_max, row_sum = acc
    out, lse = part
    counts = tl.abs(lse) < INF
    lse = tl.where(counts, lse, -INF)
    row_max = tl.maximum(old_max, lse)
    base = tl.where(row_max == -INF, 0.0, row_max)
    rescale, weight = tl.exp(old_max - base), tl.exp(lse - base)
    added: tl.tuple = ()
    for index in tl.static_range(len(out)):
        added += (tl.fma(acc_o[index], rescale, weight * tl.where(counts, out[index].to(tl.float32), 0.0)),)
    return added, row_max, row_sum * rescale + weight


@triton.jit
def merge_rows(
    stacks: tl.tuple,
    result: tl.tuple,
    token_count: tl.tensor,
    head_count: tl.tuple,
    size: tl.tensor,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    LISTED: tl.constexpr,
    ALIGNED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Merge the parts of all `stacks` into `result`. Each is an `attention.merge.Stack`, of at most one if `LISTED`."""
    tokens, heads = own_rows(head_count, ROWS)
    is_row, channels = (tokens < token_count)[:, None], tl.arange(0, CHUNK)[None, :]
    if ALIGNED:
        size = size // 8 * 8  # no change, but the compiler learns that vectors fit
    await_previous_kernel(OVERLAP)
    for first in steps(0, size, 2 * CHUNK):
        masks = is_row & (first + channels < size), is_row & (first + CHUNK + channels < size)
        place, zeros = (tokens, heads, first, is_row, masks), tl.zeros([ROWS, CHUNK], tl.float32)
        acc = (zeros, zeros), tl.full([ROWS, 1], -INF, tl.float32), tl.zeros([ROWS, 1], tl.float32)
        for part in steps(0, 1 if LISTED else stacks[0].parts):
            loaded = [_load(stack, part, place, ALIGNED) for stack in stacks]  # all in flight at once
            for index in tl.static_range(len(stacks)):
                acc = _add(acc, loaded[index])
        acc_o, row_max, row_sum = acc
        row_sum = tl.maximum(row_sum, 1.0)  # the largest part has weight 1, so this changes only empty rows
        pointers = _outs(result, 0, place, ALIGNED)
        tl.debug_barrier()
        for index in tl.static_range(2):
            tl.store(pointers[index], narrow(acc_o[index] * (1 / row_sum), result.out.dtype.element_ty), masks[index])
        is_last = size - first <= 2 * CHUNK  # until then, a part's LSE that the result aliases must stay
        tl.store(_lses(result, 0, tokens, heads), row_max + tl.log(row_sum), mask=is_row & is_last)
