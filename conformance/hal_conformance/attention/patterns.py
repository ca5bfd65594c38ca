"""Value patterns for one sequence's queries, keys and values. Plain Gaussians would hide a wrong mask or lost split."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from hal_conformance.harness.caches import INT8_STEP


class Tokens(NamedTuple):
    """One sequence in fp32. A pattern gets standard normal values, and changes them in place."""

    q: torch.Tensor  # [queries, H, Dk]
    k: torch.Tensor  # [keys, kv_heads, Dk]
    v: torch.Tensor  # [keys, kv_heads, Dv]


Pattern: TypeAlias = Callable[[Tokens], object]


def peaked(tokens: Tokens) -> None:
    """Let a few keys dominate each softmax. Every third query is zero, so that its LSE counts the keys it sees."""
    tokens.q.mul_(3).flatten(0, 1)[2::3] = 0


def by_position(tokens: Tokens) -> None:
    """Make each token's values depend on its position alone, so that all sequences are prefixes of one prompt.

    The scores rise along the keys, at a rate that differs between rows, so that rows raise their max at other blocks.
    """
    length = len(tokens.k)
    for seed, part in enumerate(tokens):
        values = np.random.default_rng(seed).standard_normal((length, *part.shape[1:]), np.float32)
        part[:] = torch.from_numpy(values[length - len(part) :])
    tokens.k[..., 0] = torch.arange(length)[:, None] % 4096 / 16


def counting(tokens: Tokens) -> None:
    """Make the result the mean of the visible positions, which bf16 holds exactly up to 256."""
    tokens.q.zero_()
    tokens.v[:] = torch.arange(len(tokens.v))[:, None, None]


def tally(tokens: Tokens) -> None:
    """Make each value one-hot and all scores equal. That is exact in any dtype, and a lost key shows at any length."""
    tokens.q.zero_()
    tokens.v[:] = tokens.v == tokens.v.amax(-1, keepdim=True)


def head_numbers(tokens: Tokens) -> None:
    """Make the result the number of the KV head that was read, counted from 1."""
    tokens.v[:] = 1 + torch.arange(tokens.v.shape[1])[:, None]


def rising(tokens: Tokens) -> None:
    """Make each KV block raise the row max for half of the heads. For the others, the first block holds it."""
    _offset(tokens, torch.linspace(-60, 60, len(tokens.k))[:, None])
    tokens.q[:, 1::2, 0] *= -1


def far_below_zero(tokens: Tokens) -> None:
    """Shift all scores by -200, so that every exponential underflows unless the true row max is subtracted."""
    _offset(tokens, -200)


def far_above_zero(tokens: Tokens) -> None:
    _offset(tokens, 200)


def large_values(tokens: Tokens) -> None:
    """Make the values so large that their mean fits fp16, and the sum of any two does not."""
    tokens.v.mul_(4000).add_(45_000).clamp_(max=65_000)


def every_fp8(tokens: Tokens) -> None:
    """Use all finite FP8 numbers, subnormal ones included."""
    k, v = ((pool * 1e4).long().to(torch.uint8).view(torch.float8_e4m3fn) for pool in (tokens.k, tokens.v))
    tokens.k[:], tokens.v[:] = k.float().nan_to_num(), v.float().nan_to_num()  # `v` may be a view of `k`
    tokens.q.mul_(0.03)


def every_int8(tokens: Tokens) -> None:
    """Use all int8 numbers equally often, -128 included."""
    for pool in (tokens.k, tokens.v):
        pool.copy_((pool * 1e4).long().to(torch.int8) * INT8_STEP)


def uneven_queries(tokens: Tokens) -> None:
    """Make some rows of queries far larger than fp16 can hold, and their neighbours far smaller."""
    rows = tokens.q.flatten(0, 1)
    rows[::2] *= 2e6
    rows[1::4] *= 1e-30


def stated(logits: list[float], values: list[float]) -> Pattern:
    """Return a pattern with these unscaled scores, and these values in every channel. A single one is broadcast."""

    def pattern(tokens: Tokens) -> None:
        tokens.q.zero_()[..., 0] = 1
        tokens.k[..., 0] = torch.tensor(logits)[:, None]
        tokens.v[:] = torch.tensor(values)[:, None, None]

    return pattern


def new_tokens_are_one(tokens: Tokens) -> None:
    """Make the result the fraction of the visible keys that belong to the new chunk."""
    tokens.q.zero_()
    tokens.v.zero_()[len(tokens.v) - len(tokens.q) :] = 1


def _offset(tokens: Tokens, scores: torch.Tensor | float) -> None:
    tokens.q[..., 0] = math.sqrt(tokens.q.shape[-1])
    tokens.k[..., 0] = scores
