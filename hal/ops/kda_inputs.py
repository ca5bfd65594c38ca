"""The options and checks of the arguments that `recurrent_kda` and `chunked_kda` share."""

import math
from typing import Any

import torch

from hal.errors import InvalidInput
from hal.ops.declare import BATCH_INVARIANT, Options
from hal.validation import FLOATS, check_outputs, check_shape, check_tensor, check_writable, integer, real

OPTIONS: Options = {
    **BATCH_INVARIANT,
    "dt_bias": lambda call: call.dt_bias is not None and "dt_bias",
    "lower_bound": lambda call: call.lower_bound is not None and f"lower_bound={call.lower_bound}",
    "grouped": lambda call: call.q.shape[1] != call.v.shape[1] and "fewer heads in q and k than in v",
    "head_gate": lambda call: call.raw_g.shape[2] != call.q.shape[2] and "one gate for each head",
}


def check(inputs: tuple[Any, ...], state: torch.Tensor, out: torch.Tensor | None) -> None:
    """Check the state, the output, and `inputs`: the arguments from `q` to `lower_bound`."""
    q, k, v, raw_g, raw_beta, A_log, dt_bias, lower_bound = inputs
    check_tensor("q", q, FLOATS, None)
    check_shape("q", q, *[1] * (q.ndim == 4), "T", "H", "K")
    *tokens, key_heads, size = q.shape
    key_heads, device = integer("the number of heads in q", key_heads, 1), q.device
    check_tensor("k", k, (q.dtype,), device)
    check_shape("k", k, *tokens, key_heads, integer("the head size of q", size, 1))
    check_tensor("v", v, (q.dtype,), device)
    check_shape("v", v, *tokens, "H", "V")
    if (heads := integer("the number of heads in v", v.shape[-2], 1)) % key_heads:
        raise InvalidInput(f"the number of heads in v must be a multiple of q's {key_heads}, got {heads}")
    check_tensor("raw_g", raw_g, FLOATS, device)
    channels = [] if raw_g.ndim == q.ndim - 1 else [size]
    check_shape("raw_g", raw_g, *tokens, heads, *channels)
    check_tensor("raw_beta", raw_beta, FLOATS, device)
    check_shape("raw_beta", raw_beta, *tokens, heads)
    _check_parameter("A_log", A_log, [heads], device)
    if dt_bias is not None:
        _check_parameter("dt_bias", dt_bias, [heads, *channels], device)
    if lower_bound is not None and real("lower_bound", lower_bound) >= 0:
        raise InvalidInput(f"lower_bound must be below 0, or None, got {lower_bound}")
    check_tensor("state", state, FLOATS, device)
    check_shape("state", state, "slots", heads, integer("the head size of v", v.shape[-1], 1), size)
    check_writable("state", state)
    check_outputs(out, [(tuple(v.shape), q.dtype)], device)


def as_fields(inputs: tuple[Any, ...], out: torch.Tensor | None) -> tuple[Any, ...]:
    """Return `inputs` in the shapes that a record has them in, and then the record's `out` and `result`."""
    q, k, v, raw_g, raw_beta, A_log, dt_bias, lower_bound = inputs
    result = out = v.new_empty(v.shape) if out is None else out
    if q.ndim == 4:
        q, k, v, raw_g, raw_beta, out = q[0], k[0], v[0], raw_g[0], raw_beta[0], out[0]
    if raw_g.ndim == 2:
        raw_g = raw_g[:, :, None]
    bias = None if dt_bias is None else dt_bias.reshape(raw_g.shape[1:])
    bound = None if lower_bound is None else float(lower_bound)
    return q, k, v, raw_g, raw_beta, A_log.flatten(), bias, bound, out, result


def _check_parameter(name: str, values: torch.Tensor, shape: list[int], device: torch.device) -> None:
    """Check a learned parameter, which may be flat, or have the axes of 1 that checkpoints give it."""
    check_tensor(name, values, FLOATS, device)
    axes, *allowed = ([n for n in sizes if n != 1] for sizes in (values.shape, shape, [math.prod(shape)]))
    if axes not in allowed:
        raise InvalidInput(f"{name} must have shape [{math.prod(shape)}], got {list(values.shape)}")
