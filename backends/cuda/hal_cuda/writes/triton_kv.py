"""Storing new keys and values in a cache. A row is one head of one token, and a program copies a tile of rows."""

import triton
import triton.language as tl

from hal_cuda.jit.language import read_float, spread

FP8_MAX = tl.constexpr(448.0)


@triton.jit
def _read_slots(slots: tl.tuple, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """From a `launch.Vector`, with all 64 bits, as a cache may have more than 2^31 slots. -1 outside `mask`."""
    address = slots.address + tokens * slots.stride
    short = tl.load(address.to(tl.pointer_type(tl.int32)), mask=mask & (slots.kind == 1), other=-1)
    wide = tl.load(address.to(tl.pointer_type(tl.int64)), mask=mask & (slots.kind == 2), other=-1)
    return tl.where(slots.kind == 1, short.to(tl.int64), wide)


@triton.jit
def _fp8_bytes(x: tl.tensor) -> tl.tensor:
    """fp32 to e4m3fn: clamped, and rounded to the nearest even. By hand, as sm80 has no instruction for it."""
    magnitude = tl.minimum(tl.abs(x), FP8_MAX)
    bits = magnitude.to(tl.int32, bitcast=True)
    # Round away 20 bits of the mantissa, and move the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Subnormals are steps of 2^-9, and so are the floats from 2^14 on: the addition does the rounding.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(x == x, tl.where(magnitude < 0.015625, subnormal, normal), 0x7F)
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def _copy(
    half: tl.tuple,
    tokens: tl.tensor,
    heads: tl.tensor,
    pages: tl.tensor,
    offsets: tl.tensor,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    first = tl.program_id(1).to(tl.int64) * WIDTH
    size = half.size // 8 * 8 if ALIGNED else half.size  # no change, but the compiler learns that vectors fit
    mask = wanted[:, None] & (first + tl.arange(0, WIDTH) < size)[None, :]
    token_stride, head_stride, stride = half.new_strides
    sources = half.new + tokens * token_stride + heads * head_stride + first * stride
    x = tl.load(spread(sources, stride, WIDTH, ALIGNED), mask=mask)
    if half.cache.dtype.element_ty == tl.uint8:
        x = _fp8_bytes(tl.div_rn(x.to(tl.float32), read_float(half.scales, heads, half.scale)[:, None]))
    page_stride, token_stride, head_stride, stride = half.cache_strides
    targets = half.cache + pages * page_stride + offsets * token_stride + heads * head_stride + first * stride
    tl.store(spread(targets, stride, WIDTH, ALIGNED), x, mask=mask)


@triton.jit
def write_rows(
    keys: tl.tuple,
    values: tl.tuple,
    slots: tl.tuple,
    slot_count: tl.tensor,
    kv_heads: tl.tensor,
    page_count: tl.tensor,
    page_size: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`keys` and `values` are each a `write.Half`. The grid is tiles of rows by tiles of columns."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tokens, heads = rows // kv_heads, rows % kv_heads
    slot = _read_slots(slots, tokens, tokens < slot_count)
    pages, offsets = slot // page_size, slot % page_size
    wanted = (slot >= 0) & (pages < page_count)
    _copy(keys, tokens, heads, pages, offsets, wanted, WIDTH, ALIGNED)
    _copy(values, tokens, heads, pages, offsets, wanted, WIDTH, ALIGNED)
