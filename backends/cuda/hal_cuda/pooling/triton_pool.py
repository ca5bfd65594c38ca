"""The kernel of `compress_kv`. The tuple arguments are defined in `compress_kv.py`.

A program handles a few consecutive output rows and one tile of channels. In a decode few rows complete an entry, so it
first finds those rows in one pass, and writes zeros to the rest. It then pools each completed entry with an online
softmax over the entry's tokens. It reads each token straight from this step's tensors or from the history, so nothing
is gathered first, and no two programs read the same value.

An entry pools `GROUPS` groups of `RATIO` tokens. With the option `overlap` there are two: the earlier group supplies
its first `SIZE` channels, and the later group its last `SIZE`.
The constant `OVERLAP` is unrelated to that option: it turns on programmatic dependent launch.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import LOG2_E, await_previous_kernel, nan, narrow, steps, widen
from hal_cuda.common.triton_sequences import inspect, lacks_page, pages_of, places_of, sequences_of, starts_ascend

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
def _store(out: tl.tuple, rows: tl.tensor, block: tl.tensor, mask: tl.tensor, DENSE: tl.constexpr) -> None:
    CHANNELS: tl.constexpr = mask.shape[1]
    starts = out.start + rows.to(tl.int64) * out.strides[0]
    pointers = _spread(starts, tl.program_id(1) * CHANNELS, out.strides[1], CHANNELS, DENSE)
    tl.store(pointers, narrow(block, out.start.dtype.element_ty), mask=mask)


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
    count: tl.tensor,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DENSE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write `count` rows, which is at most `TOKENS`. The grid is tiles of rows by blocks of channels."""
    await_previous_kernel(OVERLAP)
    exists = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS) < SIZE
    first, index = tl.program_id(0) * count, tl.arange(0, TOKENS)
    is_own, in_order = index < tl.minimum(count, batch.tokens - first), starts_ascend(batch)
    rows = first + tl.where(is_own, index, 0)
    sequences = sequences_of(batch, rows)
    q_starts, q_lens, kv_lens, _, broken = inspect(batch, sequences)
    positions = kv_lens - q_lens + (rows - q_starts)  # a broken sequence has no keys, and so none from 0 on
    is_entry = is_own & in_order & (sequences < batch.size) & (positions % RATIO == RATIO - 1) & (positions >= 0)
    blanks = tl.where(broken | ~in_order, nan(), 0.0)
    _store(tensors.out, rows, blanks[:, None], (is_own & ~is_entry)[:, None] & exists[None, :], DENSE)
    own = tl.min(tl.where(is_entry, index, TOKENS))
    while own < TOKENS:
        row = first + own
        q_start, q_len, kv_len, table_row, _broken = inspect(batch, tl.max(tl.where(index == own, sequences, 0)))
        entry = row, kv_len - q_len + (row - q_start), kv_len - q_len, table_row
        own = tl.min(tl.where(is_entry & (index > own), index, TOKENS))
        pooled = _pool(tensors, batch, entry, exists, RATIO, GROUPS, SIZE, TOKENS, DENSE)
        _store(tensors.out, row + tl.zeros((1,), tl.int32), pooled[None, :], exists[None, :], DENSE)
