"""Device functions that the kernels of the delta rule share: the gate, and addressing by token and head."""

from typing import NamedTuple

import triton
import triton.language as tl

from hal_cuda.common.triton_language import INTERPRETED, LOG2_E, sigmoid, spread
from hal_cuda.common.triton_state_slots import span_number

NORM_EPS = tl.constexpr(1e-6)
LINEAR_SOFTPLUS = tl.constexpr(20.0)  # above this, softplus(x) equals x in fp32


class Chunk(NamedTuple):
    """One head of a chunk of a prefill."""

    tokens: tl.tensor  # [CHUNK]: its rows in the call's tensors
    is_token: tl.tensor
    rows: tl.tensor  # its rows in the scratch buffers
    decay_row: tl.tensor  # its row in the buffer of decays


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
    chunk: tl.tuple,
    head: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    WIDTH: tl.constexpr,
    DENSE: tl.constexpr,
) -> tl.tensor:
    """Load `tile_of` for a `Chunk`, with zeros in its rows that hold no token."""
    mask = tile_mask(chunk.is_token, first, size, WIDTH, DENSE)
    return tl.load(tile_of(array, chunk.tokens, head, first, WIDTH, DENSE), mask=mask, other=0.0)


@triton.jit
def scratch_tile(buffer: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return pointers to those rows of a scratch buffer, whose rows are `WIDTH` wide."""
    return spread(buffer + rows * WIDTH, 1, WIDTH, True)


@triton.jit
def chunk_at(
    slots: tl.tuple,
    sequence: tl.tuple,
    place: tl.tensor,
    start: tl.tensor,
    segment: tl.tuple,
    CHUNK: tl.constexpr,
) -> Chunk:
    """Return the chunk from the row `start`, with only its tokens within `segment`. `place` is the head's in its round.

    A segment is `(first row, end, column of the checkpoint there)`. Checkpoints inside a chunk cut it into parts. The
    last part has the chunk's number. Each other has the number of the checkpoint that ends it, after all the chunks.
    """
    first, end, column = segment
    tokens, chunks = start + tl.arange(0, CHUNK), slots.sequences + (slots.tokens - 1) // CHUNK
    is_cut = end < tl.minimum(start + CHUNK, sequence.end)
    of_checkpoint = chunks + sequence.number * slots.columns + column
    part = tl.where(is_cut, of_checkpoint, span_number(slots, sequence, start, CHUNK))
    decay_row = part + place.to(tl.int64) * (chunks + slots.sequences * slots.columns)
    return Chunk(tokens, (tokens >= first) & (tokens < end), place.to(tl.int64) * slots.tokens + tokens, decay_row)
