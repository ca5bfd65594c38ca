"""Deliberately wrong kernels for `chunked_prefill` and `decode`."""

import dataclasses
import itertools
import math
from typing import Any

import torch

import hal
import hal_reference
from hal import AttentionCall
from hal.shard import UNSHARDED
from hal_conformance.harness.wrong import changed_batch, declarer

_prefill, _decode = declarer("chunked_prefill"), declarer("decode")
_plans: dict[hal.Batch, torch.Tensor] = {}
SPLIT = 512


def _right(call: AttentionCall, **changes: Any) -> None:
    hal_reference.chunked_prefill(call._replace(**changes))


def unhinted_batch(batch: hal.Batch, **changes: Any) -> hal.Batch:
    """Return `changed_batch` without `max_kv_len`, which the new lengths might exceed."""
    return changed_batch(batch, **changes, max_kv_len=None)


def cut_to_the_table(call: Any) -> hal.Batch:
    """Return the call's batch, with each sequence cut off where the table ends."""
    reach = (call.batch.shard or UNSHARDED).to_global(call.batch.reach(call.cache))
    return changed_batch(call.batch, kv_lens=call.batch.kv_lens.clamp(max=reach))


def with_clamped_pages(call: Any) -> hal.Batch:
    """Return the call's batch, with the nearest page of the cache in place of each one outside it."""
    table = call.batch.page_table
    return changed_batch(call.batch, page_table=table if table is None else table.clamp(0, call.cache.pages - 1))


def with_the_host_s_lengths(batch: hal.Batch) -> hal.Batch:
    lengths = batch.host_kv_lens
    return batch if lengths is None else changed_batch(batch, kv_lens=batch.kv_lens.new_tensor(lengths))


def _with_batch(call: AttentionCall, **changes: Any) -> None:
    _right(call, batch=unhinted_batch(call.batch, **changes))


def _with_cache(call: AttentionCall, **changes: Any) -> None:
    _right(call, cache=dataclasses.replace(call.cache, **changes))


def to_tf32(tensor: torch.Tensor) -> torch.Tensor:
    return ((tensor.view(torch.int32) + 0x1000) & -0x2000).view(tensor.dtype) if tensor.itemsize == 4 else tensor


# Masks


@_prefill
def window_one_too_short(call: AttentionCall) -> None:
    _right(call, window=call.window and call.window - 1)


@_prefill
def always_causal(call: AttentionCall) -> None:
    _right(call, causal=True)


@_decode
def drafts_see_each_other(call: AttentionCall) -> None:
    _right(call, causal=False)


@_prefill
def includes_a_range_s_end(call: AttentionCall) -> None:
    _right(call, key_ranges=None if call.key_ranges is None else call.key_ranges + torch.tensor([0, 1]))


@_prefill
def truncates_ranges(call: AttentionCall) -> None:
    _right(call, key_ranges=None if call.key_ranges is None else call.key_ranges.int())


@_prefill
def drops_the_window_beside_ranges(call: AttentionCall) -> None:
    _right(call, window=call.window if call.key_ranges is None else None)


@_prefill
def takes_ranges_to_be_local(call: AttentionCall) -> None:
    ranges, shard = call.key_ranges, call.batch.shard or UNSHARDED
    _right(call, key_ranges=ranges if ranges is None else shard.to_global(ranges.clamp(min=0)))


@_decode
def hides_keys_past_the_tree(call: AttentionCall) -> None:
    mask = call.tree_mask
    _right(call, tree_mask=mask if mask is None else torch.nn.functional.pad(mask, (0, len(mask))))


@_prefill
def lets_a_tree_replace_the_causal_mask(call: AttentionCall) -> None:
    _right(call, causal=call.causal and call.tree_mask is None)


@_decode
def loses_a_key_when_it_splits(call: AttentionCall) -> None:
    _with_batch(call, kv_lens=call.batch.kv_lens - (call.batch.kv_lens > 16 * SPLIT).int())


@_decode
def truncates_lengths(call: AttentionCall) -> None:
    _with_batch(call, kv_lens=call.batch.kv_lens.int())


@_decode
def stops_at_1024_sequences(call: AttentionCall) -> None:
    _with_batch(call, kv_lens=call.batch.kv_lens * (torch.arange(len(call.batch)) < 1024))


