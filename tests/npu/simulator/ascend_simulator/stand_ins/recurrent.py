"""`npu_recurrent_gated_delta_rule`."""

import itertools

import torch

from ascend_simulator.stand_ins import limits
from ascend_simulator.stand_ins.limits import need


def recurrent_gated_delta_rule(
    query, key, value, state, beta, scale, actual_seq_lengths, ssm_state_indices, num_accepted_tokens, g, gk
):
    limits.runs_on("A2", "A3")
    need(all(given is not None for given in (beta, scale, actual_seq_lengths, ssm_state_indices)), "an input is None")
    limits.tensors([torch.bfloat16], query=query, key=key, value=value, state=state, beta=beta)
    limits.tensors([torch.float32], g=g, gk=gk)
    limits.tensors([torch.int32], lengths=actual_seq_lengths, slots=ssm_state_indices, accepted=num_accepted_tokens)
    (tokens, key_heads, key_size), (_, heads, size) = key.shape, value.shape
    need(heads <= 256 and heads % key_heads == 0, "there must be at most 256 heads")
    need(max(key_size, size) <= 512, "a head must be at most 512 wide")
    need(query.shape == key.shape and beta.shape == (tokens, heads) == value.shape[:2], "the shapes must agree")
    need(state.shape[1:] == (heads, size, key_size), "the state must be [blocks, Nv, Dv, Dk]")
    need(gk is None or gk.shape == (tokens, heads, key_size), "gk must be [T, Nv, Dk]")
    need(len(state) >= tokens, "the state must have at least T blocks")
    lengths, slots = actual_seq_lengths.tolist(), ssm_state_indices.tolist()
    accepted = [1] * len(lengths) if num_accepted_tokens is None else num_accepted_tokens.tolist()
    need(all(1 <= length <= 8 for length in lengths), "a sequence must have 1 to 8 tokens")
    need(all(1 <= count <= n for count, n in zip(accepted, lengths, strict=True)), "accepted must be 1 to the length")
    need(len(slots) == tokens and all(0 <= slot < len(state) for slot in slots), "each token's slot must be a block")
    need((query.abs() <= 1).all() and (key.abs() <= 1).all(), "query and key must lie between -1 and 1")
    need(all(decay is None or (decay < 0).all() for decay in (g, gk)), "g and gk must be below 0")
    need(((beta > 0) & (beta < 1)).all(), "beta must lie strictly between 0 and 1")

    q, k = (x.float().repeat_interleave(heads // key_heads, 1) for x in (query, key))
    log_decay = torch.zeros(tokens, heads, key_size) + (0 if g is None else g[..., None]) + (0 if gk is None else gk)
    out = torch.empty_like(value)
    rows = limits.spans(list(itertools.accumulate(lengths)), tokens, "the sum of actual_seq_lengths")
    for own, count in zip(rows, accepted, strict=True):
        memory = state[slots[own.start + count - 1]].float()
        for t in range(own.start, own.stop):
            memory = memory * log_decay[t, :, None].exp()
            change = beta[t, :, None].float() * (value[t].float() - torch.einsum("nvk,nk->nv", memory, k[t]))
            memory = memory + change[:, :, None] * k[t, :, None]
            out[t] = torch.einsum("nvk,nk->nv", memory, q[t] * scale)
            state[slots[t]] = memory
    return out
