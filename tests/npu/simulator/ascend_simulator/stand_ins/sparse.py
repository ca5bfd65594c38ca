"""`npu_sparse_flash_attention` and `npu_kv_quant_sparse_flash_attention`, with TND queries."""

import math

import torch

from ascend_simulator.stand_ins import limits
from ascend_simulator.stand_ins.limits import need


def sparse_flash_attention(
    query, key, value, sparse_indices, scale_value, block_table, actual_seq_lengths_query, actual_seq_lengths_kv,
    query_rope, key_rope, sparse_block_size, layout_query, layout_kv, sparse_mode, attention_mode, return_softmax_lse,
    sinks,
):  # fmt: skip
    limits.runs_on("A2", "A3", "A5")
    need(layout_query == "TND" and layout_kv in ("PA_BSND", "TND"), "only TND on PA_BSND or TND is simulated")
    need(sparse_block_size == 1, "only single keys are simulated")
    need(attention_mode == 2, "attention_mode must be 2")
    need(sparse_mode in (0, 3), "sparse_mode must be 0 or 3")
    need(not return_softmax_lse, "inference gives no LSE")
    need(sinks is None or limits.chip() == "A5", "sinks need an A5")
    need(actual_seq_lengths_query is not None and actual_seq_lengths_kv is not None, "both lengths must be given")
    limits.tensors(limits.HALVES, query=query, key=key, value=value, query_rope=query_rope, key_rope=key_rope)
    limits.tensors([torch.int32], indices=sparse_indices, q_lens=actual_seq_lengths_query, lens=actual_seq_lengths_kv)
    limits.tensors([torch.float32], sinks=sinks)
    tokens, heads, _ = query.shape
    need(heads in (range(1, 129) if limits.chip() == "A5" else limits.POWERS_OF_TWO), "there cannot be that many heads")
    need(query.shape[2] == 512 and query_rope.shape == (tokens, heads, 64), "queries must be 512 and 64 wide")
    need(key.shape[-2:] == (1, 512) and key_rope.shape == (*key.shape[:-1], 64), "keys must be 512 and 64 wide")
    need(value.shape == key.shape and value.data_ptr() == key.data_ptr(), "the values must be the keys")
    need(sinks is None or sinks.shape == (heads,), "sinks must be [N]")
    need(sparse_indices.shape[:-1] == (tokens, 1) and sparse_indices.shape[2], "sparse_indices must be [T, 1, k]")
    need(((sparse_indices >= 0).int().diff() <= 0).all(), "a row's valid indices must come first")
    rows = limits.spans(actual_seq_lengths_query.tolist(), tokens, "actual_seq_lengths_query")
    where = limits.keys_of(layout_kv, block_table, actual_seq_lengths_kv.tolist(), len(rows), key)

    out = torch.full_like(query, math.nan)
    for own, cells in zip(rows, where, strict=True):
        length = len(cells)
        for token in range(own.start, own.stop):
            chosen = sparse_indices[token, 0].long()
            need((chosen < length).all(), "an index must be a position in its sequence")
            chosen = chosen[:length]  # the kernel reads no more of them than the sequence has keys
            last = length - own.stop + token if sparse_mode == 3 else length
            if len(chosen := chosen[(chosen >= 0) & (chosen <= last)]):
                latent, rope = (part.flatten(0, -2)[cells[chosen]].float() for part in (key, key_rope))
                scores = (query[token].float() @ latent.T + query_rope[token].float() @ rope.T) * scale_value
                scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)
                out[token] = scores.softmax(1)[:, : len(chosen)] @ latent
    return out, None, None


def kv_quant_sparse_flash_attention(
    query, key, value, sparse_indices, scale_value, key_quant_mode, value_quant_mode, block_table,
    actual_seq_lengths_query, actual_seq_lengths_kv, sparse_block_size, layout_query, layout_kv, sparse_mode,
    attention_mode,
):  # fmt: skip
    """The same kernel, after each row is dequantized in fp32 and rounded to the queries' dtype."""
    limits.runs_on("A2", "A3", "A5")
    need(key_quant_mode == value_quant_mode == 2, "both modes must be 2")
    limits.tensors([torch.bfloat16], query=query)
    limits.tensors([torch.int8, torch.float8_e4m3fn] if limits.chip() == "A5" else [torch.int8], key=key, value=value)
    need(query.shape[2] == 576 and key.shape[-2:] == (1, 656), "queries must be 576 wide, and keys 656")
    need(query.shape[1] in (*limits.POWERS_OF_TWO, *[48] * (limits.chip() == "A5")), "there cannot be that many heads")
    need(value.data_ptr() == key.data_ptr(), "the values must be the keys")
    stored, rope, scales = (part.contiguous() for part in key.split([512, 128, 16], -1))
    latent = (stored.float() * scales.view(torch.float32).repeat_interleave(128, -1)).to(query.dtype)
    q_latent, q_rope = (part.contiguous() for part in query.split([512, 64], -1))
    return sparse_flash_attention(
        q_latent, latent, latent, sparse_indices, scale_value, block_table, actual_seq_lengths_query,
        actual_seq_lengths_kv, q_rope, rope.view(query.dtype), sparse_block_size, layout_query, layout_kv, sparse_mode,
        attention_mode, False, None,
    )[0]  # fmt: skip
