"""`npu_fused_infer_attention_score_v2`, in the layouts TND and NTD_TND, and on an int8 cache in BNSD."""

import functools
import math

import torch

from ascend_simulator.stand_ins import limits
from ascend_simulator.stand_ins.limits import need


def fused_infer_attention_score_v2(
    query, key, value, query_rope, key_rope, pse_shift, atten_mask, actual_seq_qlen, actual_seq_kvlen, block_table,
    num_query_heads, num_key_value_heads, softmax_scale, pre_tokens, next_tokens, input_layout, sparse_mode, block_size,
    return_softmax_lse, learnable_sink, dequant_scale_key, dequant_scale_value, key_quant_mode, value_quant_mode,
):  # fmt: skip
    limits.runs_on("A2", "A3", "A5")
    if key.dtype == torch.int8:
        need(input_layout == "BNSD" and query.ndim == 4 and query.shape[2] == 1, "int8 pages take BNSD with one query")
        need(sparse_mode == 0 and atten_mask is None and learnable_sink is None, "BNSD is simulated without a mask")
        need(key_quant_mode == value_quant_mode, "the modes of the keys and the values must agree")
        need(query.shape[1] == num_query_heads, "num_query_heads must be the query's")
        scales = key_quant_mode, dequant_scale_key, dequant_scale_value
        cache = key, value, num_key_value_heads, block_table, block_size, actual_seq_kvlen
        out, lse = _decode_int8(query, *cache, softmax_scale, *scales)
        return out, lse if return_softmax_lse else None
    need(dequant_scale_key is None and dequant_scale_value is None, "only int8 takes scales")
    need(input_layout in ("TND", "NTD_TND") and query.ndim == 3, "only the layouts TND and NTD_TND are simulated")
    need(pse_shift is None, "TND takes no pse_shift")
    paged = () if block_table is None else ("key", "value", "key_rope")
    limits.tensors(limits.HALVES, paged, query=query, key=key, value=value, query_rope=query_rope, key_rope=key_rope)
    if input_layout == "NTD_TND":
        need(block_table is None and query_rope is None, "NTD_TND is simulated without pages and rope")
        need(value.shape[-1] == 128, "NTD_TND takes values of 128")
        query, key, value = (part.transpose(0, 1) for part in (query, key, value))
    need((query_rope is None) == (key_rope is None), "query_rope and key_rope must come together")
    need(actual_seq_qlen is not None and actual_seq_kvlen is not None, "TND needs both lists of lengths")
    need(len(actual_seq_qlen) == len(actual_seq_kvlen), "the batch sizes must agree")
    need(len(actual_seq_qlen) <= 4096, "there must be at most 4096 sequences")
    need(any(actual_seq_kvlen), "some sequence must have a key")
    need(query.shape[1] == num_query_heads, "num_query_heads must be the query's")
    kv_heads = num_key_value_heads or num_query_heads
    rows = limits.spans(actual_seq_qlen, len(query), "actual_seq_qlen")
    _check_mask(atten_mask, sparse_mode)

    parts = [part for part in (key, key_rope, value) if part is not None]
    if block_table is None:
        need(all(part.shape[:-1] == (len(key), kv_heads) for part in parts), "keys must be [T, KV_N, D]")
        where = limits.spans(actual_seq_kvlen, len(key), "actual_seq_kvlen")
        actual_seq_kvlen = [cells.stop - cells.start for cells in where]
    else:
        need(key.shape == value.shape, "paged keys and values must have one shape")
        need(len(query) > len(rows) or key.numel() < 2**31, "a decode's cache must have fewer than 2^31 elements")
        is_mha = kv_heads == num_query_heads
        parts = [_by_token(part, kv_heads, block_size, is_mha) for part in parts]
        where = limits.blocks_of(block_table, actual_seq_kvlen, len(rows), len(key), block_size)
        need(sum(map(len, where)) <= len(key), "the cache must have as many blocks as the batch refers to")
    is_regular = input_layout == "TND" and key.ndim == 3 and (block_table is None or block_size <= 512)
    sizes = [part.shape[-1] for part in parts]
    _check_sizes(query, query_rope, sizes, kv_heads, block_table is not None, is_regular)

    queries = (query if query_rope is None else torch.cat([query, query_rope], 2)).unflatten(1, (kv_heads, -1))
    out = torch.full((*queries.shape[:3], parts[-1].shape[-1]), math.nan)
    lse = torch.full(queries.shape[:3], math.inf)
    before, after = {0: (2**62, 2**62), 3: (2**62, 0), 4: (pre_tokens, next_tokens)}[sparse_mode]
    wraps = sparse_mode == 3 and is_regular and _has_unsigned_mask(sizes)
    for own, cells, length in zip(rows, where, actual_seq_kvlen, strict=True):
        if own.start == own.stop:
            continue
        need(-before < own.stop - own.start, "a negative pre_tokens must be smaller than the queries' length")
        *keys, values = (part[cells].flatten(0, -3)[:length].float() for part in parts)
        ahead = 2**62 if wraps and length < own.stop - own.start else after
        _attend(queries[own].float(), torch.cat(keys, 2), values, softmax_scale, before, ahead, out[own], lse[own])
    out, lse = out.flatten(1, 2), lse.flatten(1)[..., None]
    if learnable_sink is not None:
        limits.tensors([torch.bfloat16], learnable_sink=learnable_sink)
        need(learnable_sink.shape == (num_query_heads,) and sizes[-1] <= 128, "sinks are [N], on values of up to 128")
        need(not return_softmax_lse, "whether the LSE includes a sink is not documented")
        out = out * (lse - learnable_sink[:, None]).sigmoid()
    return out.to(query.dtype), lse if return_softmax_lse else None


