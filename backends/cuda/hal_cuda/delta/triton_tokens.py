"""Device functions that the kernels of the delta rule share: the gate, and addressing by token and head."""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import INTERPRETED, LOG2_E, sigmoid, spread
from hal_cuda.delta import params, records

NORM_EPS, LINEAR_SOFTPLUS = tl.constexpr(params.NORM_EPS), tl.constexpr(params.LINEAR_SOFTPLUS)


@triton.jit
def _log2(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST and not INTERPRETED:
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = tl.log2(x)
    return result


@triton.jit
def log2_decay(x: tl.tensor, rate: tl.tensor, lower_bound: tl.tensor, FAST: tl.constexpr = False) -> tl.tensor:
    """Return the gate in base 2, from `raw_g + dt_bias` and `exp(A_log)`. A bound of 0 selects the softplus.

    FAST takes its logarithm in one instruction instead of about 25, with an error of 2^-22 near 1.
    """
    if lower_bound < 0:
        exponent = lower_bound * LOG2_E * sigmoid(rate * x)
    else:
        exponent = -rate * tl.where(x > LINEAR_SOFTPLUS, x * LOG2_E, _log2(1 + tl.exp2(x * LOG2_E), FAST))
    return exponent


@triton.jit
def tile_of(
    array: tl.tuple, tokens: tl.tensor, head: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, DENSE: tl.constexpr
) -> tl.tensor:
    """Return pointers to `WIDTH` channels from `first` on, in one head of a `[T, H, channels]` array."""
    start = array.start + head.to(tl.int64) * array.strides[1] + first * array.strides[2]
    return spread(start + tokens.to(tl.int64) * array.strides[0], array.strides[2], WIDTH, DENSE)


@triton.jit
def tile_mask(
    is_row: tl.tensor, first: tl.tensor, size: tl.tensor, WIDTH: tl.constexpr, DENSE: tl.constexpr
) -> tl.tensor:
    """Return the mask of `tile_of`, in an array of `size` channels. In a dense call no tile is ragged."""
    return is_row[:, None] if DENSE else is_row[:, None] & (first + tl.arange(0, WIDTH) < size)[None, :]


@triton.jit
def load_tile(
    array: tl.tuple,
    part: tl.tuple,
    head: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    CHUNK: tl.constexpr,
    WIDTH: tl.constexpr,
    DENSE: tl.constexpr,
) -> tl.tensor:
    """Load `tile_of` for a `Part`, with zeros in the rows past its tokens."""
    rows = tl.arange(0, CHUNK)
    mask = tile_mask(rows < part.count, first, size, WIDTH, DENSE)
    return tl.load(tile_of(array, part.first + rows, head, first, WIDTH, DENSE), mask=mask, other=0.0)


@triton.jit
def scratch_tile(buffer: tl.tensor, first_row: tl.tensor, CHUNK: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Return pointers to a chunk's rows of a scratch buffer, whose rows are `WIDTH` wide."""
    return spread(buffer + first_row * WIDTH + tl.arange(0, CHUNK) * WIDTH, 1, WIDTH, True)


@triton.jit
def decays_of(
    scratch: tl.tuple, schedule: tl.tuple, local_head: tl.tensor, number: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return the start of a part's row of `decays`."""
    return tl.multiple_of(scratch.decays + (local_head.to(tl.int64) * schedule.part_count + number) * WIDTH, 16)


@triton.jit
def read_part(schedule: tl.tuple, number: tl.tensor) -> records.Part:
    words = schedule.parts + number.to(tl.int64) * records.RECORD_WORDS
    return records.Part(tl.load(words), tl.load(words + 1), tl.load(words + 2))


@triton.jit
def read_piece(schedule: tl.tuple, number: tl.tensor) -> records.Piece:
    words = schedule.pieces + number.to(tl.int64) * records.RECORD_WORDS
    return records.Piece(tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3))
