"""The oracles of the convolution, in float64, and their error bounds.

A sum of W products and a bias in fp32 is off by at most `(W + 2) U32` times the sum of their sizes. SiLU's slope is
below 1.1, and a fast sigmoid adds `32 U32 (1 + |y|)` of the result. A state is a copy of inputs, and is exact.
"""

from collections.abc import Mapping
from typing import Any

import torch

from hal_conformance.harness.tolerance import U32, Bounded
from hal_conformance.state_slots.oracle import Answer, prompts, sequences_in_order, stacked

UNDERFLOW = 1e-30  # a sigmoid may be 0 where the exponential passes the range of fp32


def chunked(x: torch.Tensor, state: torch.Tensor, **others: Any) -> Answer:
    """Return the expected result of `chunked_conv`. The arguments are not changed."""
    out, history = Bounded(*torch.zeros(2, *x.shape, dtype=torch.float64)), others["weight"].shape[-1] - 1
    written: dict[int, torch.Tensor] = {}
    for rows, origin, stores in prompts(others, len(state), out.value):
        before = state[origin, :history] if origin > 0 else state.new_zeros(history, x.shape[1])
        z = torch.cat([before.double(), x[rows].double()])
        out.value[rows], out.error[rows] = _convolved(z, others)
        written |= {slot: z[offset : offset + history] for slot, offset in stores.items()}
    return _answer(out.rounded(x.dtype), written, state)


def recurrent(x: torch.Tensor, state: torch.Tensor, **others: Any) -> Answer:
    """Return the expected result of `recurrent_conv`. The arguments are not changed."""
    out, history = Bounded(*torch.zeros(2, *x.shape, dtype=torch.float64)), others["weight"].shape[-1] - 1
    steps, counts = state.shape[1] - history + 1, others.get("num_accepted_tokens")
    written: dict[int, torch.Tensor] = {}
    for n, first, end in sequences_in_order(others["cu_seqlens"], out.value):
        slot, accepted = int(others["state_indices"][n]), 1 if counts is None else max(int(counts[n]), 1)
        if slot <= 0:
            out.value[first:end] = 0
        elif first < end and slot < len(state) and accepted <= steps:
            rows = slice(first, min(end, first + steps))
            z = torch.cat([state[slot, accepted - 1 :][:history].double(), x[rows].double()])
            out.value[rows], out.error[rows] = _convolved(z, others)
            written[slot] = z[1:]
    return _answer(out.rounded(x.dtype), written, state)


def _convolved(z: torch.Tensor, arguments: Mapping[str, Any]) -> Bounded:
    weight, bias = arguments["weight"].double().flatten(1), arguments["bias"]
    terms, bias = z.unfold(0, weight.shape[1], 1) * weight, z.new_zeros(()) if bias is None else bias.double()
    y, error = terms.sum(2) + bias, (weight.shape[1] + 2) * U32 * (terms.abs().sum(2) + bias.abs())
    if arguments["activation"] is None:
        return Bounded(y, error)
    result = y * y.sigmoid()
    return Bounded(result, 1.1 * error + 32 * U32 * (1 + y.abs()) * result.abs() + UNDERFLOW)


def _answer(out: Bounded, written: Mapping[int, torch.Tensor], state: torch.Tensor) -> Answer:
    """Return the answer, where `written` has the first rows of each slot. Its other rows stay as they are."""
    whole = {slot: torch.cat([rows, state[slot, len(rows) :].double()]) for slot, rows in written.items()}
    return Answer(out, list(whole), stacked({slot: (rows, rows.new_zeros(())) for slot, rows in whole.items()}, state))
