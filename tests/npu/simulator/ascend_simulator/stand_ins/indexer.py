"""`npu_lightning_indexer` and `npu_quant_lightning_indexer`, with TND queries."""

import torch

from ascend_simulator.stand_ins import limits
from ascend_simulator.stand_ins.limits import need


def lightning_indexer(
    query, key, weights, actual_seq_lengths_query, actual_seq_lengths_key, block_table, layout_query, layout_key,
    sparse_count, sparse_mode, return_value,
):  # fmt: skip
    limits.runs_on("A2", "A3", "A5")
    need(not return_value, "inference gives no values")
    limits.tensors(limits.HALVES, query=query, key=key)
    limits.tensors([query.dtype] if limits.chip() == "A5" else [query.dtype, torch.float32], weights=weights)
    need(1 <= sparse_count <= 2048 or sparse_count in range(3072, 8193, 1024), "sparse_count cannot be that number")
    batch = actual_seq_lengths_query, actual_seq_lengths_key, block_table, layout_query, layout_key
    return _select(query, key, weights.float(), *batch, sparse_count, sparse_mode, lambda scores, cells: scores), None


def quant_lightning_indexer(
    query, key, weights, query_dequant_scale, key_dequant_scale, query_quant_mode, key_quant_mode,
    actual_seq_lengths_query, actual_seq_lengths_key, block_table, layout_query, layout_key, sparse_count, sparse_mode,
):  # fmt: skip
    """Only the FP8 form is simulated. As in the kernel's source, it rounds the scores to bf16 before it ranks them."""
    limits.runs_on("A5")
    need(query_quant_mode == key_quant_mode == 0, "both modes must be 0")
    limits.tensors([torch.float8_e4m3fn], ["key"], query=query, key=key)
    limits.tensors([torch.bfloat16], weights=weights)
    limits.tensors([torch.float32], ["key_scale"], query_scale=query_dequant_scale, key_scale=key_dequant_scale)
    need(query_dequant_scale.shape == weights.shape and key_dequant_scale.shape == key.shape[:-1], "a scale is missing")
    need(1 <= sparse_count <= 2048, "sparse_count cannot be that number")
    batch = actual_seq_lengths_query, actual_seq_lengths_key, block_table, layout_query, layout_key

    def finish(scores, cells):
        return (scores * key_dequant_scale.flatten()[cells]).bfloat16()

    return _select(query, key, weights * query_dequant_scale, *batch, sparse_count, sparse_mode, finish)


def _select(query, key, weights, q_totals, lengths, block_table, layout_query, layout_key, count, sparse_mode, finish):
    need(layout_query == "TND" and layout_key in ("PA_BSND", "TND"), "only TND on PA_BSND or TND is simulated")
    need(sparse_mode in (0, 3), "sparse_mode must be 0 or 3")
    need(q_totals is not None and lengths is not None, "both lengths must be given")
    limits.tensors([torch.int32], q_lens=q_totals, lens=lengths)
    tokens, heads, _ = query.shape
    need(heads in ((8, 16, 24, 32, 64) if limits.chip() == "A5" else range(1, 65)), "there cannot be that many heads")
    need(query.shape[2] == 128 and key.shape[-2:] == (1, 128), "queries and keys must be 128 wide")
    need(weights.shape == (tokens, heads), "weights must be [T, N]")
    rows = limits.spans(q_totals.tolist(), tokens, "actual_seq_lengths_query")
    where = limits.keys_of(layout_key, block_table, lengths.tolist(), len(rows), key)

    indices, pool = torch.full((tokens, 1, count), -1, dtype=torch.int32), key.flatten(0, -2)
    for own, cells in zip(rows, where, strict=True):
        keys, length = pool[cells].float(), len(cells)
        for token in range(own.start, own.stop):
            seen = max(length - own.stop + token + 1, 0) if sparse_mode == 3 else length
            scores = finish(weights[token] @ (query[token].float() @ keys[:seen].T).relu(), cells[:seen])
            best = scores.sort(stable=True).indices.flip(0)[:count]
            indices[token, 0, : len(best)] = best
    return indices
