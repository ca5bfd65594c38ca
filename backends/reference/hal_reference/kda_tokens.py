"""The inputs of KDA's recurrence, after their norms and activations."""

import torch
from torch.nn.functional import softplus

import hal

NORM_EPS = 1e-6  # added to the squared norm of q and k


def activated(call: hal.RecurrentKDACall, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return q, k, v, the log of the decay and beta, each fp32 `[*rows, H, channels]`. Rows past T repeat the last."""
    tokens = rows.clamp(max=len(call.q) - 1)
    q, k, v, raw_g, raw_beta = (x[tokens].float() for x in (call.q, call.k, call.v, call.raw_g, call.raw_beta))
    return _unit(q) * q.shape[-1] ** -0.5, _unit(k), v, kda_log_decay(call, raw_g), raw_beta.sigmoid()[..., None]


def kda_log_decay(call: hal.RecurrentKDACall, raw_g: torch.Tensor) -> torch.Tensor:
    """Return the log of each channel's decay, from fp32 raw gates `[..., H, K]`."""
    x = raw_g if call.dt_bias is None else raw_g + call.dt_bias
    rate = call.A_log.float().exp()[:, None]
    return -rate * softplus(x) if call.lower_bound is None else call.lower_bound * (rate * x).sigmoid()


def _unit(x: torch.Tensor) -> torch.Tensor:
    return x / ((x * x).sum(-1, keepdim=True) + NORM_EPS).sqrt()
