"""The oracle of `recurrent_kda`, token by token in float64, and its error bounds.

A kernel works in fp32, may use fast exponentials and roots, and rounds what it stores once. A step multiplies each row
of the state by a decay and by `I - beta k k^T`, and neither makes a vector longer. So the bound follows the length of
each row's error, which only adds up. With `c = (16 + 2 sqrt(K)) U32` for a sum over K, as in attention:

- A decay `exp(g)` is off by `32 U32 (1 + |g| + f)` of itself, where f is the factor before the softplus or the sigmoid.
  That allows for a softplus taken as `log(1 + exp(x))`, whose error is absolute.
- The update is off by `2 c (|row| + |v|)`: once for `S @ k`, and once for the norm of k, which enters twice.
- An output is off by the row's error and `2 c (|row| + |v|)`, times the length of q.

A state that is rounded to 16 bits between tokens is far outside, and so is a product in TF32.
"""

import itertools
import math

import torch

from hal_conformance.harness.tolerance import U32, Bounded
from hal_conformance.state_slots.oracle import Answer, sequences_in_order, stacked


def oracle(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    raw_g: torch.Tensor,
    raw_beta: torch.Tensor,
    A_log: torch.Tensor,
    dt_bias: torch.Tensor | None,
    lower_bound: float | None,
    state: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    state_indices: torch.Tensor,
    num_accepted_tokens: torch.Tensor | None,
) -> Answer:
    """Return the expected result, for tensors without the leading axis of 1. The arguments are not changed."""
    size, (queries, keys) = q.shape[2], unit_vectors(q, k, v.shape[1])
    decay = decays(raw_g, A_log, dt_bias, lower_bound)
    sum_error = 2 * (16 + 2 * size**0.5) * U32

    out = Bounded(*torch.zeros(2, *v.shape, dtype=torch.float64))
    written: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for sequence, first, end in sequences_in_order(cu_seqlens, out.value):
        slots = state_indices[sequence].reshape(-1).tolist()
        accepted = 1 if num_accepted_tokens is None else max(int(num_accepted_tokens[sequence]), 1)
        if (max(slots) if accepted > len(slots) else slots[accepted - 1]) <= 0:
            out.value[first:end] = 0
            continue
        if accepted > len(slots) or slots[accepted - 1] >= len(state):
            continue
        rows = state[slots[accepted - 1]].double()  # [H, V, K]
        error = torch.zeros(*rows.shape[:2], 1, dtype=torch.float64)
        for token, slot in zip(range(first, end), itertools.chain(slots, itertools.repeat(slots[-1])), strict=False):
            query, key, value = queries[token, :, :, None] / size**0.5, keys[token, :, :, None], v[token, :, :, None]
            error = error * decay.value[token].amax(1)[:, None, None] + _length(rows * decay.error[token, :, None])
            rows = rows * decay.value[token, :, None]
            rounded = sum_error * (_length(rows) + value.abs())
            rows = rows + raw_beta[token, :, None, None].double().sigmoid() * (value - rows @ key) @ key.mT
            error = error + rounded
            out.value[token], out.error[token] = (rows @ query)[..., 0], ((error + rounded) * _length(query.mT))[..., 0]
            if slot >= len(state):
                out.value[token] = math.nan
            elif slot > 0:
                written[slot] = rows, error.expand_as(rows)

    return Answer(out.rounded(q.dtype), list(written), stacked(written, state).rounded(state.dtype))


def unit_vectors(q: torch.Tensor, k: torch.Tensor, heads: int) -> list[torch.Tensor]:
    """Return q and k after their norms, with a copy for each of the `heads` of v."""
    units = (x.double() / (x.double().square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    return [x.repeat_interleave(heads // q.shape[1], 1) for x in units]


def decays(
    raw_g: torch.Tensor, A_log: torch.Tensor, dt_bias: torch.Tensor | None, lower_bound: float | None
) -> Bounded:
    """Return each token's decay: `[T, H, K]`, or `[T, H, 1]` for one gate in each head."""
    gates, rate = torch.atleast_3d(raw_g.double()), A_log.double().exp().reshape(-1, 1)
    if dt_bias is not None:
        gates = gates + dt_bias.double().reshape(gates.shape[1:])
    if lower_bound is None:
        factor, curve = -rate, torch.logaddexp(gates, torch.zeros_like(gates))
    else:
        factor, curve = torch.full_like(rate, lower_bound), 1 / (1 + (-rate * gates).exp())
    log = factor * curve
    return Bounded(log.exp(), log.exp() * 32 * U32 * (1 + log.abs() + factor.abs()))


def _length(rows: torch.Tensor) -> torch.Tensor:
    return rows.square().sum(-1, keepdim=True).sqrt()
