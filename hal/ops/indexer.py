"""`indexer_scores` and `indexer_topk`. `hal.hookspecs` has their contracts."""

import math
from typing import NamedTuple

import torch

from hal.batch import Batch
from hal.caches import IndexerCache
from hal.ops import candidates, sequences
from hal.ops.declare import Context, Options, operation, options_of
from hal.ops.topk import ORDER, STABLE, Order, check_order
from hal.shard import UNSHARDED
from hal.validation import FLOATS, FP8, check_instance, check_outputs, check_shape, check_tensor, flag, integer


class IndexerScoresCall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    q: torch.Tensor  # [T, Hi, D]: FP8, bf16, fp16 or fp32, and the cache's dtype unless either is FP8
    weights: torch.Tensor  # fp32 [T, Hi]
    cache: IndexerCache
    batch: Batch
    out: torch.Tensor  # fp32 [T, C]
    workspace_bytes: int

    @property
    def op(self) -> str:
        return "indexer_scores"

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def result(self) -> torch.Tensor:
        return self.out

    def options(self) -> dict[str, str]:
        return options_of(self)

    def check_values(self) -> None:
        sequences.check_values(len(self.q), self.cache, self.batch)

    def is_empty(self) -> bool:
        return _is_empty(self.q, self.cache, self.batch)

    def fill_empty(self) -> None:
        """Fill with NaN: each row either has no keys, and may hold anything, or breaks a bound."""
        with torch.inference_mode():
            self.out.fill_(math.nan)


class IndexerTopkCall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    q: torch.Tensor  # as in `IndexerScoresCall`
    weights: torch.Tensor
    cache: IndexerCache
    batch: Batch
    k: int
    stable: bool
    order: Order
    return_candidates: bool
    out: torch.Tensor  # int32 [T, k], or with `return_candidates` fp32 [T, k, 2]
    workspace_bytes: int

    @property
    def op(self) -> str:
        return "indexer_topk"

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def result(self) -> torch.Tensor:
        return self.out

    def options(self) -> dict[str, str]:
        return options_of(self)

    def check_values(self) -> None:
        sequences.check_values(len(self.q), self.cache, self.batch)

    def is_empty(self) -> bool:
        return _is_empty(self.q, self.cache, self.batch)

    def fill_empty(self) -> None:
        with torch.inference_mode():
            candidates.fill_with_padding(self.out) if self.return_candidates else self.out.fill_(-1)


OPTIONS: Options = {
    **sequences.OPTIONS,
    "fp8": lambda call: call.cache.is_fp8 and "an FP8 cache",
    "fp8_q": lambda call: call.q.dtype == FP8 and "FP8 queries",
    "ratio": lambda call: call.batch.ratio > 1 and f"a batch with ratio={call.batch.ratio}",
}
CANDIDATES: Options = {"candidates": lambda call: call.return_candidates and "return_candidates=True"}


@operation(options=OPTIONS)
def indexer_scores(
    ctx: Context,
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: IndexerCache,
    batch: Batch,
    *,
    kernel: str | None = None,
    out: torch.Tensor | None = None,
) -> IndexerScoresCall:
    """Compute `sum(weights * relu(q . key))` over the heads: `[T, Hi, D]` and `[T, Hi]` to fp32 `[T, keys]`.

    The result is `max_kv_len` wide, or else as wide as the page table's capacity. A row ends with its query's own key,
    and may hold anything after that. If the batch has a ratio, the columns are entries, `max_kv_len // ratio` of them.
    """
    if ctx.validate:
        _check_inputs(q, weights, cache, batch)
        check_outputs(out, [((q.shape[0], _width(cache, batch)), torch.float32)], q.device)
    if out is None:
        out = weights.new_empty(q.shape[0], _width(cache, batch))
    return IndexerScoresCall(q, weights, cache, batch, out, ctx.workspace_bytes)


@operation(options={**OPTIONS, **STABLE, **ORDER, **CANDIDATES})
def indexer_topk(
    ctx: Context,
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: IndexerCache,
    batch: Batch,
    k: int,
    *,
    stable: bool = True,
    order: Order = "any",
    return_candidates: bool = False,
    kernel: str | None = None,
    out: torch.Tensor | None = None,
) -> IndexerTopkCall:
    """Run `indexer_scores` and `topk` in bounded memory. The result is int32 `[T, k]`, the positions for `sparse_mla`.

    Args:
        return_candidates: Return what `pack_topk` makes of them instead, for the ranks of a sharded batch to merge.
    """
    if ctx.validate:
        _check_inputs(q, weights, cache, batch)
        flag("stable", stable)
        check_order(order)
        if flag("return_candidates", return_candidates):
            candidates.check_packable(
                "batch (its table, or max_kv_len)", batch.most_keys(cache), batch.shard or UNSHARDED
            )
        check_outputs(out, [_selection(q.shape[0], integer("k", k, 1), return_candidates)], q.device)
    if out is None:
        shape, dtype = _selection(q.shape[0], k, return_candidates)
        out = weights.new_empty(shape, dtype=dtype)
    return IndexerTopkCall(q, weights, cache, batch, int(k), stable, order, return_candidates, out, ctx.workspace_bytes)


def _is_empty(q: torch.Tensor, cache: IndexerCache, batch: Batch) -> bool:
    return sequences.is_empty(len(q), cache, batch) or not batch.most_keys(cache)


def _check_inputs(q: torch.Tensor, weights: torch.Tensor, cache: IndexerCache, batch: Batch) -> None:
    check_instance("cache", cache, IndexerCache)
    check_tensor("q", q, (FP8, *FLOATS) if cache.is_fp8 else (FP8, cache.dtype), None)
    check_shape("q", q, "T", "Hi", cache.head_size)
    integer("the number of heads in q", q.shape[1], 1)
    check_tensor("weights", weights, (torch.float32,), q.device)
    check_shape("weights", weights, *q.shape[:2])
    sequences.check_batch(q, cache, batch, any_ratio=True)


def _width(cache: IndexerCache, batch: Batch) -> int:
    return batch.reach(cache) if batch.max_kv_len is None else batch.max_kv_len // batch.ratio


def _selection(tokens: int, k: int, return_candidates: bool) -> tuple[tuple[int, ...], torch.dtype]:
    return ((tokens, k, 2), torch.float32) if return_candidates else ((tokens, k), torch.int32)
