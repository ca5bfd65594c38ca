"""The oracle of `attn_res`, token by token in float64, and its error bounds.

The updates are exact: the sum of two floats is rounded once. For the output, a kernel works in fp32, may use a fast
exponential and root, and rounds once:

- A score has the bound of `attention.bounds`, with the hidden size as the head size.
- Scores that are off by `d_i` move the mix y by at most `sum(p_i * expm1(d_i) * |x_i - y|) * exp(max(d))`.
- The mix of n sources is off by `(16 + 2 n) U32` of its terms' sizes, which allows for rescaling it after each source.
  A softmax weight below the smallest normal number may be dropped.
- The root mean square of y moves by at most that of y's error, and by `(16 + 2 sqrt(D)) U32` of itself.
"""

from typing import Any, NamedTuple

import torch

from hal_conformance.attention.bounds import score_error
from hal_conformance.harness.tolerance import U32, Bounded

TINY = torch.finfo(torch.float32).smallest_normal


class Answer(NamedTuple):
    out: Bounded
    prefix: torch.Tensor
    blocks: torch.Tensor


def oracle(
    prefix: torch.Tensor,
    delta: torch.Tensor | None,
    blocks: torch.Tensor,
    norm_weight: torch.Tensor,
    qk_weight: torch.Tensor,
    output_norm_weight: torch.Tensor | None,
    num_blocks: int,
    block_write_idx: int,
    eps: float,
    output_norm_eps: Any,
) -> Answer:
    """Return the output, and `prefix` and `blocks` after the call. The arguments are not changed."""
    if delta is not None:
        prefix = (prefix.double() + delta.double()).to(prefix.dtype)
    if block_write_idx >= 0:
        blocks = blocks.clone()
        blocks[:, block_write_idx] = prefix
    query = norm_weight.double() * qk_weight.double()
    out = Bounded(*torch.zeros(2, *prefix.shape, dtype=torch.float64))
    for token in range(len(prefix)):
        mixed = _mix(torch.vstack([blocks[token, :num_blocks], prefix[token]]).double(), query, eps)
        if output_norm_weight is not None:
            mixed = _normalize(mixed, output_norm_weight.double(), output_norm_eps)
        out.value[token], out.error[token] = mixed
    return Answer(out.rounded(prefix.dtype), prefix, blocks)


def _mix(sources: torch.Tensor, query: torch.Tensor, eps: float) -> Bounded:
    normalized = sources / (sources.square().mean(1, keepdim=True) + eps).sqrt()
    scores = normalized @ query
    shares = scores.softmax(0)
    mixed = shares @ sources

    off = score_error(normalized.abs() @ query.abs() + scores.abs().max(), None, len(query), torch.float32)
    moved = (shares * off.expm1()) @ (sources - mixed).abs() * off.max().exp()
    return Bounded(mixed, moved + ((16 + 2 * len(sources)) * U32 * shares + TINY) @ sources.abs())


def _normalize(mixed: Bounded, weight: torch.Tensor, eps: float) -> Bounded:
    root = (mixed.value.square().mean() + eps).sqrt()
    root_error = mixed.error.square().mean().sqrt() + (16 + 2 * len(weight) ** 0.5) * U32 * root
    error = (mixed.error + mixed.value.abs() * root_error / root) / (root - root_error)
    return Bounded(mixed.value / root * weight, error * weight.abs())
