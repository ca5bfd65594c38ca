"""The delta rule's prefill work that needs no state. Each program takes one head of one part (see `records`).

With `F[i]` the decay from a part's start to token i, `E[j]` that from token j to its end, and `D[i, j]` that from j to
i, a program leaves these for the scan, with q and k after their norms:

    solver = inverse(I + tril(beta[i] * k[i] @ (k[j] * D[i, j]), -1)) * beta[j]
    scores = tril(q[i] @ (k[j] * D[i, j]))
    k * F, q * F, k * E, and the decay over the whole part

The solver is the T of the WY representation, times beta. The two triangles are the decayed `K @ K.T`, here `overlaps`,
and the decayed `Q @ K.T`, the scores.

With one gate for a head in bf16 (`FACTORS`), D factors out of the dot product, so each triangle is one GEMM. F, E and
the norms are then a factor for each token, and the scan reads q and k where they lie. Other dtypes broadcast the gate.

With a gate for each channel, D must be split between the operands, as `exp(G[i] - G[p]) * exp(G[p] - G[j])` for the
running sum of gates G and some token p. Neither factor can overflow if p lies between j and i. So the triangles are put
together from blocks that double in size, each with p in its middle. The sums of gates are products too, with a matrix
of ones, so none is the difference of two larger sums. For the tensor cores, each gate is split into two fp16 terms.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from hal_cuda.common.arguments import Vector
from hal_cuda.common.triton_language import (
    INTERPRETED,
    await_previous_kernel,
    dot,
    narrow,
    read_float,
    sigmoid,
    steps,
    widen,
)
from hal_cuda.common.triton_state_slots import row_of
from hal_cuda.delta import params
from hal_cuda.delta.triton_tokens import NORM_EPS, decays_of, load_tile, log2_decay, read_part, scratch_tile

# Gates are in base 2.
LOWEST_GATE = tl.constexpr(params.LOWEST_GATE)
MILD_GATE, MILD_LEVEL = tl.constexpr(-8.0), tl.constexpr(4)  # 2^4 such gates, from their middle, stay within 2^+-64


class Chunk(NamedTuple):
    """One head of a part."""

    tokens: tl.tensor  # [CHUNK]: its rows in the call's tensors
    is_token: tl.tensor
    first_row: tl.tensor  # in the scratch buffers
    decays: tl.tensor  # the start of its row in that buffer


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def _precise(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round an operand of small range, for a call in `dtype`. fp16 has three bits more than bf16, at the same speed."""
    return x.to(tl.float32 if dtype == tl.float32 else tl.float16)


