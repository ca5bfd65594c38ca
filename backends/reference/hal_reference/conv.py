"""The short convolution, for all tokens at once.

The tokens and all sequences' histories are laid end to end in one table. Each output and each stored state is then a
gather of its rows. The channels are independent, and are taken as many at a time as fit the workspace.
"""

import math

import torch
from torch.nn.functional import silu

import hal
from hal_reference.declaring import kernel
from hal_reference.state_pool import store_states

BYTES_PER_ELEMENT = 16  # of a gathered row: itself in fp32, and three copies on the way to its result

ConvCall = hal.ChunkedConvCall | hal.RecurrentConvCall


@kernel("chunked_conv", options=["bias", "activation", "initial_indices", "checkpoints"], batch_invariant=False)
def chunked_conv(call: hal.ChunkedConvCall) -> None:
    with torch.inference_mode():
        slots, rows = call.slots(), torch.arange(call.weight.shape[1] - 1, device=call.device)
        _convolve(call, slots, rows, slots.offsets[:, :, None] + rows, None)


@kernel("recurrent_conv", options=["bias", "activation", "cu_seqlens", "num_accepted_tokens"], batch_invariant=False)
def recurrent_conv(call: hal.RecurrentConvCall) -> None:
    with torch.inference_mode():
        slots, history = call.slots(), call.weight.shape[1] - 1
        rows = torch.arange(history, device=call.device)
        if call.num_accepted_tokens is not None:
            rows = rows + call.num_accepted_tokens.clamp(1, call.steps)[:, None] - 1
        most = 1 if call.cu_seqlens is None else call.steps
        stored = torch.arange(1, history + most, device=call.device)[None, None]
        _convolve(call, slots, rows, stored, None if most == 1 else stored[0] < history + slots.offsets)


def _convolve(
    call: ConvCall, slots: hal.StateSlots, rows: torch.Tensor, stored: torch.Tensor, is_stored: torch.Tensor | None
) -> None:
    """Write the outputs and the states.

    Args:
        rows: `[N, W - 1]`, the rows of its slot that are a sequence's history.
        stored: `[N, states, R]`, the positions in z that go to the first R rows of each of a sequence's targets.
        is_stored: `[N, R]`, False for the rows of a target that are left alone.
    """
    (tokens, channels), width = call.x.shape, call.weight.shape[1]
    positions = torch.arange(tokens, device=call.device) - slots.firsts[slots.owners]
    is_idle = (positions >= slots.lengths[slots.owners])[:, None]
    windows = _sources(call, slots, slots.owners[:, None], positions[:, None] + torch.arange(width, device=call.device))
    states = _sources(call, slots, torch.arange(len(slots.firsts), device=call.device)[:, None, None], stored)
    states, targets = states.flatten(0, 1), slots.targets.flatten()
    block = max(1, call.workspace_bytes // (BYTES_PER_ELEMENT * (windows.numel() + 2 * states.numel())))
    for own in (slice(first, first + block) for first in range(0, channels, block)):
        pool = call.state[:, :, own]
        history = pool[slots.origins[:, None], rows].masked_fill_((slots.origins == 0)[:, None, None], 0)
        table = torch.cat([call.x[:, own].to(pool.dtype), history.flatten(0, 1)])
        y = (table[windows].float() * call.weight[own].T).sum(1)
        if call.bias is not None:
            y += call.bias[own]
        y = silu(y) if call.activation else y
        call.out[:, own] = y.masked_fill_(is_idle, 0).masked_fill_(slots.broken_rows[:, None], math.nan)
        pool, new = pool[:, : states.shape[1]], table[states]
        store_states(pool, new if is_stored is None else new.where(is_stored[:, :, None], pool[targets]), targets)


def _sources(call: ConvCall, slots: hal.StateSlots, sequences: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Return the rows of the table that hold these positions of z, a sequence's history and then its tokens."""
    tokens, history = len(call.x), call.weight.shape[1] - 1
    in_x = (slots.firsts[sequences] + positions - history).clamp(0, tokens - 1)
    return in_x.where(positions >= history, tokens + sequences * history + positions.clamp(min=0))
