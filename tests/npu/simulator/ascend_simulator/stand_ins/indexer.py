"""`npu_lightning_indexer`, with TND queries."""

import torch

from ascend_simulator.stand_ins import limits
from ascend_simulator.stand_ins.limits import need


def lightning_indexer(
    query, key, weights, actual_seq_lengths_query, actual_seq_lengths_key, block_table, layout_query, layout_key,
    sparse_count, sparse_mode, return_value,
):  # fmt: skip
    limits.runs_on("A2", "A3", "A5")
    is_a5 = limits.chip() == "A5"
    need(layout_query == "TND" and layout_key in ("PA_BSND", "TND"), "only TND on PA_BSND or TND is simulated")
    need(sparse_mode in (0, 3), "sparse_mode must be 0 or 3")
    need(not return_value, "inference gives no values")
    need(actual_seq_lengths_query is not None and actual_seq_lengths_key is not None, "both lengths must be given")
    limits.tensors(limits.HALVES, query=query, key=key)
    limits.tensors([query.dtype] if is_a5 else [query.dtype, torch.float32], weights=weights)
    limits.tensors([torch.int32], q_lens=actual_seq_lengths_query, lens=actual_seq_lengths_key)
    tokens, heads, _ = query.shape
    need(heads in ((8, 16, 24, 32, 64) if is_a5 else range(1, 65)), "there cannot be that many heads")
    need(query.shape[2] == 128 and key.shape[-2:] == (1, 128), "queries and keys must be 128 wide")
    need(weights.shape == (tokens, heads), "weights must be [T, N]")
    need(1 <= sparse_count <= 2048 or sparse_count in range(3072, 8193, 1024), "sparse_count cannot be that number")
    rows = limits.spans(actual_seq_lengths_query.tolist(), tokens, "actual_seq_lengths_query")
    where = limits.keys_of(layout_key, block_table, actual_seq_lengths_key.tolist(), len(rows), key)

    indices = torch.full((tokens, 1, sparse_count), -1, dtype=torch.int32)
    for own, cells in zip(rows, where, strict=True):
        keys, length = key.flatten(0, -2)[cells].float(), len(cells)
        for token in range(own.start, own.stop):
            seen = max(length - own.stop + token + 1, 0) if sparse_mode == 3 else length
            scores = weights[token].float() @ (query[token].float() @ keys[:seen].T).relu()
            best = scores.sort(stable=True).indices.flip(0)[:sparse_count]
            indices[token, 0, : len(best)] = best
    return indices, None
