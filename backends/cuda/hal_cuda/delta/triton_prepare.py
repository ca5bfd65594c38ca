"""The part of the delta rule's prefill that needs no state, for all chunks and heads side by side.

With `F[i]` the decay from a chunk's start to token i, `E[j]` that from token j to its end, and `D[i, j]` that from j to
i, a program leaves these for `triton_scan`, with q and k after their norms:

    solver = inverse(I + tril(beta[i] * k[i] @ (k[j] * D[i, j]), -1)) * beta[j]
    scores = tril(q[i] @ (k[j] * D[i, j]))
    k * F, q * F, k * E, and the decay over the whole chunk

With one gate for a head, D leaves the sum over the channels, so each triangle is one product. F, E and the norms are
then a factor for each token, and the scan reads q and k where they lie.

With a gate for each channel, D must be split between the operands, as `exp(G[i] - G[p]) * exp(G[p] - G[j])` for the
running sum of gates G and some token p. Neither factor can overflow if p lies between j and i. So the triangles are put
together from blocks that double in size, each with p in its middle. The sums of gates are products too, with a matrix
of ones, so none is the difference of two larger sums.
"""

import triton
import triton.language as tl

from hal_cuda.common.arguments import Vector
from hal_cuda.common.triton_language import await_previous_kernel, dot, narrow, read_float, sigmoid, steps, widen
from hal_cuda.common.triton_state_slots import find_span, next_checkpoint, row_of
from hal_cuda.delta.triton_tokens import NORM_EPS, chunk_at, load_tile, log2_decay, scratch_tile

