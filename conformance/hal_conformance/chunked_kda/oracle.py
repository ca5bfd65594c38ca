"""The oracle of `chunked_kda`, token by token in float64, and its error bounds.

A kernel may round the operands of its products to q's dtype, whose unit roundoff is u. Eight operands lie between a
chunk's inputs and its results: the state, the decayed k and q, the two triangles, the residuals `v - S @ k`, the
updates, and the keys that store them. Each rounding moves a sum by about u times its largest term or total, and a step
of the recurrence makes no error longer. So with m the largest of `|S|`, `|S @ k|`, `|S @ q|` and `|v|` that the head
has seen in its sequence, for unit q and k, a state is held to `8 u m`, and an output to `8 u m / sqrt(K)`.

In fp32 the sums and the fast exponentials count for more than the operands, so u is at least `recurrent_kda`'s error of
a decay, `32 U32`. This bound is for errors of independent signs. One for the worst case would pass almost anything.
"""

from typing import Any

import torch

from hal_conformance.harness.tolerance import U32, Bounded, roundoff
from hal_conformance.recurrent_kda.oracle import decays, unit_vectors
from hal_conformance.state_slots.oracle import Answer, prompts, stacked

ROUNDINGS = 8


def oracle(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, raw_beta: torch.Tensor, state: torch.Tensor, **others: Any
) -> Answer:
    """Return the expected result, for tensors without the leading axis of 1. The arguments are not changed."""
    decay = decays(*(others[name] for name in ("raw_g", "A_log", "dt_bias", "lower_bound"))).value[:, :, None]
    queries, keys = (x[..., None] for x in unit_vectors(q, k, v.shape[1]))
    values, beta = v.double()[..., None], raw_beta.double().sigmoid()[..., None, None]
    share, scale = ROUNDINGS * max(roundoff(q.dtype), 32 * U32), q.shape[2] ** -0.5

    out = Bounded(*torch.zeros(2, *v.shape, dtype=torch.float64))
    written: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for prompt in prompts(others, len(state), out.value):
        rows = state[prompt.origin].double() if prompt.origin > 0 else out.value.new_zeros(state.shape[1:])
        largest = rows.abs().amax((1, 2), keepdim=True)
        for count, token in enumerate(prompt.rows, 1):
            rows = rows * decay[token]
            recalled = rows @ keys[token]
            rows = rows + beta[token] * (values[token] - recalled) * keys[token].mT
            result = rows @ queries[token]
            sizes = torch.cat([rows, recalled, result, values[token]], 2).abs()
            largest = largest.maximum(sizes.amax((1, 2), keepdim=True))
            out.value[token], out.error[token] = scale * result[..., 0], scale * share * largest[..., 0]
            written |= {slot: (rows, share * largest) for slot, offset in prompt.stores.items() if offset == count}
    return Answer(out.rounded(q.dtype), list(written), stacked(written, state).rounded(state.dtype))
