"""The kernel that writes new rows to a cache. A row is one head of one token.

A part is one tensor of the cache, such as K or V. The grid is tiles of rows by tiles of 128 columns, and a program
copies its tile of every part, with all loads in flight before the first store.
The tuple arguments are defined in `rows.py`.
"""

import triton
import triton.language as tl

from hal import EXPONENT_TILE, FP8_TILE
from hal_cuda.common.triton_language import await_previous_kernel, divide, narrow, own_rows, read_float, spread, widen

FP8_MAX = tl.constexpr(448.0)
WIDTH = tl.constexpr(FP8_TILE)
HALF = tl.constexpr(EXPONENT_TILE)  # a tile has two exponent bytes
TO_FP8 = tl.constexpr(
    "{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1;"
    "cvt.rn.satfinite.e4m3x2.f32 b, $4, $3; mov.b32 $0, {a, b}; }"
)


@triton.jit
def _read_slots(slots: tl.tuple, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load slots from an `arguments.Vector` as int64, as a cache may have over 2^31 slots. -1 outside `mask`."""
    address = slots.address + tokens * slots.stride
    as_int32 = tl.load(address.to(tl.pointer_type(tl.int32)), mask=mask & (slots.kind == 1), other=-1)
    as_int64 = tl.load(address.to(tl.pointer_type(tl.int64)), mask=mask & (slots.kind == 2), other=-1)
    return tl.where(slots.kind == 1, as_int32.to(tl.int64), as_int64)


@triton.jit
def _fp8_bytes(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Convert fp32 to e4m3fn, saturating and rounding to nearest even."""
    return tl.inline_asm_elementwise(TO_FP8, "=r,f,f,f,f", [x], tl.uint8, True, 4) if NATIVE else _fp8_by_hand(x)


@triton.jit
def _fp8_by_hand(x: tl.tensor) -> tl.tensor:
    """For sm80, which has no `cvt` to FP8."""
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
    """Return this program's rows: their tokens, heads, pages and offsets in the page, and whether each exists.

    The last field is whether to write each. Loads do not depend on it, so that they need not wait for the slots.
    """
    tokens, heads = own_rows(sizes.heads, ROWS)
    slot = _read_slots(slots, tokens, tokens < sizes.tokens)
    pages = divide(slot, sizes.page_size).to(tl.int64)
    if sizes.slots >= 2**31:  # only then, as a division of 64 bits takes more instructions than the copy
        pages = slot // sizes.page_size.value
    return (
        tokens,
        heads,
        pages,
        slot - pages * sizes.page_size.value,
        tokens < sizes.tokens,
        (slot >= 0) & (slot < sizes.slots),
    )


@triton.jit
def _mask(part: tl.tuple, wanted: tl.tensor, tile: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    # If ALIGNED, the size is already a multiple of 8. Rounding it tells the compiler that it can use vector accesses.
    size = part.size // 8 * 8 if ALIGNED else part.size
    return wanted[:, None] & (tile.to(tl.int64) * WIDTH + tl.arange(0, WIDTH) < size)[None, :]


@triton.jit
def _load(part: tl.tuple, rows: tl.tuple, tile: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    tokens, heads, _, _, exists, _ = rows
    token_stride, head_stride, stride = part.new_strides
    sources = part.new + tokens * token_stride + heads * head_stride + tile.to(tl.int64) * WIDTH * stride
    return tl.load(spread(sources, stride, WIDTH, ALIGNED), mask=_mask(part, exists, tile, ALIGNED), other=0.0)


@triton.jit
def _store(part: tl.tuple, rows: tl.tuple, x: tl.tensor, ALIGNED: tl.constexpr, NATIVE: tl.constexpr) -> None:
    """Convert `x` to the cache's dtype and store it. For a quantized part it is fp32, and divided by its scale."""
    dtype: tl.constexpr = part.cache.dtype.element_ty
    if dtype == tl.uint8:
        x = _fp8_bytes(x, NATIVE)
    elif dtype == tl.int8:
        x = _to_int8(x)
    elif dtype != x.dtype:
        x = narrow(widen(x), dtype)
    _, heads, pages, page_offsets, _, is_written = rows
    tile = tl.program_id(1)
    page_stride, token_stride, head_stride, stride = part.cache_strides
    targets = part.cache + pages * page_stride + page_offsets * token_stride + heads * head_stride
    targets += tile.to(tl.int64) * WIDTH * stride
    tl.store(spread(targets, stride, WIDTH, ALIGNED), x, mask=_mask(part, is_written, tile, ALIGNED))


@triton.jit
def _read_all(parts: tl.tuple, rows: tl.tuple, ALIGNED: tl.constexpr) -> tl.tuple:
    """Load this program's tile of each part, and its rows' scales."""
    tiles = [_load(part, rows, tl.program_id(1), ALIGNED) for part in parts]
    read: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        read += ((tiles[i], read_float(parts[i].scales, rows[1], parts[i].scale)),)
    return read


@triton.jit
def _write(part: tl.tuple, rows: tl.tuple, read: tl.tuple, ALIGNED: tl.constexpr, NATIVE: tl.constexpr) -> None:
    x, scale = read
    if part.cache.dtype.element_ty.primitive_bitwidth == 8:
        x = tl.div_rn(widen(x), scale[:, None])
    _store(part, rows, x, ALIGNED, NATIVE)


@triton.jit
def _next_power_of_two(scale: tl.tensor) -> tl.tensor:
    """Round up: any set bit of the mantissa carries into the exponent."""
    return ((scale.to(tl.uint32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _write_with_exponents(
    part: tl.tuple, scales: tl.tuple, rows: tl.tuple, x: tl.tensor, ALIGNED: tl.constexpr, NATIVE: tl.constexpr
) -> None:
    """Quantize each half of a tile with a power of two, and store its exponent. The first tile also pads those."""
    tile, halves = tl.program_id(1), widen(x).reshape(x.shape[0], 2, HALF)
    scale = _next_power_of_two(tl.div_rn(tl.maximum(tl.max(tl.abs(halves), 2), scales.least_value), FP8_MAX))
    _store(part, rows, (halves * tl.div_rn(1.0, scale)[:, :, None]).reshape(x.shape[0], WIDTH), ALIGNED, NATIVE)
    _, _, pages, page_offsets, _, is_written = rows
    page_stride, token_stride, stride = scales.strides
    targets, count = (scales.cache + pages * page_stride + page_offsets * token_stride)[:, None], part.size // HALF
    own, padding = 2 * tile + tl.arange(0, 2)[None, :], count + tl.arange(0, 8)[None, :]
    exponents = (scale.to(tl.uint32, bitcast=True) >> 23).to(tl.uint8)
    tl.store(targets + own * stride, exponents, mask=is_written[:, None] & (own < count))
    tl.store(targets + padding * stride, 0, mask=is_written[:, None] & (padding < scales.per_row) & (tile == 0))


@triton.jit
def _write_with_own_scales(
    part: tl.tuple, scales: tl.tuple, rows: tl.tuple, x: tl.tensor, ALIGNED: tl.constexpr, NATIVE: tl.constexpr
) -> None:
    """Quantize a part with scales computed from its rows' largest magnitudes, and store those scales too."""
    tile = tl.program_id(1)
    amax = tl.max(tl.abs(widen(x)), 1)
    if (scales.per_row == 1) & (part.size > WIDTH):  # one scale for the whole row, so read all its tiles
        other = 0
        while other < tl.num_programs(1):
            amax = tl.maximum(amax, tl.max(tl.abs(widen(_load(part, rows, other, ALIGNED))), 1))
            other += 1
    LARGEST: tl.constexpr = 127.0 if part.cache.dtype.element_ty == tl.int8 else FP8_MAX
    scale = tl.maximum(tl.div_rn(tl.maximum(amax, scales.least_value), LARGEST), scales.least_scale)
    if scales.powers_of_two != 0:
        scale = _next_power_of_two(scale)
        scaled = widen(x) * tl.div_rn(1.0, scale)[:, None]  # exact, and much faster than a division
    else:
        scaled = tl.div_rn(widen(x), scale[:, None])
    _store(part, rows, scaled, ALIGNED, NATIVE)
    _, _, pages, page_offsets, _, is_written = rows
    page_stride, token_stride, stride = scales.strides
    targets = scales.cache + pages * page_stride + page_offsets * token_stride + tile.to(tl.int64) * stride
    tl.store(targets, scale, mask=is_written & (tile < scales.per_row))


@triton.jit
def write_rows(
    parts: tl.tuple,
    slots: tl.tuple,
    sizes: tl.tuple,
    ROWS: tl.constexpr,
    ALIGNED: tl.constexpr,
    NATIVE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Copy this program's tile of every part."""
    await_previous_kernel(OVERLAP)
    rows = _locate(slots, sizes, ROWS)
    read = _read_all(parts, rows, ALIGNED)
    for i in tl.static_range(len(parts)):
        _write(parts[i], rows, read[i], ALIGNED, NATIVE)


@triton.jit
def write_rows_and_scales(
    parts: tl.tuple,
    slots: tl.tuple,
    sizes: tl.tuple,
    scales: tl.tuple,
    ROWS: tl.constexpr,
    ALIGNED: tl.constexpr,
    NATIVE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Copy this program's tile of every part, and compute and store the scales of the first part."""
    await_previous_kernel(OVERLAP)
    rows = _locate(slots, sizes, ROWS)
    read = _read_all(parts, rows, ALIGNED)
    if scales.cache.dtype.element_ty == tl.uint8:
        _write_with_exponents(parts[0], scales, rows, read[0][0], ALIGNED, NATIVE)
    else:
        _write_with_own_scales(parts[0], scales, rows, read[0][0], ALIGNED, NATIVE)
    for i in tl.static_range(1, len(parts)):
        _write(parts[i], rows, read[i], ALIGNED, NATIVE)
