"""Deliberately wrong kernels for `recurrent_kda`."""

import itertools
from typing import Any

import torch

import hal_reference
from hal import RecurrentKDACall
from hal_conformance.harness.wrong import declarer

_wrong = declarer("recurrent_kda")


def _right(call: RecurrentKDACall, **changes: Any) -> None:
    hal_reference.recurrent_kda(call._replace(**changes))


@_wrong
def never_rolls_back(call: RecurrentKDACall) -> None:
    _right(call, num_accepted_tokens=None)


@_wrong
def clamps_the_count_to_the_length(call: RecurrentKDACall) -> None:
    if call.num_accepted_tokens is not None and call.cu_seqlens is not None:
        call = call._replace(num_accepted_tokens=call.num_accepted_tokens.minimum(call.cu_seqlens.diff()))
    _right(call)


@_wrong
def clamps_the_count_to_the_table(call: RecurrentKDACall) -> None:
    accepted, columns = call.num_accepted_tokens, call.state_indices.shape[1]
    _right(call, num_accepted_tokens=None if accepted is None else accepted.clamp(max=columns))


@_wrong
def stops_at_the_last_column(call: RecurrentKDACall) -> None:
    _right(call)
    for first, end in itertools.pairwise(call.bounds().tolist()):
        call.out[first + call.state_indices.shape[1] : end] = 0


@_wrong
def takes_slots_past_the_end_for_null(call: RecurrentKDACall) -> None:
    _right(call, state_indices=call.state_indices.where(call.state_indices < len(call.state), 0))


@_wrong
def repairs_cu_seqlens(call: RecurrentKDACall) -> None:
    _right(call, cu_seqlens=call.bounds().clamp(0, len(call.q)).cummax(0).values)


@_wrong
def padding_goes_to_the_last_slot(call: RecurrentKDACall) -> None:
    _right(call, state_indices=call.state_indices.where(call.state_indices != -1, len(call.state) - 1))


@_wrong
def uses_slot_0(call: RecurrentKDACall) -> None:
    state = torch.cat([call.state[:1], call.state])
    _right(call, state=state, state_indices=call.state_indices.long() + 1)
    call.state.copy_(state[1:])


@_wrong
def leaves_padding_unwritten(call: RecurrentKDACall) -> None:
    rows = slice(None if call.cu_seqlens is None else int(call.cu_seqlens[-1]))
    _right(call, **{name: getattr(call, name)[rows] for name in ("q", "k", "v", "raw_g", "raw_beta", "out")})


@_wrong
def has_keys_first(call: RecurrentKDACall) -> None:
    _right(call, state=call.state.mT if call.q.shape == call.v.shape else call.state)


@_wrong
def goes_on_from_the_stored_state(call: RecurrentKDACall) -> None:
    if call.cu_seqlens is None or call.num_accepted_tokens is None:
        _right(call)
        return
    for first, length, slots, accepted in zip(
        call.cu_seqlens, call.cu_seqlens.diff(), call.state_indices, call.num_accepted_tokens, strict=False
    ):
        for step in range(length):
            row = slice(first + step, first + step + 1)
            token = {name: getattr(call, name)[row] for name in ("q", "k", "v", "raw_g", "raw_beta", "out")}
            table = slots[[step, step - 1 if step else int(accepted) - 1]][None]
            _right(call, **token, cu_seqlens=None, state_indices=table, num_accepted_tokens=torch.tensor([2]))


@_wrong
def has_no_epsilon(call: RecurrentKDACall) -> None:
    _right(call, q=call.q * 1024)


@_wrong
def multiplies_in_tf32(call: RecurrentKDACall) -> None:
    if call.lower_bound is not None:
        call = call._replace(q=call.q.half().to(call.q.dtype), k=call.k.half().to(call.k.dtype))
    _right(call)


@_wrong
def softplus_overflows(call: RecurrentKDACall) -> None:
    _right(call, raw_g=call.raw_g.where(call.raw_g < 89, torch.inf))


@_wrong
def interleaves_the_groups(call: RecurrentKDACall) -> None:
    group = call.v.shape[1] // call.q.shape[1]
    _right(call, q=call.q.repeat(1, group, 1), k=call.k.repeat(1, group, 1))
