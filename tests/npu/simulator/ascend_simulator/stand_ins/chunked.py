"""`npu_chunk_gated_delta_rule`, the prefill of Gated DeltaNet.

Two of the kernel's roundings can break the contract, and are simulated: the state goes from chunk to chunk in the dtype
of `initial_state`, and each decay is the difference of two running sums of the chunk's gates. Its page asks for gates
of at least -1, but its source takes no exponential of a positive number, so lower ones are let through.
"""

import itertools
import math

import torch

from ascend_simulator.stand_ins import limits
from ascend_simulator.stand_ins.limits import need

CHUNK = 64


def chunk_gated_delta_rule(query, key, value, beta, initial_state, actual_seq_lengths, scale, g):
    limits.runs_on("A2", "A3", "A5")
    need(limits.cann() >= (9, 2), "it is simulated from CANN 9.2 on")
    need(all(x is not None for x in (beta, initial_state, actual_seq_lengths, scale, g)), "an argument is missing")
    limits.tensors([torch.bfloat16], query=query, key=key, value=value, beta=beta)
    limits.tensors([torch.bfloat16, *[torch.float32] * (limits.chip() == "A5")], initial_state=initial_state)
    limits.tensors([torch.float32], g=g)
    limits.tensors([torch.int32], actual_seq_lengths=actual_seq_lengths)
    (tokens, key_heads, size), (_, heads, value_size) = query.shape, value.shape
    need(heads <= 64 and heads % key_heads == 0, "there must be at most 64 heads, a multiple of the keys' heads")
    need(size <= 128 and value_size <= 128, "the head sizes must be at most 128")
    need(query.shape == key.shape and g.shape == beta.shape == value.shape[:2], "the shapes must agree")
    rows = limits.spans([*itertools.accumulate(actual_seq_lengths.tolist())], tokens, "the sums of the lengths")
    need(initial_state.shape == (len(rows), heads, value_size, size), "the state must be [B, Nv, Dv, Dk]")
    need(not ((query.abs() > 1) | (key.abs() > 1)).any(), "q and k must be normalized")
    need(not ((g > 0) | (beta < 0) | (beta > 1)).any(), "g and beta must be activated")

    q, k = (x.float().repeat_interleave(heads // key_heads, 1) for x in (query, key))
    inputs = [x.transpose(0, 1).float() for x in (q * scale, k, value, beta[..., None], g[..., None])]
    out, final_state = torch.empty_like(value), torch.full_like(initial_state, math.nan)  # an empty sequence's stays so
    for sequence, own in enumerate(rows):
        state = initial_state[sequence]
        for first in range(own.start, own.stop, CHUNK):
            chunk = slice(first, min(first + CHUNK, own.stop))
            results, final_state[sequence] = _advance(state.float(), *(x[:, chunk] for x in inputs))
            out[chunk], state = results.transpose(0, 1), final_state[sequence]
    return out, final_state


def _advance(state, q, k, v, beta, g):
    """Return a chunk's output and the state after it. The inputs are `[heads, tokens, channels]`."""
    sums = g.cumsum(1)
    between, so_far = (sums - sums.mT).tril().exp().tril(), sums.exp()
    residuals = beta * (v - so_far * k @ state.mT)
    updates = torch.linalg.solve_triangular(beta * between * (k @ k.mT), residuals, upper=False, unitriangular=True)
    out = so_far * q @ state.mT + between * (q @ k.mT) @ updates
    return out, so_far[:, -1:] * state + updates.mT @ (between[:, -1:].mT * k)
