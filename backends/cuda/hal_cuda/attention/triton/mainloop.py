"""The main loop of all Triton attention kernels: one tile of rows attends to a range of keys, by an online softmax.

The query heads of one KV head are packed into rows: row r of a sequence is its query `r // group`, in head `r % group`
of that group. A `tile` has each row's token, head and position, and whether the row is real. Its accumulator `acc` is
`(acc_o, row_max, row_sum)`. Wide rows are held as a tuple of chunks of channels.

Scores are kept in base 2. KV blocks start at multiples of N, so that the batch cannot change the order of the sums.

Tensor cores truncate each term to the precision of their accumulator, so over many keys the small probabilities would
drop out. A block's product therefore starts from 0, and is then promoted: added to the total in fp32. That stalls
WGMMA and takes registers, so `Traits.promotes` may leave it out where the range is known to be short.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from hal_cuda.attention import params
from hal_cuda.attention.triton.keys import (
    convert,
    find_faults,
    key_range,
    load,
    locate_block,
    look_ahead,
    read,
    read_listed,
    read_positions,
    sparse_keys,
    visible,
)
from hal_cuda.attention.triton.masks import apply_tree
from hal_cuda.common import sequences
from hal_cuda.common.triton_language import INTERPRETED, LOG2_E, divide, dot, nan, narrow, read_float, steps
from hal_cuda.common.triton_sequences import position_of

NEG_INF = tl.constexpr(-float("inf"))
FP16_SCALE = tl.constexpr(2.0**params.FP16_BOOST)


@triton.jit
def make_tile(p: tl.tuple, sequence: tl.tuple, rows: tl.tensor, kv_head: tl.tensor) -> tl.tuple:
    """Return the tile for `rows` of a sequence, which is given as `(q_start, q_len, kv_len)`."""
    q_start, q_len, kv_len = sequence
    queries = divide(rows, p.group)
    return q_start + queries, rows + (kv_head - queries) * p.group.value, kv_len - q_len + queries, queries < q_len


@triton.jit
def new_accumulator(M: tl.constexpr, TRAITS: tl.constexpr) -> tl.tuple:
    acc_o: tl.tuple = ()
    for _ in tl.static_range(tl.constexpr(TRAITS.value_chunks)):
        acc_o += (tl.zeros([M, tl.constexpr(TRAITS.value_chunk)], tl.float32),)
    return acc_o, tl.full((M,), NEG_INF, tl.float32), tl.zeros((M,), tl.float32)


@triton.jit
def finite(row_max: tl.tensor) -> tl.tensor:
    """Return what to subtract from the scores: the row max, or 0 if that is -inf, which would give NaN."""
    return tl.where(row_max == NEG_INF, 0.0, row_max)


@triton.jit
def read_scale(scale: tl.tuple, kv_head: tl.tensor) -> tl.tensor:
    return scale.number * read_float(scale.heads, kv_head, 1.0)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 / (tl.exp(2 * tl.where(x > 40, 40.0, x)) + 1) if INTERPRETED else libdevice.tanh(x)


@triton.jit
def _queries(q: tl.tuple, tile: tl.tuple, SIZE: tl.constexpr, TRAITS: tl.constexpr) -> tl.tuple:
    tokens, heads, _, real = tile
    rows = q.pointer + tokens.to(tl.int64) * q.token + heads.to(tl.int64) * q.head
    chunks = load(rows, q.channel, real, SIZE, TRAITS, QUERIES=True)
    if TRAITS.fp8_q:
        chunks = [convert(chunk, tl.bfloat16, TRAITS) for chunk in chunks]
    return chunks


@triton.jit
def _gemm_qk(scores: tl.tensor, q: tl.tuple, k: tl.tuple, TRAITS: tl.constexpr) -> tl.tensor:
    """Return `scores + q @ k.T`.

    Where one `dot` feeds another, Triton divides its rows among the warps, unless there are more keys than rows. With
    few rows, most warps would then repeat the others' work. A multiply-add by 1 hides the chain from Triton.
    """
    for index in tl.static_range(len(q)):
        if TRAITS.warps_split_keys and scores.shape[0] >= scores.shape[1]:
            scores = tl.fma(dot(q[index], tl.trans(k[index])), 1.0, scores)
        else:
            scores = dot(q[index], tl.trans(k[index]), scores)
    return scores


@triton.jit
def attend(
    p: tl.tuple,
    nan_key: tl.tensor | None,
    table_row: tl.tensor,
    kv_head: tl.tensor,
    tile: tl.tuple,
    acc: tl.tuple,
    bounds: tl.tuple,
    masks: tl.tuple,
    N: tl.constexpr,
    TRAITS: tl.constexpr,
) -> tl.tuple:
    """Add the keys `[low, high)` of a sequence to the accumulator, and return it.

    `bounds` has that range, and then `visible_to_all` of the tile, which needs no mask. `masks` is from
    `tile_masks`. Without `Traits.promotes`, the accumulator must be new.
    """
    low, high, unmasked_low, unmasked_high = bounds
    if len(masks) > 0:
        unmasked_low = tl.maximum(unmasked_low, tl.max(masks[0]))
        unmasked_high = tl.minimum(unmasked_high, tl.min(masks[1]))
    source = key_range(p, table_row, low, high, TRAITS)
    cursor = look_ahead(p, source, low // N, (), N, TRAITS)
    faults = find_faults(p, source, TRAITS)

    positions, columns = tile[2], tl.arange(0, N)[None, :]
    q = _queries(p.q, tile, TRAITS.key_size, TRAITS)
    q_rope = _queries(p.q_rope, tile, TRAITS.rope_size, TRAITS) if TRAITS.rope_size > 0 else ()
    dtype: tl.constexpr = q[0].dtype
    k_scale = read_scale(p.k_scale, kv_head)
    scale = read_scale(p.scale, kv_head) * k_scale
    factor = LOG2_E if TRAITS.biased else scale * LOG2_E  # above 0, so it can be applied after the max
    if len(p.bias) > 0:
        slopes = read_float(p.bias.slopes, tile[1], 0.0)

    acc_o, row_max, row_sum = acc
    # A row sum of NaN makes the output and the LSE NaN, also after a combine.
    row_sum = tl.where(tl.max(faults) != 0, nan(), row_sum)
    # A sum across warps needs barriers, so with `warps_split_keys` each column keeps its own sum until the end.
    row_sum = tl.where(columns == 0, row_sum[:, None], 0.0) if TRAITS.warps_split_keys else row_sum[:, None]
    for block in steps(low // N, tl.where(high > low, (high - 1) // N + 1, 0), disable_licm=not TRAITS.hoists):
        if TRAITS.keys == "listed":
            k = read_listed(p, cursor, dtype, TRAITS)
            cursor = look_ahead(p, source, block + 1, cursor, N, TRAITS)
        else:
            location, wanted, missing = locate_block(p, source, block, cursor, N, TRAITS)
            cursor = look_ahead(p, source, block + 1, cursor, N, TRAITS)
            k = read(p.k, p.tile_scales, kv_head, location, wanted, dtype, TRAITS.key_size, TRAITS, missing, nan_key)
        v = read(p.v, (), kv_head, location, wanted, dtype, TRAITS.value_size, TRAITS) if len(p.v) > 0 else k

        scores = tl.zeros((positions.shape[0], N), tl.float32)
        if TRAITS.rope_size > 0:
            scores = _gemm_qk(
                scores, q_rope, read(p.k_rope, (), kv_head, location, wanted, dtype, TRAITS.rope_size, TRAITS), TRAITS
            )
            if TRAITS.unscaled_rope:
                scores *= 1 / k_scale
        scores = _gemm_qk(scores, q, k, TRAITS)
        if TRAITS.biased:
            scores *= scale
        if len(p.bias) > 0:
            if p.bias.softcap > 0:
                scores = p.bias.softcap * _tanh(scores * (1 / p.bias.softcap))
            distances = position_of(p.batch.shard, block * N + columns).to(tl.int32) - positions[:, None]
            scores -= slopes[:, None] * tl.abs(distances.to(tl.float32))
        if block * N > tl.minimum(unmasked_high, high) - N:
            if TRAITS.keys == "sparse":
                halves = read_positions(p, source, block * N + columns)  # read again, to save registers
                scores = tl.where(sparse_keys(p, source, halves) >= 0, scores, NEG_INF)
            else:
                stop = tl.minimum(visible(p, positions, positions, sequences.UNBOUNDED)[1], high) - block * N
                stop = tl.minimum(stop, masks[1] - block * N) if len(masks) > 0 else stop
                scores = tl.where(columns < stop[:, None], scores, NEG_INF)
        if TRAITS.keys != "sparse" and block * N < tl.maximum(unmasked_low, low):
            first = tl.maximum(visible(p, positions, positions, sequences.UNBOUNDED)[0], low) - block * N
            first = tl.maximum(first, masks[0] - block * N) if len(masks) > 0 else first
            scores = tl.where(columns >= first[:, None], scores, NEG_INF)
        if len(masks) > 0:
            scores = apply_tree(p, masks, tile, block * N, scores)

        # `high > low` always holds here. Triton issues the next block's copies at the end of the loop, but before a
        # final `if`. With two stages, nothing would overlap them otherwise.
        if not TRAITS.copies_early or high > low:
            new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)
            rescale = tl.exp2(row_max - finite(new_max))[:, None]
            probs = tl.exp2(scores * factor - finite(new_max)[:, None])
            row_max = new_max
            row_sum = row_sum * rescale + (probs if TRAITS.warps_split_keys else tl.sum(probs, 1, keep_dims=True))
            acc_o = _gemm_pv(acc_o, rescale, probs, v, TRAITS)
    if dtype == tl.float16 and not TRAITS.promotes:
        acc_o = [chunk * (1 / FP16_SCALE) for chunk in acc_o]
    return acc_o, row_max, tl.sum(row_sum, 1)


@triton.jit
def _gemm_pv(acc_o: tl.tuple, rescale: tl.tensor, probs: tl.tensor, v: tl.tuple, TRAITS: tl.constexpr) -> tl.tuple:
    """Return `acc_o * rescale + probs @ v`. In fp16 without promotion, `acc_o` is `FP16_SCALE` times too large."""
    dtype: tl.constexpr = v[0].dtype
    probs = narrow(probs * FP16_SCALE if dtype == tl.float16 else probs, dtype)
    result: tl.tuple = ()
    for index in tl.static_range(len(v)):
        if TRAITS.promotes:
            pv = dot(probs, v[index])
            total = tl.fma(acc_o[index], rescale, pv * (1 / FP16_SCALE) if dtype == tl.float16 else pv)
        else:
            total = dot(probs, v[index], acc_o[index] * rescale)
        result += (total,)
    return result
