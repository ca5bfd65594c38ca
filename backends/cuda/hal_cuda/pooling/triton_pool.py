"""The kernel of `compress_kv`. The tuple arguments are defined in `compress_kv.py`.

Any `RATIO` consecutive tokens complete exactly one entry. So each sequence's new tokens are cut into tiles of `RATIO`
rows, whatever their positions, and a program takes one tile and some channels. It writes the tile's zeros, and pools
the one entry by an online softmax down the tokens. Each token's row is read where it lies, in this step's tensors or in
the history, so nothing is copied first, and no value is read by two programs.

An entry pools `GROUPS` groups of tokens: 2 with `overlap`, of which the earlier gives the first `SIZE` channels.
The constant `OVERLAP` is unrelated to that option: it turns on programmatic dependent launch.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import LOG2_E, await_previous_kernel, nan, narrow, steps, widen
from hal_cuda.common.triton_sequences import (
    find_tile,
    inspect,
    lacks_page,
    pages_of,
    places_of,
    query_start,
    starts_ascend,
)

LOWEST = tl.constexpr(-3.0e38)  # a maximum of -inf would give exp(-inf + inf)


@triton.jit
def _spread(
    rows: tl.tensor, first: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, DENSE: tl.constexpr
) -> tl.tensor:
    """Return pointers to `WIDTH` channels of each of `rows`. `first` and `stride` may differ between the rows."""
    if DENSE:
        pointers = tl.multiple_of((rows + first)[:, None] + tl.arange(0, WIDTH)[None, :], [1, 16])
    else:
        channels = (tl.zeros(rows.shape, tl.int64) + first)[:, None] + tl.arange(0, WIDTH)[None, :]
        pointers = rows[:, None] + channels * (tl.zeros(rows.shape, tl.int64) + stride)[:, None]
    return pointers


@triton.jit
def _load(source: tl.tuple, where: tl.tuple, first: tl.tensor, mask: tl.tensor, DENSE: tl.constexpr) -> tl.tensor:
    """Load a block of values or gates in fp32, each row from the history or from this step."""
    is_old, pages, offsets, rows = where
    old = source.old.start + pages * source.old.strides[0] + offsets * source.old.strides[1]
    starts = tl.where(is_old, old, source.new.start + rows * source.new.strides[0])
    stride = tl.where(is_old, source.old.strides[2], source.new.strides[1])
    return widen(tl.load(_spread(starts, first, stride, mask.shape[1], DENSE), mask=mask, other=0.0))


@triton.jit
def _load_bias_of(
    bias: tl.tuple, places: tl.tensor, first: tl.tensor, mask: tl.tensor, dtype: tl.constexpr, DENSE: tl.constexpr
) -> tl.tensor:
    rows = (bias.start + places.to(tl.int64) * bias.strides[0]).to(tl.pointer_type(dtype))
    stride = bias.strides[1] // (dtype.primitive_bitwidth // 8)
    return widen(tl.load(_spread(rows, first, stride, mask.shape[1], DENSE), mask=mask, other=0.0))


@triton.jit
def _load_bias(bias: tl.tuple, places: tl.tensor, first: tl.tensor, mask: tl.tensor, DENSE: tl.constexpr) -> tl.tensor:
    """Load the rows `places` of an `arrays.Matrix` in fp32, or zeros if there is none."""
    if bias.kind == 4:
        block = _load_bias_of(bias, places, first, mask, tl.bfloat16, DENSE)
    elif bias.kind == 5:
        block = _load_bias_of(bias, places, first, mask, tl.float16, DENSE)
    else:
        block = _load_bias_of(bias, places, first, mask & (bias.kind != 0), tl.float32, DENSE)
    return block


@triton.jit
def _fill(
    out: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    skipped: tl.tensor,
    value: tl.tensor,
    exists: tl.tensor,
    TOKENS: tl.constexpr,
    DENSE: tl.constexpr,
) -> None:
    """Write `value` to this program's channels of the rows `[start, stop)`, but for the row `skipped`."""
    CHANNELS: tl.constexpr = exists.shape[0]
    block = narrow(tl.zeros((TOKENS, CHANNELS), tl.float32) + value, out.start.dtype.element_ty)
    for row in steps(start, stop, TOKENS):
        rows = row + tl.arange(0, TOKENS)
        starts = out.start + rows.to(tl.int64) * out.strides[0]
        mask = ((rows < stop) & (rows != skipped))[:, None] & exists[None, :]
        tl.store(_spread(starts, tl.program_id(1) * CHANNELS, out.strides[1], CHANNELS, DENSE), block, mask=mask)


