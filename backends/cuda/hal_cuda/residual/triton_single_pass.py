"""`attn_res` for aligned rows that fit in a program's registers. A program takes one token, and reads each row once.

The softmax over the prefix and the blocks is online, as in FlashAttention: the accumulator starts as the prefix and
takes in GROUP blocks per iteration, so the number of blocks is a run-time value. With many tokens the kernel is
memory-bound. It then takes one block at a time through Triton's software pipeline, which leaves registers for a second
program on the SM. With few tokens it is bound by the latency of each score's reduction, and takes more blocks at a
time.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import num_threads

from hal_cuda.common.triton_language import INTERPRETED, await_previous_kernel, narrow, spread, steps

PREFETCHED_BLOCKS = tl.constexpr(2)  # with many tokens, more would evict from L2 what other programs still need


@triton.jit
def _row(start: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(start + tl.arange(0, WIDTH), 16)


@triton.jit
def _widen(x: tl.tensor) -> tl.tensor:
    """Convert to fp32. The PTX takes two instructions for a pair of bf16, where the compiler would take three."""
    if x.dtype == tl.bfloat16 and not INTERPRETED:
        code: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        x = tl.inline_asm_elementwise(code, "=&r,=r,r", [x], tl.float32, is_pure=True, pack=2)
    return x.to(tl.float32)


@triton.jit
def _prefetch(rows: tl.tuple, blocks: tl.tensor, stride: tl.tensor, count: tl.tensor, size: tl.tensor) -> None:
    """Prefetch `rows` and `count` blocks into L2, a thread each. This reads no value, so it can precede a PDL wait."""
    block = tl.arange(0, num_threads()) - len(rows)
    starts = (blocks + block * stride).to(tl.int64)
    sizes = tl.zeros_like(block) + size * (blocks.dtype.element_ty.primitive_bitwidth // 8)
    for index in tl.static_range(len(rows)):
        is_row = block == index - len(rows)
        starts = tl.where(is_row, rows[index].to(tl.int64), starts)
        sizes = tl.where(is_row, size * (rows[index].dtype.element_ty.primitive_bitwidth // 8), sizes)
    code: tl.constexpr = "{ .reg .pred p; setp.lt.s32 p, $3, $4; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
    tl.inline_asm_elementwise(code, "=r,l,r,r,r", [starts, sizes, block, count], tl.int32, is_pure=False, pack=1)


@triton.jit
def _is_read(block: tl.tensor, scalars: tl.tuple) -> tl.tensor:
    """Return whether a block must be loaded. The block being written equals the prefix, which counts twice instead."""
    return (block < scalars.num_blocks) & (block != scalars.write_index)


@triton.jit
def _load_group(
    blocks: tl.tensor, stride: tl.tensor, group: tl.tensor, inside: tl.tensor, scalars: tl.tuple
) -> tl.tensor:
    pointers = spread(blocks + group * stride, 1, inside.shape[0], True)
    return tl.load(pointers, mask=_is_read(group, scalars)[:, None] & inside[None, :], other=0.0)


@triton.jit
def _scores(x: tl.tensor, query: tl.tensor, scalars: tl.tuple) -> tl.tensor:
    """Return the dot product of the query with each RMS-normalized row of `x`."""
    dots, squares = tl.split(tl.sum(tl.join(x * query, x * x), -2))  # one reduction, so the sums share barriers
    return dots * tl.rsqrt(squares * scalars.inverse_size + scalars.eps)


@triton.jit
def attn_res_single_pass(
    rows: tl.tuple,
    weights: tl.tuple,
    scalars: tl.tuple,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Compute one token. The tuples are `Rows`, `Weights` and `Scalars` of `attn_res.py`, with pointers as weights."""
    token, stride = tl.program_id(0).to(tl.int64), rows.blocks.strides[1].to(tl.int64)
    prefix = rows.prefix.start + token * rows.prefix.strides[0]
    delta = rows.delta.start + token * rows.delta.strides[0]
    blocks = rows.blocks.start + token * rows.blocks.strides[0]
    # The size is already a multiple of 8. Rounding it tells the compiler that it can use vector loads.
    inside = tl.arange(0, WIDTH) < scalars.size // 8 * 8
    if OVERLAP and GROUP > 1:
        whole_rows = prefix, delta, weights.norm, weights.qk, weights.output
        _prefetch(whole_rows, blocks, stride, scalars.num_blocks, scalars.size)
    elif OVERLAP:
        _prefetch((prefix, delta), blocks, stride, tl.minimum(scalars.num_blocks, PREFETCHED_BLOCKS), scalars.size)
    await_previous_kernel(OVERLAP)

    stored = tl.load(_row(prefix, WIDTH), mask=inside, other=0.0)
    delta_row = tl.load(_row(delta, WIDTH), mask=inside & (scalars.has_delta != 0), other=0.0)
    norm_weight = tl.load(_row(weights.norm, WIDTH), mask=inside, other=0.0)
    query = _widen(norm_weight) * _widen(tl.load(_row(weights.qk, WIDTH), mask=inside, other=0.0))
    if GROUP > 1:
        next_group = _load_group(blocks, stride, tl.arange(0, GROUP), inside, scalars)
    if scalars.has_delta:
        stored = narrow(_widen(stored) + _widen(delta_row), stored.dtype)
        tl.store(_row(prefix, WIDTH), stored, mask=inside)
    if scalars.write_index >= 0:
        tl.store(_row(blocks + scalars.write_index * stride, WIDTH), stored, mask=inside)

    acc = _widen(stored)
    row_max = _scores(acc, query, scalars)
    row_sum = tl.where((scalars.write_index >= 0) & (scalars.write_index < scalars.num_blocks), 2.0, 1.0)
    acc *= row_sum
    for first in steps(0, scalars.num_blocks, GROUP, num_stages=1 if GROUP > 1 else 3):
        group = first + tl.arange(0, GROUP)
        if GROUP > 1:
            x = _widen(next_group)
            next_group = _load_group(blocks, stride, group + GROUP, inside, scalars)
        else:
            x = _widen(_load_group(blocks, stride, group, inside, scalars))
        scores = tl.where(_is_read(group, scalars), _scores(x, query[None, :], scalars), -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores))
        rescale, probs = tl.exp(row_max - new_max), tl.exp(scores - new_max)
        acc = acc * rescale + tl.sum(x * probs[:, None], 0)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(probs)

    acc *= 1 / row_sum
    if scalars.has_norm:
        output_weight = tl.load(_row(weights.output, WIDTH), mask=inside)
        acc = acc * tl.rsqrt(tl.sum(acc * acc) * scalars.inverse_size + scalars.output_eps) * _widen(output_weight)
    tl.store(_row(rows.out.start + token * rows.out.strides[0], WIDTH), narrow(acc, stored.dtype), mask=inside)
