"""The kernel that writes new rows to a cache. A row is one head of one token.

A part is one tensor of the cache, such as K or V. The grid is tiles of rows by tiles of 128 columns, and a program
copies its tile of every part. The tuple arguments are defined in `rows.py`.
"""

import triton
import triton.language as tl

from hal import FP8_TILE
from hal_cuda.common.triton_language import await_previous_kernel, narrow, read_float, spread, widen

FP8_MAX = tl.constexpr(448.0)
WIDTH = tl.constexpr(FP8_TILE)


@triton.jit
def _read_slots(slots: tl.tuple, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load slots from an `arguments.Vector` as int64, as a cache may have over 2^31 slots. -1 outside `mask`."""
    address = slots.address + tokens * slots.stride
    as_int32 = tl.load(address.to(tl.pointer_type(tl.int32)), mask=mask & (slots.kind == 1), other=-1)
    as_int64 = tl.load(address.to(tl.pointer_type(tl.int64)), mask=mask & (slots.kind == 2), other=-1)
    return tl.where(slots.kind == 1, as_int32.to(tl.int64), as_int64)


@triton.jit
def _fp8_bytes(x: tl.tensor) -> tl.tensor:
    """Convert fp32 to e4m3fn, saturating and rounding to nearest even. This is manual, as sm80 has no `cvt` for it."""
    magnitude = tl.minimum(tl.abs(x), FP8_MAX)
    bits = magnitude.to(tl.int32, bitcast=True)
    # Round away 20 bits of the mantissa, and move the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Subnormals are steps of 2^-9, and so are the floats from 2^14 on: the addition does the rounding.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(x == x, tl.where(magnitude < 0.015625, subnormal, normal), 0x7F)
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def _to_int8(x: tl.tensor) -> tl.tensor:
    """Convert fp32 to int8, saturating and rounding to nearest even. NaN becomes 0."""
    clamped = tl.where(x == x, tl.minimum(tl.maximum(x, -128.0), 127.0), 0.0)
    # Floats near 1.5 * 2^23 are steps of 1, so the addition does the rounding, and leaves the result in the low byte.
    return (clamped + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _locate(slots: tl.tuple, sizes: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    """Return this program's rows: their tokens, heads, pages and offsets in the page, and whether to write each."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tokens, heads = rows // sizes.heads, rows % sizes.heads
    slot = _read_slots(slots, tokens, tokens < sizes.tokens)
    pages = slot // sizes.page_size
    return tokens, heads, pages, slot % sizes.page_size, (slot >= 0) & (pages < sizes.pages)


@triton.jit
def _mask(part: tl.tuple, is_written: tl.tensor, tile: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    # If ALIGNED, the size is already a multiple of 8. Rounding it tells the compiler that it can use vector accesses.
    size = part.size // 8 * 8 if ALIGNED else part.size
    return is_written[:, None] & (tile.to(tl.int64) * WIDTH + tl.arange(0, WIDTH) < size)[None, :]


@triton.jit
def _load(part: tl.tuple, rows: tl.tuple, tile: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    tokens, heads, _, _, is_written = rows
    token_stride, head_stride, stride = part.new_strides
    sources = part.new + tokens * token_stride + heads * head_stride + tile.to(tl.int64) * WIDTH * stride
    return tl.load(spread(sources, stride, WIDTH, ALIGNED), mask=_mask(part, is_written, tile, ALIGNED), other=0.0)


@triton.jit
def _store(part: tl.tuple, rows: tl.tuple, x: tl.tensor, scale: tl.tensor, ALIGNED: tl.constexpr) -> None:
    """Convert `x` to the cache's dtype and store it. `scale` is used only if the part is quantized."""
    dtype: tl.constexpr = part.cache.dtype.element_ty
    if dtype == tl.uint8:
        x = _fp8_bytes(tl.div_rn(widen(x), scale[:, None]))
    elif dtype == tl.int8:
        x = _to_int8(tl.div_rn(widen(x), scale[:, None]))
    elif dtype != x.dtype:
        x = narrow(widen(x), dtype)
    _, heads, pages, page_offsets, is_written = rows
    tile = tl.program_id(1)
    page_stride, token_stride, head_stride, stride = part.cache_strides
    targets = part.cache + pages * page_stride + page_offsets * token_stride + heads * head_stride
    targets += tile.to(tl.int64) * WIDTH * stride
    tl.store(spread(targets, stride, WIDTH, ALIGNED), x, mask=_mask(part, is_written, tile, ALIGNED))


@triton.jit
def _copy(part: tl.tuple, rows: tl.tuple, ALIGNED: tl.constexpr) -> None:
    x = _load(part, rows, tl.program_id(1), ALIGNED)
    _store(part, rows, x, read_float(part.scales, rows[1], part.scale), ALIGNED)


@triton.jit
def _copy_with_own_scales(part: tl.tuple, scales: tl.tuple, rows: tl.tuple, ALIGNED: tl.constexpr) -> None:
    """Quantize a part with scales computed from its rows' largest magnitudes, and store those scales too."""
    tile = tl.program_id(1)
    x = _load(part, rows, tile, ALIGNED)
    amax = tl.max(tl.abs(widen(x)), 1)
    if (scales.per_row == 1) & (part.size > WIDTH):  # one scale for the whole row, so read all its tiles
        other = 0
        while other < tl.num_programs(1):
            amax = tl.maximum(amax, tl.max(tl.abs(widen(_load(part, rows, other, ALIGNED))), 1))
            other += 1
    LARGEST: tl.constexpr = 127.0 if part.cache.dtype.element_ty == tl.int8 else FP8_MAX
    scale = tl.maximum(tl.div_rn(tl.maximum(amax, scales.least_value), LARGEST), scales.least_scale)
    if scales.powers_of_two != 0:  # round up: any set bit of the mantissa carries into the exponent
        scale = ((scale.to(tl.uint32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    _store(part, rows, x, scale, ALIGNED)
    _, _, pages, page_offsets, is_written = rows
    page_stride, token_stride, stride = scales.strides
    targets = scales.cache + pages * page_stride + page_offsets * token_stride + tile.to(tl.int64) * stride
    tl.store(targets, scale, mask=is_written & (tile < scales.per_row))


@triton.jit
def write_rows(
    parts: tl.tuple, slots: tl.tuple, sizes: tl.tuple, ROWS: tl.constexpr, ALIGNED: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """Copy this program's tile of every part."""
    await_previous_kernel(OVERLAP)
    rows = _locate(slots, sizes, ROWS)
    for i in tl.static_range(len(parts)):
        _copy(parts[i], rows, ALIGNED)


@triton.jit
def write_rows_and_scales(
    parts: tl.tuple,
    slots: tl.tuple,
    sizes: tl.tuple,
    scales: tl.tuple,
    ROWS: tl.constexpr,
    ALIGNED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Copy this program's tile of every part, and compute and store the scales of the first part."""
    await_previous_kernel(OVERLAP)
    rows = _locate(slots, sizes, ROWS)
    _copy_with_own_scales(parts[0], scales, rows, ALIGNED)
    for i in tl.static_range(1, len(parts)):
        _copy(parts[i], rows, ALIGNED)