@triton.jit
def _pool(
    tensors: tl.tuple,
    batch: tl.tuple,
    entry: tl.tuple,
    exists: tl.tensor,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    DENSE: tl.constexpr,
) -> tl.tensor:
    """Return this program's channels of an entry, in fp32. They are NaN if one of its tokens lies in a missing page.

    `entry` has the row and the position of its last token, and its sequence's first new position and table row.
    """
    row, position, first_new, table_row = entry
    CHANNELS: tl.constexpr = exists.shape[0]
    most = tl.full((CHANNELS,), LOWEST, tl.float32)
    total, pooled = tl.zeros_like(most), tl.zeros_like(most)
    for start in steps(0, GROUPS * RATIO, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        back = GROUPS * RATIO - 1 - tokens
        positions = position - back
        counts = (back >= 0) & (positions >= 0)
        is_old = counts & (positions < first_new)
        keys = tl.where(is_old, positions, 0)
        is_lost = lacks_page(batch, table_row, keys, is_old)
        pages, offsets = pages_of(batch, table_row, keys, is_old), places_of(batch, keys)
        where = is_old, pages.to(tl.int64), offsets.to(tl.int64), (row - back).to(tl.int64)
        first = tokens // RATIO * SIZE + tl.program_id(1) * CHANNELS
        mask = (counts & ~is_lost)[:, None] & exists[None, :]
        values = _load(tensors.kv, where, first, mask, DENSE)
        gates = _load(tensors.gates, where, first, mask, DENSE)
        logits = gates + _load_bias(tensors.bias, tokens % RATIO, first, mask, DENSE)
        logits = tl.where(counts[:, None], logits, float("-inf"))
        before, most = most, tl.maximum(most, tl.max(logits, 0))
        weights, rescale = tl.exp2((logits - most[None, :]) * LOG2_E), tl.exp2((before - most) * LOG2_E)
        total = total * rescale + tl.sum(weights, 0)
        pooled = pooled * rescale + tl.sum(weights * tl.where(is_lost[:, None], nan(), values), 0)
    return pooled / total


@triton.jit
def pool_entries(
    tensors: tl.tuple,
    batch: tl.tuple,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DENSE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write one tile of a sequence's rows, and a share of the padding. The grid is tiles by blocks of channels."""
    await_previous_kernel(OVERLAP)
    out, channel = tensors.out, tl.program_id(1) * CHANNELS
    exists = channel + tl.arange(0, CHANNELS) < SIZE
    in_order = starts_ascend(batch)
    b, first = find_tile(batch, tl.program_id(0), 1, RATIO)
    q_start, q_len, kv_len, table_row, broken = inspect(batch, b)
    if in_order & (first >= 0) & (first < q_len):
        # `last` is the first token from `first` on to end a group. A broken sequence has no keys, and so has none.
        first_new, stop = kv_len - q_len, tl.minimum(first + RATIO, q_len)
        position = tl.maximum(first_new + first, 0)
        last = position - first_new + (RATIO - 1 - position % RATIO)
        if last < stop:
            entry = q_start + last, first_new + last, first_new, table_row
            pooled = _pool(tensors, batch, entry, exists, RATIO, GROUPS, SIZE, TOKENS, DENSE)
            row = out.start + (q_start + last + tl.zeros((1,), tl.int32)).to(tl.int64) * out.strides[0]
            pooled = narrow(pooled[None, :], out.start.dtype.element_ty)
            tl.store(_spread(row, channel, out.strides[1], CHANNELS, DENSE), pooled, mask=exists[None, :])
        _fill(out, q_start + first, q_start + stop, q_start + last, tl.where(broken, nan(), 0.0), exists, TOKENS, DENSE)
    # The grid has a tile for each `RATIO` rows of `out`. If `q_starts` is out of order, all rows count as padding.
    start, padding = tl.program_id(0).to(tl.int64) * RATIO, tl.where(in_order, query_start(batch, batch.size), 0)
    start, stop = tl.minimum(start, batch.tokens).to(tl.int32), tl.minimum(start + RATIO, batch.tokens).to(tl.int32)
    _fill(out, tl.maximum(start, padding), stop, -1, tl.where(in_order, 0.0, nan()), exists, TOKENS, DENSE)
