"""The inputs of the delta rule: by ranges of heads, and after their norms and activations."""

from collections.abc import Iterator
from typing import TypeVar

import torch
from torch.nn.functional import softplus

import hal

NORM_EPS = 1e-6  # added to the squared norm of q and k

KDACall = hal.RecurrentKDACall | hal.ChunkedKDACall
Call = TypeVar("Call", hal.RecurrentKDACall, hal.ChunkedKDACall)


def kda_head_ranges(call: KDACall, most: int) -> Iterator[slice]:
    """Cut the heads into ranges of at most `most`. Each is whole groups that share q and k, or lies within one."""
    heads = call.v.shape[1]
    group = heads // call.q.shape[1]
    whole = max(group, most - most % group)
    for start in range(0, heads, whole):
        end = min(start + whole, heads)
        yield from (slice(first, min(first + most, end)) for first in range(start, end, most))


def kda_select_heads(call: Call, heads: slice) -> Call:
    """Return the call for a range of its heads, with views of the inputs, the state and the output.

    With grouped heads, the range must be whole groups or lie within one.
    """
    group, (first, end, _) = call.v.shape[1] // call.q.shape[1], heads.indices(call.v.shape[1])
    keys = heads if group == 1 else slice(first // group, -(-end // group))
    views = {name: getattr(call, name)[:, heads] for name in ("v", "raw_g", "raw_beta", "state", "out")}
    bias = None if call.dt_bias is None else call.dt_bias[heads]
    return call._replace(**views, q=call.q[:, keys], k=call.k[:, keys], A_log=call.A_log[heads], dt_bias=bias)


def activated(call: KDACall, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return q, k, v, the log of the decay and beta, each fp32 `[*rows, H, channels]`. Rows past T repeat the last."""
    tokens = rows.clamp(max=len(call.q) - 1)
    q, k, v, raw_g, raw_beta = (x[tokens].float() for x in (call.q, call.k, call.v, call.raw_g, call.raw_beta))
    q, k = kda_unit(q) * q.shape[-1] ** -0.5, kda_unit(k)
    if (group := v.shape[-2] // q.shape[-2]) > 1:
        q, k = (x.unsqueeze(-2).expand(*x.shape[:-1], group, -1).flatten(-3, -2) for x in (q, k))
    return q, k, v, kda_log_decay(call, raw_g).expand_as(k), raw_beta.sigmoid()[..., None]


def kda_log_decay(call: KDACall, raw_g: torch.Tensor) -> torch.Tensor:
    """Return the log of each channel's decay, from fp32 raw gates `[..., H, K]` or `[..., H, 1]`."""
    x = raw_g if call.dt_bias is None else raw_g + call.dt_bias
    rate = call.A_log.float().exp()[:, None]
    return -rate * softplus(x) if call.lower_bound is None else call.lower_bound * (rate * x).sigmoid()


def kda_unit(x: torch.Tensor) -> torch.Tensor:
    """Return fp32 queries or keys, divided by their norms."""
    return x / ((x * x).sum(-1, keepdim=True) + NORM_EPS).sqrt()
