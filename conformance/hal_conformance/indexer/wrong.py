"""Deliberately wrong kernels for `indexer_scores` and `indexer_topk`."""

import dataclasses
from typing import Any

import torch

import hal
import hal_reference
from hal import IndexerScoresCall, IndexerTopkCall
from hal_conformance.attention.wrong import cut_to_the_table, with_clamped_pages
from hal_conformance.harness.wrong import changed_batch, declarer

_wrong_scores, _wrong_topk = declarer("indexer_scores"), declarer("indexer_topk")


def _scores(call: IndexerScoresCall, **changes: Any) -> None:
    hal_reference.indexer_scores(call._replace(**changes))


def _topk(call: IndexerTopkCall, **changes: Any) -> None:
    hal_reference.indexer_topk(call._replace(**changes))


def _localized(batch: hal.Batch) -> hal.Batch:
    """Return the batch as if this rank's keys were the whole sequence."""
    shard = batch.shard
    return batch if shard is None else changed_batch(batch, shard=None, kv_lens=shard.local_lengths(batch.kv_lens))


@_wrong_scores
def counts_back_from_the_local_length(call: IndexerScoresCall) -> None:
    _scores(call, batch=_localized(call.batch))


@_wrong_topk
def counts_back_from_the_last_entry(call: IndexerTopkCall) -> None:
    """Divides the length by the ratio before it finds each query's position."""
    _topk(call, batch=changed_batch(call.batch, ratio=1, kv_lens=call.batch.kv_lens // call.batch.ratio))


@_wrong_scores
def serves_64_heads(call: IndexerScoresCall) -> None:
    _scores(call, q=call.q[:, :64], weights=call.weights[:, :64])


@_wrong_scores
def rounds_queries_to_fp8(call: IndexerScoresCall) -> None:
    _scores(call, q=call.q.to(call.cache.dtype))


@_wrong_scores
def rounds_weights_like_the_queries(call: IndexerScoresCall) -> None:
    _scores(call, weights=call.weights.to(call.q.dtype).float() if call.q.itemsize == 2 else call.weights)


@_wrong_scores
def flushes_fp8_subnormals(call: IndexerScoresCall) -> None:
    keys = call.cache.keys.float()
    flushed = keys.masked_fill(keys.abs() < torch.finfo(call.cache.dtype).smallest_normal, 0)
    _scores(call, cache=dataclasses.replace(call.cache, keys=flushed.to(call.cache.dtype)))


@_wrong_scores
def ignores_table_rows(call: IndexerScoresCall) -> None:
    _scores(call, batch=changed_batch(call.batch, table_rows=None))


@_wrong_scores
def sums_otherwise_in_a_decode(call: IndexerScoresCall) -> None:
    heads = torch.arange(call.q.shape[1]).roll(int(len(call.q) == len(call.batch)))
    _scores(call, q=call.q.float()[:, heads], weights=call.weights[:, heads])


@_wrong_scores
def clamps_pages(call: IndexerScoresCall) -> None:
    _scores(call, batch=with_clamped_pages(call))


@_wrong_scores
def leaves_broken_rows_unwritten(call: IndexerScoresCall) -> None:
    before = call.out.clone()
    _scores(call)
    call.out.copy_(before.where(call.out.isnan(), call.out))


@_wrong_topk
def cuts_at_the_table_s_end(call: IndexerTopkCall) -> None:
    _topk(call, batch=cut_to_the_table(call))


@_wrong_topk
def returns_local_positions(call: IndexerTopkCall) -> None:
    _topk(call)
    if call.batch.shard is not None and not call.return_candidates:
        call.out.copy_(call.batch.shard.to_local(call.out))


@_wrong_topk
def drafts_see_each_other(call: IndexerTopkCall) -> None:
    drafts = len(call.q) // len(call.batch) - 1 if call.batch.q_starts is None else 0
    _topk(call, batch=changed_batch(call.batch, kv_lens=call.batch.kv_lens + min(drafts, 1)))


@_wrong_topk
def ties_go_high(call: IndexerTopkCall) -> None:
    _topk(call)
    everything = call.out.new_empty(len(call.q), call.batch.most_keys(call.cache), 2, dtype=torch.float32)
    _topk(call, k=everything.shape[1], order="index", return_candidates=True, out=everything)
    backwards = everything.flip(1)
    best = backwards[..., 0].argsort(descending=True, stable=True)[:, : call.k]
    call.out[:, : best.shape[1]] = backwards[..., 1].gather(1, best)


@_wrong_topk
def pads_candidates_with_zeros(call: IndexerTopkCall) -> None:
    _topk(call)
    if call.return_candidates:
        call.out[..., 0].masked_fill_(call.out[..., 1] < 0, 0)


@_wrong_topk
def stops_where_the_workspace_ends(call: IndexerTopkCall) -> None:
    _topk(call, batch=changed_batch(call.batch, kv_lens=call.batch.kv_lens.clamp(max=call.workspace_bytes // 4)))


@_wrong_topk
def holds_all_scores(call: IndexerTopkCall) -> None:
    scores = torch.empty(len(call.q), call.batch.most_keys(call.cache))
    _topk(call)
    del scores
