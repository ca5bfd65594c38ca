"""`attn_res` for rows of any length and strides. A program takes one token, and WIDTH channels at a time.

The sources of the softmax are the blocks and the prefix. There are up to four passes: for the in-place updates, the
scores, the RMS of the weighted sum, and the output.
"""

import triton
import triton.language as tl

from hal_cuda.common.triton_language import narrow, read_float, steps

UPDATE_WIDTH = tl.constexpr(2048)


@triton.jit
def _pointers(array: tl.tuple, channels: tl.tensor) -> tl.tensor:
    """Return pointers to `channels` of this program's token. For `blocks`, they point into block 0."""
    token = tl.program_id(0).to(tl.int64)
    return array.start + token * array.strides[0] + channels * array.strides[len(array.strides) - 1]


@triton.jit
def _load_weight(weight: tl.tuple, channels: tl.tensor, scalars: tl.tuple) -> tl.tensor:
    return read_float(weight, tl.minimum(channels, scalars.size - 1), 1.0)


@triton.jit
def _update(rows: tl.tuple, channels: tl.tensor, scalars: tl.tuple) -> None:
    """Add the delta to the prefix and save the prefix as a block, if the call asks for either."""
    inside = channels < scalars.size
    x = tl.load(_pointers(rows.prefix, channels), mask=inside)
    if scalars.has_delta:
        x = narrow(x.to(tl.float32) + tl.load(_pointers(rows.delta, channels), mask=inside).to(tl.float32), x.dtype)
        tl.store(_pointers(rows.prefix, channels), x, mask=inside)
    if scalars.write_index >= 0:
        tl.store(
            _pointers(rows.blocks, channels) + scalars.write_index.to(tl.int64) * rows.blocks.strides[1], x, mask=inside
        )


@triton.jit
def _load_sources(rows: tl.tuple, sources: tl.tensor, channels: tl.tensor, scalars: tl.tuple) -> tl.tensor:
    """Load `channels` of all sources as fp32: the blocks, then the prefix, then rows of zeros."""
    blocks = _pointers(rows.blocks, channels) + sources.to(tl.int64) * rows.blocks.strides[1]
    pointers = tl.where(sources < scalars.num_blocks, blocks, _pointers(rows.prefix, channels))
    return tl.load(pointers, mask=(sources <= scalars.num_blocks) & (channels < scalars.size), other=0.0).to(tl.float32)


@triton.jit
def attn_res_multi_pass(
    rows: tl.tuple, weights: tl.tuple, scalars: tl.tuple, SOURCES: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Compute one token. The tuples are `Rows`, `Weights` and `Scalars` of `attn_res.py`, with `Vector`s as weights."""
    sources, lanes = tl.arange(0, SOURCES)[:, None], tl.arange(0, WIDTH).to(tl.int64)[None, :]
    if (scalars.has_delta != 0) | (scalars.write_index >= 0):
        for first in steps(0, scalars.size, UPDATE_WIDTH):
            _update(rows, first + tl.arange(0, UPDATE_WIDTH).to(tl.int64), scalars)
        tl.debug_barrier()  # other threads read the updated rows

    dots, squares = tl.zeros((SOURCES, WIDTH), tl.float32), tl.zeros((SOURCES, WIDTH), tl.float32)
    for first in steps(0, scalars.size, WIDTH):
        x = _load_sources(rows, sources, first + lanes, scalars)
        dots += x * (
            _load_weight(weights.norm, first + lanes, scalars) * _load_weight(weights.qk, first + lanes, scalars)
        )
        squares += x * x
    mean_squares = tl.sum(squares, 1, keep_dims=True) * scalars.inverse_size
    scores = tl.sum(dots, 1, keep_dims=True) * tl.rsqrt(mean_squares + scalars.eps)
    scores = tl.where(sources <= scalars.num_blocks, scores, -float("inf"))
    probs = tl.exp(scores - tl.max(scores))
    probs /= tl.sum(probs)

    scale = 1.0
    if scalars.has_norm:
        mix_squares = tl.zeros((WIDTH,), tl.float32)
        for first in steps(0, scalars.size, WIDTH):
            mixed = tl.sum(_load_sources(rows, sources, first + lanes, scalars) * probs, 0)
            mix_squares += mixed * mixed
        scale = tl.rsqrt(tl.sum(mix_squares) * scalars.inverse_size + scalars.output_eps)
    for first in steps(0, scalars.size, WIDTH):
        channels = first + lanes
        result = tl.sum(_load_sources(rows, sources, channels, scalars) * probs, 0, keep_dims=True)
        result = narrow(
            result * scale * _load_weight(weights.output, channels, scalars), rows.out.start.dtype.element_ty
        )
        tl.store(_pointers(rows.out, channels), result, mask=channels < scalars.size)
