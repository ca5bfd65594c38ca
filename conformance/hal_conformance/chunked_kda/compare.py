"""Compares a kernel's results of `chunked_kda` with the reference's."""

import functools

import hal
from hal_conformance.chunked_kda.oracle import oracle
from hal_conformance.state_slots.compare import compare_with


def _with_heads(call: hal.ChunkedKDACall, heads: list[int]) -> hal.ChunkedKDACall:
    """Return the call with only these heads of v, each with a copy of the head of q and k that it reads."""
    key_heads = [head * call.q.shape[1] // call.v.shape[1] for head in heads]
    return call._replace(
        q=call.q[:, key_heads],
        k=call.k[:, key_heads],
        v=call.v[:, heads],
        raw_g=call.raw_g[:, heads],
        raw_beta=call.raw_beta[:, heads],
        A_log=call.A_log[heads],
        dt_bias=None if call.dt_bias is None else call.dt_bias[heads],
        state=call.state[:, heads],
    )


chunked_kda = functools.partial(compare_with, oracle, with_heads=_with_heads)
