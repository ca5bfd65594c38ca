"""`cann_ops_transformer.recurrent_kda`, in the layout TND and with a slot for each token.

The kernel checks its indices on the device, and where they are wrong it stops without an error.
"""

import itertools
import math

import torch

from ascend_simulator.stand_ins import limits
from ascend_simulator.stand_ins.limits import need

FLOATS = (*limits.HALVES, torch.float32)
MAX_TOKENS = math.inf  # of a sequence. It is 8 on an A5, and on all chips in the kernel's first version


def recurrent_kda(
    q, k, v, g, beta, initial_state, cu_seqlens, ssm_state_indices, A_log, dt_bias, layout, inplace_final_state,
    use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, safe_gate, lower_bound, state_v_first,
):  # fmt: skip
    limits.runs_on("A2", "A3", "A5")
    need(layout == "TND" and state_v_first, "only TND on a state [slots, H, V, K] is simulated")
    need({q.dtype, k.dtype, v.dtype} == {torch.bfloat16}, "q, k and v must be bf16")
    need(g.dtype in FLOATS and beta.dtype in FLOATS, "g and beta must be floats")
    need(initial_state.dtype in (torch.bfloat16, torch.float32), "the state must be bf16 or fp32")
    (tokens, key_heads, size), (_, heads, value_size) = q.shape, v.shape
    need(heads <= 256 and heads % key_heads == 0, "there must be at most 256 heads, a multiple of the keys' heads")
    need(size == 128 and value_size in (128, 256), "K must be 128, and V 128 or 256")
    need(q.shape == k.shape and beta.shape == v.shape[:2] == (tokens, heads), "the shapes must agree")
    need(g.shape == (tokens, heads, size), "there must be a gate for each channel")
    need(initial_state.shape[1:] == (heads, value_size, size), "the state must be [slots, H, V, K]")
    need(initial_state[0, 0].is_contiguous(), "a head's state must be contiguous")
    need(use_gate_in_kernel == (A_log is not None), "A_log and use_gate_in_kernel must come together")
    need(use_gate_in_kernel or (dt_bias is None and not safe_gate), "dt_bias and safe_gate need use_gate_in_kernel")
    need(all(x is None or x.dtype == torch.float32 for x in (A_log, dt_bias)), "A_log and dt_bias must be fp32")
    need(not safe_gate or -5 <= lower_bound < 0, "lower_bound must be from -5 to below 0")
    bounds = [0, tokens] if cu_seqlens is None else cu_seqlens.tolist()
    if ssm_state_indices is None:
        need(len(initial_state) == len(bounds) - 1 == 1, "without indices, one sequence on one slot is simulated")
    slots = [0] * tokens if ssm_state_indices is None else ssm_state_indices.tolist()
    need(len(slots) >= tokens, "there must be a slot for each token")

    q, k, v, g, beta = (x.float() for x in (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(heads // key_heads, 1) for x in (q, k))
    if use_gate_in_kernel:
        x, rate = g if dt_bias is None else g + dt_bias.view(heads, size), A_log.exp()[:, None]
        g = lower_bound / (1 + (-rate * x).exp()) if safe_gate else -rate * (x.exp() + 1).log()
    beta = beta.sigmoid() if use_beta_sigmoid_in_kernel else beta

    out, pairs = torch.full(v.shape, math.nan, dtype=torch.bfloat16), list(itertools.pairwise(bounds))
    most = 8 if limits.chip() == "A5" else MAX_TOKENS
    if bounds[0] or bounds[-1] > tokens or not all(0 <= end - start <= most for start, end in pairs):
        return out, None
    for start, end in pairs:
        if not all(0 <= slot < len(initial_state) for slot in slots[start:end]):
            break
        for t in range(start, end):
            if t == start:
                memory = initial_state[slots[t]].float()
            memory = memory * g[t, :, None].exp()
            change = beta[t, :, None] * (v[t] - (memory * k[t, :, None]).sum(2))
            memory = memory + change[:, :, None] * k[t, :, None]
            out[t] = (memory * q[t, :, None]).sum(2) * size**-0.5
            if inplace_final_state:
                initial_state[slots[t]] = memory
    return out, None
