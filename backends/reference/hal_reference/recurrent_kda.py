"""Recurrent KDA, one token of many sequences at a time.

Every sequence takes every step, as dropping those that have ended would sync. Their outputs go to a spare row, and
their state stores repeat a live sequence's store. No matrix product is used, as it might run in TF32. A sequence with
more tokens than `state_indices` has columns continues in `kda_chunks`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

import hal
from hal_reference.kda_chunks import advance_in_chunks, may_need_chunks
from hal_reference.kda_tokens import activated, kda_head_ranges, kda_select_heads
from hal_reference.one_by_one import stateful_kernel
from hal_reference.state_pool import store_states

OPTIONS = ("dt_bias", "lower_bound", "grouped", "head_gate", "cu_seqlens", "num_accepted_tokens")
BYTES_PER_ELEMENT = 20  # a state in fp32, a product, and two copies on the way to its slot


class Schedule(NamedTuple):
    """Each step's token and state slot, for N sequences. One that is padding or breaks a bound is always idle."""

    initial_slots: torch.Tensor  # [N]: the slot that the sequence starts from, or 0 for none
    rows: torch.Tensor  # [N, steps]: each step's token, or T for none
    slots: torch.Tensor  # [N, steps]: each step's slot, or 0 for none
    ends: torch.Tensor  # [N]: where its tokens end if it has more of them than steps, or else 0


@stateful_kernel("recurrent_kda", options=OPTIONS)
def recurrent_kda(call: hal.RecurrentKDACall) -> None:
    _, heads, values, keys = call.state.shape
    with torch.inference_mode():
        out = call.out.new_zeros(len(call.out) + 1, heads, values)
        for own, plan in _split_work(call, BYTES_PER_ELEMENT * (values + 2) * (keys + 2)):
            _advance(kda_select_heads(call, own), out[:, own], plan)
        _store_output(call, out)


def _store_output(call: hal.RecurrentKDACall, out: torch.Tensor) -> None:
    """Copy `out [T + 1, H, V]` to `call.out`, without its last row, and with NaN in rows that break a bound."""
    call.out.copy_(out[:-1].masked_fill_(call.broken_rows()[:, None, None], math.nan))


def _split_work(call: hal.RecurrentKDACall, head_bytes: int) -> Iterator[tuple[slice, Schedule]]:
    """Yield a range of heads and the schedule of a group of sequences, as many as fit the workspace.

    `head_bytes` is the temporary memory for one head of one sequence. The heads are split first, because
    `advance_in_chunks` passes over all T rows for each group of sequences.
    """
    fitting = max(1, call.workspace_bytes // head_bytes)
    heads = max(1, fitting // len(call.state_indices))
    for plan in zip(*(part.split(fitting) for part in schedule(call)), strict=True):
        yield from ((own, Schedule(*plan)) for own in kda_head_ranges(call, heads))


def schedule(call: hal.RecurrentKDACall) -> Schedule:
    tokens, bounds, origins = len(call.q), call.bounds(), call.origins()
    runs, steps = (origins > 0) & (origins < len(call.state)), 1
    if call.cu_seqlens is not None:
        runs, steps = runs & call.in_order(), min(call.state_indices.shape[1], tokens)
    firsts, ends = bounds[:-1].masked_fill(~runs, 0), bounds[1:].masked_fill(~runs, 0)
    rows, slots = firsts[:, None] + torch.arange(steps, device=call.device), call.state_indices[:, :steps].long()
    is_idle = rows >= ends[:, None]
    return Schedule(
        origins.masked_fill(~runs, 0),
        rows.masked_fill(is_idle, tokens),
        slots.masked_fill(is_idle | (slots < 0) | (slots >= len(call.state)), 0),
        ends.masked_fill(ends <= firsts + steps, 0),
    )


def _advance(call: hal.RecurrentKDACall, out: torch.Tensor, plan: Schedule) -> None:
    state = call.state[plan.initial_slots].float()
    for step, (row, slot) in enumerate(zip(plan.rows.unbind(1), plan.slots.unbind(1), strict=True), 1):
        q, k, v, g, beta = activated(call, row)
        state *= g.exp()[:, :, None]
        update = beta * (v - (state * k[:, :, None]).sum(-1))
        state.addcmul_(update[..., None], k[:, :, None])
        out[row] = (state * q[:, :, None]).sum(-1).to(out.dtype)
        if step == plan.rows.shape[1] and may_need_chunks(call):
            advance_in_chunks(call, out, state, row + 1, plan.ends)
        store_states(call.state, state, slot)