@triton.jit
def _split(gates: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Return the operands of `_weighted_sums`: the fp32 gates, or for a 16-bit call two terms that keep 22 bits."""
    terms: tl.tuple = (_precise(gates, dtype),)
    if dtype != tl.float32:
        terms += (_precise(gates - terms[0].to(tl.float32), dtype),)
    return terms


@triton.jit
def _weighted_sums(signs: tl.tensor, gates: tl.tuple) -> tl.tensor:
    """Return `signs @ gates` in fp32, for gates from `_split` and signs of -1, 0 and 1."""
    signs = signs.to(gates[0].dtype)
    sums = dot(signs, gates[0])
    if len(gates) > 1:
        sums = dot(signs, gates[1], sums)
    return sums


@triton.jit
def _column(table: tl.tuple, head: tl.tensor, chunk: tl.tuple) -> tl.tensor:
    """Read one head of a `Matrix` `[T, H]`. A row that holds no token reads row 0."""
    values = Vector(table.start + head.to(tl.int64) * table.strides[1], table.strides[0], table.kind)
    return read_float(values, tl.where(chunk.is_token, chunk.tokens, 0), 0.0)


@triton.jit
def _inverse_norm(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(widen(x) * widen(x), 1) + NORM_EPS)


@triton.jit
def _gates(
    raw: tl.tensor, is_token: tl.tensor, gate: tl.tuple, head: tl.tensor, channels: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    bias = read_float(row_of(gate.dt_bias, head), channels, 0.0)
    rate = tl.exp(read_float(gate.A_log, head, 0.0))
    # The fast logarithm's error is multiplied by the rate and adds up over the tokens, which is too much for fp32.
    gates = log2_decay(widen(raw) + bias, rate, gate.lower_bound, FAST=dtype != tl.float32)
    return tl.where(is_token, tl.where(gates < LOWEST_GATE, LOWEST_GATE, gates), 0.0)  # `maximum` would drop a NaN


@triton.jit
def _head_gates(gate: tl.tuple, chunk: tl.tuple, head: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    raw_g = gate.raw_g
    pointers = raw_g.start + head.to(tl.int64) * raw_g.strides[1] + chunk.tokens.to(tl.int64) * raw_g.strides[0]
    raw = tl.load(pointers, mask=chunk.is_token, other=0.0)
    return _gates(raw, chunk.is_token, gate, head, tl.zeros_like(head), dtype)


@triton.jit
def _with_head_gate(
    chunk: tl.tuple, q: tl.tensor, k: tl.tensor, scales: tl.tuple, gates: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Store the chunk's decay and each token's three factors. Return the two triangles' products of the raw q and k."""
    CHUNK: tl.constexpr = k.shape[0]
    q_scale, k_scale = scales
    sums, total = tl.cumsum(gates, 0), tl.sum(gates)
    factors = chunk.decays + tl.arange(0, CHUNK)
    tl.store(factors, k_scale * tl.exp2(sums))
    tl.store(factors + CHUNK, q_scale * tl.exp2(sums))
    tl.store(factors + 2 * CHUNK, k_scale * tl.exp2(total - sums))
    tl.store(factors + 3 * CHUNK, tl.exp2(total))
    decays = tl.exp2(sums[:, None] - sums[None, :])
    return dot(k, tl.trans(k)) * decays, dot(q, tl.trans(k)) * decays


@triton.jit
def _store_rows(buffer: tl.tensor, chunk: tl.tuple, values: tl.tensor) -> None:
    pointers = scratch_tile(buffer, chunk.first_row, values.shape[0], values.shape[1])
    tl.store(pointers, values, mask=chunk.is_token[:, None])


@triton.jit
def _sums_from_pivot(gates: tl.tuple, level: tl.tensor) -> tl.tensor:
    """Return `G[i] - G[p]`, where p is the last token in the first half of i's block of `2^level`."""
    rows, columns = tl.arange(0, gates[0].shape[0])[:, None], tl.arange(0, gates[0].shape[0])[None, :]
    pivots = (rows >> level << level) + (((1 << level) - 1) >> 1)
    signs = tl.where(columns <= rows, 1.0, 0.0) - tl.where(columns <= pivots, 1.0, 0.0)
    return _weighted_sums(signs, gates)


@triton.jit
def _times(x: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Return `x * factors` in x's dtype. bf16 has the range to multiply in, which takes half of the registers."""
    if x.dtype != tl.bfloat16:
        result = narrow(widen(x) * factors, x.dtype)
    elif INTERPRETED:  # it would multiply the bit patterns
        result = narrow(widen(x) * widen(narrow(factors, x.dtype)), x.dtype)
    else:
        result = x * factors.to(x.dtype)
    return result


@triton.jit
def _store_decay(chunk: tl.tuple, gates: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Store the chunk's decay of each channel. Return the level of the largest blocks that one pivot can serve."""
    tl.store(chunk.decays + tl.arange(0, gates.shape[1]), tl.exp2(tl.sum(gates, 0)))
    level = tl.full((), 0, tl.int32)
    if dtype == tl.bfloat16:  # only it has the range, and with mild gates that saves four levels
        level = tl.where(tl.min(gates) >= MILD_GATE, MILD_LEVEL, level)
    return level


@triton.jit
def _with_channel_gates(
    scratch: tl.tuple, chunk: tl.tuple, q: tl.tensor, k: tl.tensor, scales: tl.tuple, gates: tl.tuple, level: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Store the decayed q and k. Return the two triangles' products of the raw q and k."""
    q_scale, k_scale = scales
    rows, columns = tl.arange(0, k.shape[0])[:, None], tl.arange(0, k.shape[0])[None, :]
    from_start = tl.exp2(_weighted_sums(tl.where(columns <= rows, 1.0, 0.0), gates))
    _store_rows(scratch.decayed_k, chunk, _times(k, from_start * k_scale[:, None]))
    _store_rows(scratch.decayed_q, chunk, _times(q, from_start * q_scale[:, None]))
    to_end = tl.exp2(_weighted_sums(tl.where(columns > rows, 1.0, 0.0), gates))
    _store_rows(scratch.last_k, chunk, _times(k, to_end * k_scale[:, None]))

    # Each product is right in one set of blocks. The later ones replace the rest, which may have overflowed.
    sums = _sums_from_pivot(gates, level)
    keys, decays = tl.trans(_times(k, tl.exp2(-sums))), tl.exp2(sums)
    overlaps, scores = dot(_times(k, decays), keys), dot(_times(q, decays), keys)
    for half in steps(level, _log2(k.shape[0])):
        factors, joins = tl.exp2(-tl.abs(_sums_from_pivot(gates, half + 1))), (rows ^ columns) >> half == 1
        decayed_k = _times(k, factors)
        overlaps = tl.where(joins, dot(decayed_k, tl.trans(decayed_k)), overlaps)
        scores = tl.where(joins, dot(_times(q, factors), tl.trans(decayed_k)), scores)
    return overlaps, scores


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
    schedule: tl.tuple,
    scratch: tl.tuple,
    sizes: tl.tuple,
    CHUNK: tl.constexpr,
    WIDTH: tl.constexpr,
    FACTORS: tl.constexpr,
    DENSE: tl.constexpr,
    OVERLAP: tl.constexpr,
    HEAD_GATE: tl.constexpr,
) -> None:
    """Prepare one head of one part. The tuples are those of `params`. Programs are ordered by part, then by head."""
    await_previous_kernel(OVERLAP)
    dtype: tl.constexpr = scratch.scores.dtype.element_ty
    local_head, number = tl.program_id(0) % sizes.heads, tl.program_id(0) // sizes.heads
    part, head, size = read_part(schedule, number), sizes.first_head + local_head, sizes.key_size
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    if part.count > 0:
        tokens, first_row = tl.arange(0, CHUNK), local_head.to(tl.int64) * sizes.tokens + part.first
        decays = decays_of(scratch, schedule, local_head, number, 4 * CHUNK if FACTORS else WIDTH)
        chunk = Chunk(part.first + tokens, tokens < part.count, first_row, decays)
        if not FACTORS:  # before q and k are loaded, which would not fit the registers beside the gates in fp32
            if HEAD_GATE:
                gates = tl.broadcast_to(_head_gates(gate, chunk, head, dtype)[:, None], (CHUNK, WIDTH))
            else:
                raw = load_tile(gate.raw_g, part, head, 0, size, CHUNK, WIDTH, DENSE)
                channels = tl.minimum(tl.arange(0, WIDTH), size - 1)[None, :]
                gates = _gates(raw, chunk.is_token[:, None], gate, head, channels, dtype)
            level, terms = _store_decay(chunk, gates, dtype), _split(gates, dtype)
        q = load_tile(inputs.q, part, head // sizes.group, 0, size, CHUNK, WIDTH, DENSE)
        k = load_tile(inputs.k, part, head // sizes.group, 0, size, CHUNK, WIDTH, DENSE)
        beta = tl.where(chunk.is_token, sigmoid(_column(gate.raw_beta, head, chunk)), 0.0)
        q_scale, k_scale = _inverse_norm(q) * sizes.scale, _inverse_norm(k)
        if FACTORS:
            gates = _head_gates(gate, chunk, head, dtype)
            overlaps, scores = _with_head_gate(chunk, q, k, (q_scale, k_scale), gates)
        else:
            overlaps, scores = _with_channel_gates(scratch, chunk, q, k, (q_scale, k_scale), terms, level)
        scores = tl.where(columns <= rows, scores * q_scale[:, None] * k_scale[None, :], 0.0)
        _store_rows(scratch.scores, chunk, narrow(scores, dtype))
        lower = tl.where(columns < rows, overlaps * (beta * k_scale)[:, None] * k_scale[None, :], 0.0)
        solver = _inverse(_precise(lower, dtype)).to(tl.float32) * beta[None, :]
        _store_rows(scratch.solvers, chunk, narrow(solver, dtype))
