"""Merging partial attention results: an online softmax over the parts, with each part's LSE as its score.

A row is one head of one token. A program owns whole rows, and stores an element only once all its threads have read
that element of every part, so the result may alias one of the parts.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import await_previous_kernel, narrow, own_rows, spread, steps

INF = tl.constexpr(float("inf"))


@triton.jit
def _lses(stack: tl.tuple, part: tl.tensor, tokens: tl.tensor, heads: tl.tensor) -> tl.tensor:
    part_stride, token_stride, head_stride = stack.lse_strides
    return stack.lse + tl.cast(part, tl.int64) * part_stride + tokens * token_stride + heads * head_stride


@triton.jit
def _outs(
    stack: tl.tuple,
    part: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    part_stride, token_stride, head_stride, stride = stack.out_strides
    rows = stack.out + tl.cast(part, tl.int64) * part_stride + tokens * token_stride + heads * head_stride
    return spread(rows + first.to(tl.int64) * stride, stride, WIDTH, ALIGNED)


@triton.jit
def _load(stack: tl.tuple, part: tl.tensor, place: tl.tuple, ALIGNED: tl.constexpr) -> tl.tuple:
    """Return a part's output and LSE. One that the stack lacks has an LSE of -inf."""
    tokens, heads, first, is_row, mask = place
    out = tl.load(_outs(stack, part, tokens, heads, first, mask.shape[1], ALIGNED), mask=mask & (part < stack.parts))
    return out, tl.load(_lses(stack, part, tokens, heads), mask=is_row & (part < stack.parts), other=-INF)


@triton.jit
def _add(acc: tl.tuple, part: tl.tuple) -> tl.tuple:
    acc_o, old_max, row_sum = acc
    out, lse = part
    counts = tl.abs(lse) < INF
    lse = tl.where(counts, lse, -INF)
    row_max = tl.maximum(old_max, lse)
    base = tl.where(row_max == -INF, 0.0, row_max)
    rescale, weight = tl.exp(old_max - base), tl.exp(lse - base)
    acc_o = acc_o * rescale[:, None] + weight[:, None] * tl.where(counts[:, None], out.to(tl.float32), 0.0)
    return acc_o, row_max, row_sum * rescale + weight


@triton.jit
def merge_rows(
    stacks: tl.tuple,
    result: tl.tuple,
    token_count: tl.tensor,
    head_count: tl.tuple,
    size: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Merge the parts of all `stacks` into `result`. Each of them is an `attention.merge.Stack`."""
    await_previous_kernel(OVERLAP)
    tokens, heads = own_rows(head_count, ROWS)
    is_row = tokens < token_count
    if ALIGNED:
        size = size // 8 * 8  # no change, but the compiler learns that vectors fit
    merged_lse = tl.zeros([ROWS], tl.float32)
    for first in steps(0, size, WIDTH):
        mask = is_row[:, None] & (first + tl.arange(0, WIDTH) < size)[None, :]
        place = tokens, heads, first, is_row, mask
        acc = tl.zeros([ROWS, WIDTH], tl.float32), tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32)
        firsts = [_load(stack, first * 0, place, ALIGNED) for stack in stacks]  # all in flight at once
        for index in tl.static_range(len(stacks)):
            acc = _add(acc, firsts[index])
            for part in steps(1, stacks[index].parts):
                acc = _add(acc, _load(stacks[index], part, place, ALIGNED))
        acc_o, row_max, row_sum = acc
        row_sum = tl.maximum(row_sum, 1.0)  # the largest part has weight 1, so this changes only empty rows
        merged_lse = row_max + tl.log(row_sum)
        merged = narrow(acc_o * (1 / row_sum)[:, None], result.out.dtype.element_ty)
        tl.debug_barrier()
        tl.store(_outs(result, 0, tokens, heads, first, WIDTH, ALIGNED), merged, mask=mask)
    tl.store(_lses(result, 0, tokens, heads), merged_lse, mask=is_row)
