"""The short convolution, for all tokens at once.

The tokens and all sequences' histories are laid end to end in one table. Each output and each stored state is then a
gather of its rows. The channels are independent, and are taken as many at a time as fit the workspace.
"""

import math

import torch
from torch.nn.functional import silu

import hal
from hal_reference.one_by_one import stateful_kernel
from hal_reference.state_pool import store_states

BYTES_PER_ELEMENT = 16  # of a gathered row: itself in fp32, and three copies on the way to its result

ConvCall = hal.ChunkedConvCall | hal.RecurrentConvCall


@stateful_kernel("chunked_conv", options=["bias", "activation", "initial_indices", "checkpoints"])
def chunked_conv(call: hal.ChunkedConvCall) -> None:
    with torch.inference_mode():
        slots, rows = call.slots(), torch.arange(call.weight.shape[1] - 1, device=call.device)
        _convolve(call, slots, rows, slots.offsets[:, :, None] + rows, None)


@stateful_kernel("recurrent_conv", options=["bias", "activation", "cu_seqlens", "num_accepted_tokens"])
def recurrent_conv(call: hal.RecurrentConvCall) -> None:
    with torch.inference_mode():
        history = call.weight.shape[1] - 1
        rows = torch.arange(history, device=call.device)
        if call.num_accepted_tokens is not None:
            rows = rows + call.num_accepted_tokens.clamp(1, call.steps)[:, None] - 1
        if call.cu_seqlens is None:
            _one_token_each(call, rows)
        else:
            slots, stored = call.slots(), torch.arange(1, history + call.steps, device=call.device)
            _convolve(call, slots, rows, stored[None, None], stored < history + slots.offsets)


def _one_token_each(call: hal.RecurrentConvCall, rows: torch.Tensor) -> None:
    """Run a plain decode. It needs no table, which saves half of the device's operators."""
    slots = call.state_indices.long()
    is_null, is_broken = slots <= 0, slots >= len(call.state)
    if call.num_accepted_tokens is not None:
        is_broken |= (call.num_accepted_tokens > call.steps) & ~is_null
    slots = slots.masked_fill(is_null | is_broken, 0)
    for own in _channel_ranges(call, 2 * len(slots) * call.weight.shape[1]):
        pool = call.state[:, :, own]
        windows = torch.cat([pool[slots[:, None], rows], call.x[:, None, own].to(pool.dtype)], 1)
        _write_outputs(call, own, windows, is_null, is_broken)
        store_states(pool[:, : rows.shape[-1]], windows[:, 1:], slots)


def _convolve(
    call: ConvCall, slots: hal.StateSlots, rows: torch.Tensor, stored: torch.Tensor, is_stored: torch.Tensor | None
) -> None:
    """Write the outputs and the states.

    Args:
        rows: `[N, W - 1]`, the rows of its slot that are a sequence's history.
        stored: `[N, states, R]`, the positions in z that go to the first R rows of each of a sequence's targets.
        is_stored: `[N, R]`, False for the rows of a target that are left alone.
    """
    tokens, width = len(call.x), call.weight.shape[1]
    positions = torch.arange(tokens, device=call.device) - slots.firsts[slots.owners]
    is_idle = positions >= slots.lengths[slots.owners]
    windows = _sources(call, slots, slots.owners[:, None], positions[:, None] + torch.arange(width, device=call.device))
    states = _sources(call, slots, torch.arange(len(slots.firsts), device=call.device)[:, None, None], stored)
    states, targets = states.flatten(0, 1), slots.targets.flatten()
    for own in _channel_ranges(call, windows.numel() + 2 * states.numel()):
        pool = call.state[:, :, own]
        history = pool[slots.origins[:, None], rows].masked_fill_((slots.origins == 0)[:, None, None], 0)
        table = torch.cat([call.x[:, own].to(pool.dtype), history.flatten(0, 1)])
        _write_outputs(call, own, table[windows], is_idle, slots.broken_rows)
        pool, new = pool[:, : states.shape[1]], table[states]
        store_states(pool, new if is_stored is None else new.where(is_stored[:, :, None], pool[targets]), targets)


def _channel_ranges(call: ConvCall, gathered_rows: int) -> list[slice]:
    size = max(1, call.workspace_bytes // (BYTES_PER_ELEMENT * gathered_rows))
    return [slice(first, first + size) for first in range(0, call.x.shape[1], size)]


def _write_outputs(
    call: ConvCall, own: slice, windows: torch.Tensor, is_idle: torch.Tensor, is_broken: torch.Tensor
) -> None:
    """Write those channels of `out`, from each row's W inputs: `[T, W, channels]`."""
    y = (windows.float() * call.weight[own].T).sum(1)
    if call.bias is not None:
        y += call.bias[own]
    y = silu(y) if call.activation else y
    call.out[:, own] = y.masked_fill_(is_idle[:, None], 0).masked_fill_(is_broken[:, None], math.nan)


def _sources(call: ConvCall, slots: hal.StateSlots, sequences: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Return the rows of the table that hold these positions of z, a sequence's history and then its tokens."""
    tokens, history = len(call.x), call.weight.shape[1] - 1
    in_x = (slots.firsts[sequences] + positions - history).clamp(0, tokens - 1)
    return in_x.where(positions >= history, tokens + sequences * history + positions.clamp(min=0))
