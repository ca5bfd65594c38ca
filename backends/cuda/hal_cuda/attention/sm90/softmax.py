"""The online softmax of a thread's two rows, in base 2, with lazy rescaling.

`row_max` need not be the row's highest score, so long as P does not overflow. So a block is exponentiated with the
current `row_max`, which saves the max reduction and the rescaling of O. Only if the block's P then adds up to more than
2^HEADROOM does a warp raise `row_max` and exponentiate the block again. That costs no precision, as `row_max` is never
above the highest score. In fp16 it is set `Sm90Config.boost` below that, so that small probabilities do not underflow.

Only the rows that need it are raised, so a row's bits do not depend on the tile's other rows.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Boolean, Float32, cute

from hal_cuda.attention.cute.numerics import NEG_INF, finite
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.common.cute_block import lane
from hal_cuda.common.cute_dtypes import pack
from hal_cuda.common.ptx import LOG2_E, exp2, where

HEADROOM = 15  # 2^15 is the largest power of two in fp16


class Accumulator(NamedTuple):
    """A thread's softmax state, in registers. Until it is reduced, `row_sum` covers only the thread's own columns."""

    acc_o: cute.Tensor
    row_max: cute.Tensor
    row_sum: cute.Tensor


def new_accumulator(acc_o: cute.Tensor, rows: int = 2) -> Accumulator:
    acc = Accumulator(acc_o, cute.make_rmem_tensor(rows, Float32), cute.make_rmem_tensor(rows, Float32))
    for part, value in zip(acc, (0.0, NEG_INF, 0.0), strict=True):
        part.fill(value)
    return acc


def elements(fragment: cute.Tensor, row: int) -> list[int]:
    """Return the fragment's indices for one of this thread's two rows, by rising column."""
    return [i for i in range(cute.size(fragment)) if i // 2 % 2 == row]


def apply_softcap(p: AttentionParams, scores: cute.Tensor) -> None:
    if p.bias:
        factor = p.scale.number * cute.arch.rcp_approx(p.bias.softcap)
        for i in range(cute.size(scores)):
            scores[i] = cute.math.tanh(scores[i] * factor, fastmath=True)


def _max_of_row(values: Sequence[Float32]) -> Float32:
    """Return a row's maximum across its quad. Four independent chains hide the latency of `fmax`."""
    chains = [functools.reduce(cute.arch.fmax, values[start::4]) for start in range(4)]
    block_max = cute.arch.fmax(cute.arch.fmax(*chains[:2]), cute.arch.fmax(*chains[2:]))
    for distance in (1, 2):
        block_max = cute.arch.fmax(block_max, cute.arch.shuffle_sync_bfly(block_max, distance))
    return block_max


def _factor(p: AttentionParams) -> Float32:
    """Return the factor that turns a score into a base-2 exponent."""
    return (p.bias.softcap if p.bias else p.scale.number) * LOG2_E


def _exponentiate(p: AttentionParams, scores: cute.Tensor, offsets: Sequence[Float32]) -> list[Float32]:
    return [exp2(cute.math.fma(scores[i], _factor(p), -offsets[i // 2 % 2])) for i in range(cute.size(scores))]


def _sum_rows(weights: Sequence[Float32]) -> list[Float32]:
    """Return this thread's sum of each row, from two independent chains."""
    chains = [functools.reduce(operator.add, weights[start::4]) for start in range(4)]
    return [chains[0] + chains[1], chains[2] + chains[3]]


def _round(weights: Sequence[Float32], probs: cute.Tensor, config: Sm90Config) -> None:
    for i in range(cute.size(probs)):
        probs[i] = pack(weights[2 * i], weights[2 * i + 1], config)


def rescale_rows(acc_o: cute.Tensor, factors: Sequence[Float32]) -> None:
    for row, factor in enumerate(factors):
        for i in elements(acc_o, row):
            acc_o[i] *= factor


def update_with_new_max(
    p: AttentionParams,
    scores: cute.Tensor,
    acc: Accumulator,
    probs: cute.Tensor,
    config: Sm90Config,
    raised: Sequence[Boolean] = (),
) -> tuple[Float32, Float32]:
    """Raise the max of the `raised` rows, or of both. Fill `probs`, update the sums, and return O's rescale factors."""
    old_max = [acc.row_max[0], acc.row_max[1]]
    for row in (0, 1):
        block_max = _max_of_row([scores[i] for i in elements(scores, row)])
        new_max = cute.arch.fmax(cute.math.fma(block_max, _factor(p), Float32(-config.boost)), old_max[row])
        acc.row_max[row] = where(raised[row], new_max, old_max[row]) if raised else new_max
    offsets = [finite(acc.row_max[row]) for row in (0, 1)]
    rescales = exp2(old_max[0] - offsets[0]), exp2(old_max[1] - offsets[1])
    _round(weights := _exponentiate(p, scores, offsets), probs, config)
    for row, added in enumerate(_sum_rows(weights)):
        acc.row_sum[row] = acc.row_sum[row] * rescales[row] + added
    return rescales


def _add_row_sums(acc: Accumulator, added: Sequence[Float32]) -> None:
    for row in (0, 1):
        acc.row_sum[row] += added[row]


def _fit(added: Sequence[Float32]) -> Boolean:
    """Return whether all sums in the warp are within the headroom."""
    return cute.arch.vote_all_sync((added[0] <= 2.0**HEADROOM) & (added[1] <= 2.0**HEADROOM))


def _overflowing_rows(added: Sequence[Float32]) -> list[Boolean]:
    """Return for each row whether one of its quad's sums is too large, or NaN."""
    return [(cute.arch.vote_ballot_sync(own <= 2.0**HEADROOM) >> (lane() & 28)) & 15 != 15 for own in added]


@cute.jit
def update(
    p: AttentionParams, scores: cute.Tensor, acc: Accumulator, probs: cute.Tensor, config: Sm90Config
) -> tuple[Float32, Float32]:
    """Run one block's softmax step: fill `probs` and update `acc`. Return the factors by which O was rescaled.

    A row whose max is still -inf gives a sum of inf or NaN, and so takes the path that sets its max.
    """
    weights = _exponentiate(p, scores, (acc.row_max[0], acc.row_max[1]))
    added = _sum_rows(weights)
    _round(weights, probs, config)
    rescales = (Float32(1), Float32(1))
    if _fit(added):
        _add_row_sums(acc, added)
    else:
        rescales = update_with_new_max(p, scores, acc, probs, config, _overflowing_rows(added))
        rescale_rows(acc.acc_o, rescales)
    return rescales


def reduce_row_sum(acc: Accumulator) -> None:
    """Add up each row sum across its quad."""
    for row in (0, 1):
        for distance in (1, 2):
            acc.row_sum[row] += cute.arch.shuffle_sync_bfly(acc.row_sum[row], distance)
