"""Recurrent KDA, one token of many sequences at a time.

Every sequence takes every step, as dropping those that have ended would sync. Their outputs go to a spare row, and
they repeat another's store of its state. There is no matrix product, which might run in TF32.
"""

from collections.abc import Iterator

import torch
from torch.nn.functional import softplus

import hal
from hal_reference.declaring import kernel

BYTES_PER_ELEMENT = 20  # a state in fp32, a product, and two copies on the way to its slot
NORM_EPS = 1e-6


@kernel("recurrent_kda", options=["dt_bias", "lower_bound", "cu_seqlens", "num_accepted_tokens"], batch_invariant=False)
def recurrent_kda(call: hal.RecurrentKDACall) -> None:
    _, heads, values, keys = call.state.shape
    with torch.inference_mode():
        out = call.out.new_zeros(len(call.out) + 1, heads, values)
        for own, plan in pieces(call, BYTES_PER_ELEMENT * (values + 2) * (keys + 2)):
            _advance(of_heads(call, own), out[:, own], *plan)
        call.out.copy_(out[:-1])


def pieces(call: hal.RecurrentKDACall, head_bytes: int) -> Iterator[tuple[slice, tuple[torch.Tensor, ...]]]:
    """Some heads and the schedule of some sequences, as many as fit the workspace."""
    heads, fitting = call.state.shape[1], max(1, call.workspace_bytes // head_bytes)
    for plan in zip(*(part.split(max(1, fitting // heads)) for part in schedule(call)), strict=True):
        yield from ((slice(first, first + fitting), plan) for first in range(0, heads, fitting))


def of_heads(call: hal.RecurrentKDACall, heads: slice) -> hal.RecurrentKDACall:
    """With views of the inputs and the state."""
    views = {name: getattr(call, name)[:, heads] for name in ("q", "k", "v", "raw_g", "raw_beta", "state")}
    bias = None if call.dt_bias is None else call.dt_bias[heads]
    return call._replace(**views, A_log=call.A_log[heads], dt_bias=bias)


def schedule(call: hal.RecurrentKDACall) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each sequence's starting slot, and for each step its token, or T for none, and its slot, or 0 for none."""
    tokens, slots = len(call.q), call.state_indices.long()
    slots = slots.masked_fill((slots < 0) | (slots >= len(call.state)), 0)
    origins = slots[:, :1]
    if call.num_accepted_tokens is not None:
        origins = slots.gather(1, call.num_accepted_tokens.long().clamp(1, slots.shape[1])[:, None] - 1)
    if call.cu_seqlens is None:
        bounds, steps = torch.arange(tokens + 1, device=call.device), 1
    else:
        bounds, steps = call.cu_seqlens.long().clamp(0, tokens), min(slots.shape[1], tokens)
    rows = bounds[:-1, None] + torch.arange(steps, device=call.device)
    is_idle = (rows >= bounds[1:, None]) | (origins == 0)
    return origins[:, 0], rows.masked_fill(is_idle, tokens), slots[:, :steps].masked_fill(is_idle, 0)


def _advance(
    call: hal.RecurrentKDACall, out: torch.Tensor, origins: torch.Tensor, rows: torch.Tensor, slots: torch.Tensor
) -> None:
    state = call.state[origins].float()
    for row, slot in zip(rows.unbind(1), slots.unbind(1), strict=True):
        token = row.clamp(max=len(call.q) - 1)
        q, k, v, raw_g, raw_beta = (x[token].float() for x in (call.q, call.k, call.v, call.raw_g, call.raw_beta))
        q, k = _unit(q)[:, :, None] * q.shape[-1] ** -0.5, _unit(k)[:, :, None]
        state *= log_decay(call, raw_g).exp()[:, :, None]
        update = raw_beta.sigmoid()[..., None] * (v - (state * k).sum(-1))
        state.addcmul_(update[..., None], k)
        out[row] = (state * q).sum(-1).to(out.dtype)
        _store(call.state, state, slot)


def _store(pool: torch.Tensor, states: torch.Tensor, slots: torch.Tensor) -> None:
    """If all slots are null, a device has no store to repeat, and so stores in slot 0 what that holds already."""
    is_live = slots > 0
    if pool.device.type == "cpu" and not is_live.any():
        return
    sources = torch.arange(len(slots), device=pool.device).where(is_live, is_live.int().argmax(0, keepdim=True))
    pool[slots[sources]] = states.to(pool.dtype)[sources].where(is_live[sources, None, None, None], pool[0])


def _unit(x: torch.Tensor) -> torch.Tensor:
    return x / ((x * x).sum(-1, keepdim=True) + NORM_EPS).sqrt()


def log_decay(call: hal.RecurrentKDACall, raw_g: torch.Tensor) -> torch.Tensor:
    x = raw_g if call.dt_bias is None else raw_g + call.dt_bias
    rate = call.A_log.float().exp()[:, None]
    return -rate * softplus(x) if call.lower_bound is None else call.lower_bound * (rate * x).sigmoid()