@_decode
def weighs_unused_values_by_zero(call: AttentionCall) -> None:
    _right(call)
    if (table := call.batch.page_table) is not None and len(call.batch) == 1:
        call.out.add_(0 * call.cache.v[table[0, (int(call.batch.kv_lens) - 1) // call.cache.page_size]].float().sum())


# Broken bounds


@_decode
def cuts_at_the_table_s_end(call: AttentionCall) -> None:
    _right(call, batch=cut_to_the_table(call))


@_prefill
def cuts_at_max_kv_len(call: AttentionCall) -> None:
    _with_batch(call, kv_lens=call.batch.kv_lens.clamp(max=call.batch.max_kv_len or 2**31 - 1))


@_decode
def clamps_pages(call: AttentionCall) -> None:
    _right(call, batch=with_clamped_pages(call))


@_prefill
def truncates_pages(call: AttentionCall) -> None:
    table = call.batch.page_table
    _with_batch(call, page_table=table if table is None else table.int())


@_decode
def clamps_table_rows(call: AttentionCall) -> None:
    rows, table = call.batch.table_rows, call.batch.page_table
    _with_batch(call, table_rows=rows if rows is None or table is None else rows.clamp(0, len(table) - 1))


@_prefill
def takes_the_first_start_for_0(call: AttentionCall) -> None:
    starts = call.batch.q_starts
    _with_batch(call, q_starts=starts if starts is None else torch.cat([starts.new_zeros(1), starts[1:]]))


@_decode
def marks_the_whole_batch(call: AttentionCall) -> None:
    _right(call)
    if call.out.isnan().any():
        call.out.fill_(math.nan)


@_decode
def leaves_the_lse_unmarked(call: AttentionCall) -> None:
    _right(call)
    if call.lse is not None:
        call.lse.masked_fill_(call.lse.isnan(), -math.inf)


@_decode
def trusts_the_host_s_lengths(call: AttentionCall) -> None:
    _right(call, batch=with_the_host_s_lengths(call.batch))


@_decode
def skips_queries_beyond_its_share(call: AttentionCall) -> None:
    _right(call)
    for start, end in itertools.pairwise(call.batch.query_starts(len(call.q)).tolist()):
        call.out[start + len(call.q) // len(call.batch) : end] = 0


# Shards


@_decode
def ignores_the_interleave(call: AttentionCall) -> None:
    _with_batch(call, shard=call.batch.shard and dataclasses.replace(call.batch.shard, interleave=1))


@_decode
def clamps_the_global_length_to_the_table(call: AttentionCall) -> None:
    _with_batch(call, kv_lens=call.batch.kv_lens.clamp(max=call.batch.reach(call.cache)))


@_prefill
def biases_by_local_distance(call: AttentionCall) -> None:
    slopes, shard = call.alibi_slopes, call.batch.shard
    _right(call, alibi_slopes=slopes / shard.world_size if shard and slopes is not None else slopes)


# Options and arithmetic


@_prefill
def multiplies_in_tf32(call: AttentionCall) -> None:
    _right(call, q=to_tf32(call.q))


@_prefill
def rounds_the_scaled_query(call: AttentionCall) -> None:
    _right(call, q=call.q * call.scale, scale=1.0)


@_prefill
def biases_by_signed_distance(call: AttentionCall) -> None:
    """Acts as a bias of `slope * (j - p)` would: every query gets the softmax that is right only for the last one."""
    _right(call)
    if call.alibi_slopes is not None and not call.causal and len(call.batch) == 1:
        for q, out in zip(call.q.split(1), call.out.split(1), strict=True):
            _right(call, q=q, out=out, lse=None, batch=changed_batch(call.batch, q_starts=None))


@_decode
def drops_small_weights_from_the_sum(call: AttentionCall) -> None:
    """Small weights stay in the denominator. The fault shows only with one query and one KV head."""
    _right(call)
    if len(call.q) == call.cache.kv_heads == 1 and (table := call.batch.page_table) is not None:
        k, v = (part[table[0]].flatten(0, 2)[: int(call.batch.kv_lens)] for part in (call.cache.k, call.cache.v))
        weights = (call.scale * call.q[0].float() @ k.float().T).softmax(-1)
        call.out[0] = weights.masked_fill(weights < 2**-24 * weights.amax(-1, keepdim=True), 0) @ v.float()


@_prefill
def caps_before_scaling(call: AttentionCall) -> None:
    _right(call, softcap=call.softcap and call.softcap * float(call.scale))


@_prefill
def slopes_by_cache_head(call: AttentionCall) -> None:
    slopes, group = call.alibi_slopes, call.q.shape[1] // call.cache.kv_heads
    _right(call, alibi_slopes=slopes if slopes is None else slopes[::group].repeat_interleave(group))


@_decode
def counts_the_sink_per_split(call: AttentionCall) -> None:
    splits = max(int(call.batch.kv_lens.max()) // SPLIT, 1)
    _right(call, sinks=call.sinks if call.sinks is None else call.sinks + math.log(splits))


@_decode
def leaves_the_sink_out_of_the_lse(call: AttentionCall) -> None:
    _right(call)
    _right(call, sinks=None, out=torch.empty_like(call.out))


@_prefill
def lse_in_base_2(call: AttentionCall) -> None:
    _right(call)
    if call.lse is not None:
        call.lse.div_(math.log(2))


@_decode
def one_scale_for_all_heads(call: AttentionCall) -> None:
    scale = call.cache.k_scale
    _with_cache(call, k_scale=scale.flatten()[0] if isinstance(scale, torch.Tensor) else scale)


@_decode
def reads_int8_as_unsigned(call: AttentionCall) -> None:
    if call.cache.is_int8:  # the offset of 128 that unsigned formats have
        call = call._replace(cache=dataclasses.replace(call.cache, v=call.cache.v ^ -128))
    _right(call)


@_decode
def reads_minus_128_as_minus_127(call: AttentionCall) -> None:
    _with_cache(call, k=call.cache.k.clamp(min=-127) if call.cache.is_int8 else call.cache.k)


@_decode
def rounds_int8_scales_to_bf16(call: AttentionCall) -> None:
    scale = call.cache.k_scale
    _with_cache(call, k_scale=torch.as_tensor(scale).bfloat16().float() if call.cache.is_int8 else scale)


@_decode
def divides_zero_by_zero(call: AttentionCall) -> None:
    _right(call)
    call.out[(call.out == 0).flatten(1).all(1)] = math.nan


@_prefill
def leaves_padding_unwritten(call: AttentionCall) -> None:
    padding = call.out[int(call.batch.query_starts(len(call.q))[-1]) :]
    before = padding.clone()
    _right(call)
    padding.copy_(before)


# Addresses


@_decode
def ignores_table_rows(call: AttentionCall) -> None:
    _with_batch(call, table_rows=None)


@_decode
def takes_pages_to_be_packed(call: AttentionCall) -> None:
    k = call.cache.k
    _with_cache(call, k=k.as_strided(k.shape, (k[0].numel(), *k.stride()[1:])))


@_decode
def wraps_page_offsets(call: AttentionCall) -> None:
    table, stride = call.batch.page_table, call.cache.k.stride(0)
    _with_batch(call, page_table=table if table is None else table.long() * stride % 2**31 // stride)


@_decode
def serves_64_heads_of_a_group(call: AttentionCall) -> None:
    _right(call)
    call.out.unflatten(1, (call.cache.kv_heads, -1))[:, :, 64:] = 0


@_prefill
def cleans_the_cache(call: AttentionCall) -> None:
    if call.window:
        call.cache.v.nan_to_num_()
    _right(call)


# Memory and claims


@_prefill
def holds_all_scores(call: AttentionCall) -> None:
    torch.zeros(*call.q.shape[:2], int(call.batch.kv_lens.max()))
    _right(call)


@_decode
def plans_once_per_batch(call: AttentionCall) -> None:
    _with_batch(call, kv_lens=_plans.setdefault(call.batch, call.batch.kv_lens.clone()))


@_decode
def rounds_by_batch_size(call: AttentionCall) -> None:
    """Every answer is within bounds. Only its claim of batch invariance is false."""
    _right(call, scale=call.scale * (1 + 2**-22 * (len(call.batch) > 8)))


@_decode
def rounds_by_query_count(call: AttentionCall) -> None:
    """A sequence's bits are the same in any batch of decodes, but a whole prompt's are others."""
    _right(call, scale=call.scale * (1 + 2**-22 * (len(call.q) > 30 * len(call.batch))))