def _decode_int8(query, key, value, kv_heads, block_table, size, lengths, scale, mode, *scales):
    limits.tensors(limits.HALVES, query=query)
    limits.tensors([torch.int8], ("key", "value"), key=key, value=value)
    need(key.shape == value.shape and key.ndim == 3, "int8 is simulated on a 3-D cache")
    need(size % 32 == 0 and size <= 512, "int8 takes blocks of a multiple of 32, at most 512")
    need(any(lengths), "some sequence must have a key")
    where = limits.blocks_of(block_table, lengths, len(query), len(key), size)
    need(sum(map(len, where)) <= len(key), "the cache must have as many blocks as the batch refers to")
    parts, head_size = [_by_token(part, kv_heads, size, False) for part in (key, value)], query.shape[3]
    need(head_size % 32 == 0 and query.shape[1] // kv_heads <= 64, "int8 takes heads of a multiple of 32, 64 on one")
    need(mode in (0, 3) and all(x is not None for x in scales), "int8 is simulated with scales in the modes 0 and 3")
    for x in scales:
        limits.tensors([query.dtype] if mode == 0 else [torch.float32], scales=x)
        need(mode == 3 or x.shape == (1, kv_heads, 1, head_size), "scales by channel must be [1, KV_N, 1, D]")
        need(mode == 0 or x.shape[:-1] == (len(query), kv_heads), "scales by token must be [B, KV_N, S]")
        need(mode == 0 or x.shape[2] >= block_table.shape[1] * size, "scales by token must reach as far as the table")

    queries = query[:, :, 0].unflatten(1, (kv_heads, -1)).float()
    out, lse = torch.full(queries.shape, math.nan), torch.full(queries.shape[:3], math.inf)
    for b, (cells, length) in enumerate(zip(where, lengths, strict=True)):
        factors = (x[0, :, 0].float() if mode == 0 else x[b, :, :length].T[..., None] for x in scales)
        keys, values = (part[cells].flatten(0, 1)[:length] * x for part, x in zip(parts, factors, strict=True))
        _attend(queries[b : b + 1], keys, values, scale, 2**62, 2**62, out[b : b + 1], lse[b : b + 1])
    return out.to(query.dtype).view(query.shape), lse.view(*query.shape[:3], 1)


def _has_unsigned_mask(sizes):
    """Return whether token-major keys, in pages of at most 512, go to the kernel of CANN's `flash_attention_regular.h`.

    Its causal mode takes a sequence's keys minus its queries as an unsigned number. With more queries than keys that
    wraps around, and up to 128 queries then all see every key, with a finite LSE. Here any number of them do.
    """
    return limits.chip() != "A5" and sizes in ([64, 64], [128, 128], [256, 256])


def _attend(queries, keys, values, scale, before, after, out, lse):
    """Attend within a band that is aligned bottom-right. Keys outside every query's band are not read."""
    diagonal = torch.arange(len(queries)) + len(keys) - len(queries)
    first = max(len(keys) - len(queries) - before, 0)
    ahead = torch.arange(first, len(keys)) - diagonal[:, None]
    hidden = (ahead > after) | (ahead < -before)
    if (live := ~hidden.all(1)).any():
        scores = torch.einsum("tngd,snd->tngs", queries[live], keys[first:]) * scale
        scores.masked_fill_(hidden[live, None, None], -math.inf)
        out[live] = torch.einsum("tngs,snd->tngd", scores.softmax(-1), values[first:]).to(out.dtype)
        lse[live] = scores.logsumexp(-1)


def _by_token(cache, kv_heads, size, is_mha):
    """View the cache as `[blocks, block size, KV_N, D]`."""
    limits.block_size(size)
    if cache.ndim == 3:
        need(cache.shape[1] == size and cache.shape[2] % kv_heads == 0, "a 3-D cache is [blocks, block size, KV_N * D]")
        need(cache.shape[2] <= 65535, "KV_N * D must be at most 65535")
        return cache.unflatten(2, (kv_heads, -1))
    need(not is_mha, "with as many KV heads as query heads the cache must be 3-D")
    need(cache.ndim == 4 and cache.shape[1:3] == (kv_heads, size), "a 4-D cache is [blocks, KV_N, block size, D]")
    return cache.transpose(1, 2)


def _check_sizes(query, query_rope, sizes, kv_heads, paged, is_regular):
    _, heads, size = query.shape
    need(heads % kv_heads == 0 and heads <= 256, "there must be at most 256 heads, a multiple of the KV heads")
    need(size == sizes[0], "queries and keys must have one head size")
    if query_rope is not None:
        need(query_rope.shape == (len(query), heads, 64), "query_rope must be [T, N, 64]")
        need(sizes in ([512, 64, 512], [128, 64, 128]), "with rope, the head sizes must be 512 or 128, and 64")
    else:
        allowed = [[64, 64], [128, 128], [192, 128], *[[192, 192]] * (heads == kv_heads and not paged)]
        allowed += [[256, 256]] * is_regular
        need(sizes in allowed, f"the head sizes must be among {allowed}")
    if size == 512:
        need(kv_heads == 1 and heads in limits.POWERS_OF_TWO, "MLA takes a power of two up to 128 heads, on one")
    else:
        need(heads // kv_heads <= 64, "at most 64 heads may share a KV head")


def _check_mask(mask, sparse_mode):
    need(sparse_mode in (0, 3, 4), "only the modes 0, 3 and 4 are simulated")
    if sparse_mode == 0:
        need(mask is None, "TND takes no mask in mode 0")
    else:
        need(mask is not None and mask.shape[-2:] == (2048, 2048), "the mask must be 2048 x 2048")
        limits.tensors([torch.bool, torch.int8, torch.uint8], atten_mask=mask)
        need(torch.equal(mask.view(torch.int64).flatten(), _triangle()), "the mask must be 1 above the diagonal")


@functools.cache
def _triangle():
    return torch.ones(2048, 2048, dtype=torch.uint8).triu(1).view(torch.int64).flatten()
