"""Compares a kernel's results of `recurrent_kda` with the reference's."""

import functools
from typing import Any

from hal_conformance.recurrent_kda.oracle import oracle
from hal_conformance.state_slots.compare import compare_with


def with_heads(call: Any, heads: list[int]) -> Any:
    """Return a call of the delta rule with only these heads of v. Each gets its own head of q and k."""
    key_heads = [head * call.q.shape[1] // call.v.shape[1] for head in heads]
    inputs = {name: getattr(call, name)[:, heads] for name in ("v", "raw_g", "raw_beta", "state")}
    dt_bias = None if call.dt_bias is None else call.dt_bias[heads]
    return call._replace(
        q=call.q[:, key_heads], k=call.k[:, key_heads], A_log=call.A_log[heads], dt_bias=dt_bias, **inputs
    )


recurrent_kda = functools.partial(compare_with, oracle, with_heads=with_heads)