# Gates are in base 2.
LOWEST_GATE = tl.constexpr(-48.0)  # a lower one wipes the state no better, and would swamp the others in a sum
MILD_GATE, MILD_LEVEL = tl.constexpr(-8.0), tl.constexpr(4)  # 2^4 such gates, from their middle, stay within 2^+-64


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def _precise(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round an operand of small range, for a call in `dtype`. fp16 has three bits more than bf16, at the same speed."""
    return x.to(tl.float32 if dtype == tl.float32 else tl.float16)


@triton.jit
def _column(table: tl.tuple, head: tl.tensor, chunk: tl.tuple) -> tl.tensor:
    """Read one head of a `Matrix` `[T, H]`. A row that holds no token reads row 0."""
    values = Vector(table.start + head.to(tl.int64) * table.strides[1], table.strides[0], table.kind)
    return read_float(values, tl.where(chunk.is_token, chunk.tokens, 0), 0.0)


@triton.jit
def _inverse_norm(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(widen(x) * widen(x), 1) + NORM_EPS)


@triton.jit
def _gates(raw: tl.tensor, is_token: tl.tensor, gate: tl.tuple, head: tl.tensor, channels: tl.tensor) -> tl.tensor:
    bias = read_float(row_of(gate.dt_bias, head), channels, 0.0)
    gates = log2_decay(widen(raw) + bias, tl.exp(read_float(gate.A_log, head, 0.0)), gate.lower_bound)
    return tl.where(is_token, tl.where(gates < LOWEST_GATE, LOWEST_GATE, gates), 0.0)  # `maximum` would drop a NaN


@triton.jit
def _head_gates(gate: tl.tuple, chunk: tl.tuple, head: tl.tensor) -> tl.tensor:
    raw_g = gate.raw_g
    pointers = raw_g.start + head.to(tl.int64) * raw_g.strides[1] + chunk.tokens.to(tl.int64) * raw_g.strides[0]
    return _gates(tl.load(pointers, mask=chunk.is_token, other=0.0), chunk.is_token, gate, head, tl.zeros_like(head))


@triton.jit
def _with_head_gate(
    scratch: tl.tuple, chunk: tl.tuple, q: tl.tensor, k: tl.tensor, scales: tl.tuple, gates: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Store the chunk's decay and each token's three factors. Return the triangles, unmasked and without beta."""
    q_scale, k_scale = scales
    sums, total = tl.cumsum(gates, 0), tl.sum(gates)
    CHUNK: tl.constexpr = k.shape[0]
    factors = scratch.decays + chunk.decay_row * (4 * CHUNK) + tl.arange(0, CHUNK)
    tl.store(factors, k_scale * tl.exp2(sums))
    tl.store(factors + CHUNK, q_scale * tl.exp2(sums))
    tl.store(factors + 2 * CHUNK, k_scale * tl.exp2(total - sums))
    tl.store(factors + 3 * CHUNK, tl.exp2(total))
    weights = tl.exp2(sums[:, None] - sums[None, :]) * k_scale[None, :]
    return dot(k, tl.trans(k)) * weights * k_scale[:, None], dot(q, tl.trans(k)) * weights * q_scale[:, None]


@triton.jit
def _store_slice(buffer: tl.tensor, chunk: tl.tuple, first: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    starts = buffer + (chunk.rows * WIDTH + first)
    pointers = tl.multiple_of(starts[:, None] + tl.arange(0, values.shape[1])[None, :], [1, 16])
    tl.store(pointers, narrow(values, buffer.dtype.element_ty), mask=chunk.is_token[:, None])


@triton.jit
def _sums_from_pivot(gates: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Return `G[i] - G[p]`, where p is the last token in the first half of i's block of `2^level`."""
    rows, columns = tl.arange(0, gates.shape[0])[:, None], tl.arange(0, gates.shape[0])[None, :]
    pivots = (rows >> level << level) + (((1 << level) - 1) >> 1)
    signs = tl.where(columns <= rows, 1.0, 0.0) - tl.where(columns <= pivots, 1.0, 0.0)
    return dot(signs.to(gates.dtype), gates)


@triton.jit
def _add_blocks(
    triangles: tl.tuple,
    q: tl.tensor,
    k: tl.tensor,
    later: tl.tensor,
    earlier: tl.tensor,
    mask: tl.tensor,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Add the entries in `mask`, where `D[i, j]` is `later[i] * earlier[j]`. The other entries may overflow."""
    keys = tl.trans(narrow(k * earlier, dtype))
    overlaps = tl.where(mask, dot(narrow(k * later, dtype), keys, triangles[0]), triangles[0])
    return overlaps, tl.where(mask, dot(narrow(q * later, dtype), keys, triangles[1]), triangles[1])


@triton.jit
def _with_channel_gates(
    triangles: tl.tuple,
    scratch: tl.tuple,
    chunk: tl.tuple,
    first: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    gates: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Store the decay and the decayed q and k of a slice of channels from `first` on, and add it to the triangles."""
    dtype: tl.constexpr = scratch.scores.dtype.element_ty
    rows, columns = tl.arange(0, k.shape[0])[:, None], tl.arange(0, k.shape[0])[None, :]
    tl.store(scratch.decays + chunk.decay_row * WIDTH + first + tl.arange(0, k.shape[1]), tl.exp2(tl.sum(gates, 0)))
    # If all gates are mild, bf16 has the range for one pivot in each block on the diagonal, which saves four levels.
    level = tl.full((), 0, tl.int32)
    if dtype == tl.bfloat16:
        level = tl.where(tl.min(gates) >= MILD_GATE, MILD_LEVEL, level)
    gates = _precise(gates, dtype)
    from_start = tl.exp2(dot(tl.where(columns <= rows, 1.0, 0.0).to(gates.dtype), gates))
    _store_slice(scratch.decayed_k, chunk, first, k * from_start, WIDTH)
    _store_slice(scratch.decayed_q, chunk, first, q * from_start, WIDTH)
    to_end = tl.exp2(dot(tl.where(columns > rows, 1.0, 0.0).to(gates.dtype), gates))
    _store_slice(scratch.last_k, chunk, first, k * to_end, WIDTH)

    sums = _sums_from_pivot(gates, level)
    triangles = _add_blocks(triangles, q, k, tl.exp2(sums), tl.exp2(-sums), (rows ^ columns) >> level == 0, dtype)
    for half in steps(level, _log2(k.shape[0])):
        decays = tl.exp2(-tl.abs(_sums_from_pivot(gates, half + 1)))
        triangles = _add_blocks(triangles, q, k, decays, decays, (rows ^ columns) >> half == 1, dtype)
    return triangles


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """Invert `I + lower`, by diagonal blocks that double in size. A power series would cancel for repeated keys.

    No entry of either matrix is above 1, as the keys are unit vectors.
    """
    distances = tl.arange(0, lower.shape[0])[:, None] ^ tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(distances == 0, 1.0, tl.where(distances == 1, -lower, 0.0)).to(lower.dtype)
    for half in steps(1, _log2(lower.shape[0])):
        joins = tl.where(distances >> half == 1, lower, 0.0).to(lower.dtype)
        inverse -= dot(dot(inverse, joins).to(lower.dtype), inverse).to(lower.dtype)
    return inverse


@triton.jit
def kda_prepare(
    inputs: tl.tuple,
    gate: tl.tuple,
    slots: tl.tuple,
    scratch: tl.tuple,
    sizes: tl.tuple,
    CHUNK: tl.constexpr,
    WIDTH: tl.constexpr,
    FACTORS: tl.constexpr,
    DENSE: tl.constexpr,
    OVERLAP: tl.constexpr,
    SLICE: tl.constexpr,
    HEAD_GATE: tl.constexpr,
) -> None:
    """Prepare one head of one chunk, or each of its parts if checkpoints cut it.

    The tuples are defined in `chunked.py`. Programs are ordered by chunk, and then by head.
    """
    await_previous_kernel(OVERLAP)
    dtype: tl.constexpr = scratch.scores.dtype.element_ty
    place = tl.program_id(0) % sizes.heads
    head, size = sizes.first_head + place, sizes.key_size
    sequence, start, stop = find_span(slots, tl.program_id(0) // sizes.heads, tl.full((), CHUNK, tl.int32))
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    position = start
    while position < stop:
        cut, column = next_checkpoint(slots, sequence, position, slots.columns, stop)
        chunk = chunk_at(slots, sequence, place, start, (position, cut, column), CHUNK)
        q = load_tile(inputs.q, chunk, head // sizes.group, 0, size, WIDTH, DENSE)
        k = load_tile(inputs.k, chunk, head // sizes.group, 0, size, WIDTH, DENSE)
        beta = tl.where(chunk.is_token, sigmoid(_column(gate.raw_beta, head, chunk)), 0.0)
        q_scale, k_scale = _inverse_norm(q) * sizes.scale, _inverse_norm(k)
        if FACTORS:
            triangles = _with_head_gate(scratch, chunk, q, k, (q_scale, k_scale), _head_gates(gate, chunk, head))
        else:
            triangles = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
            for first in steps(0, WIDTH, SLICE):  # all channels at once would not fit the registers
                if HEAD_GATE:
                    gates = tl.broadcast_to(_head_gates(gate, chunk, head)[:, None], (CHUNK, SLICE))
                else:
                    raw = load_tile(gate.raw_g, chunk, head, first, size, SLICE, DENSE)
                    channels = tl.minimum(first + tl.arange(0, SLICE), size - 1)[None, :]
                    gates = _gates(raw, chunk.is_token[:, None], gate, head, channels)
                queries = widen(load_tile(inputs.q, chunk, head // sizes.group, first, size, SLICE, DENSE))
                keys = widen(load_tile(inputs.k, chunk, head // sizes.group, first, size, SLICE, DENSE))
                queries, keys = queries * q_scale[:, None], keys * k_scale[:, None]
                triangles = _with_channel_gates(triangles, scratch, chunk, first, queries, keys, gates, WIDTH)
        overlaps, scores = triangles
        is_row = chunk.is_token[:, None]
        scores = narrow(tl.where(columns <= rows, scores, 0.0), dtype)
        tl.store(scratch_tile(scratch.scores, chunk.rows, CHUNK), scores, mask=is_row)
        inverse = _inverse(_precise(tl.where(columns < rows, overlaps * beta[:, None], 0.0), dtype))
        solver = narrow(inverse.to(tl.float32) * beta[None, :], dtype)
        tl.store(scratch_tile(scratch.solvers, chunk.rows, CHUNK), solver, mask=is_row)
        position = cut
