"""`indexer_topk`, in a kernel that scores and selects at once. It keeps its scores, and breaks ties its own way."""

import functools
from collections.abc import Iterator

import torch

import hal
from hal_npu import graphs, platform, sequences, unpaged
from hal_npu.declaring import (
    aclnn,
    needs,
    needs_at_most,
    needs_contiguous,
    needs_half,
    needs_keys_apart,
    needs_pages,
    needs_whole_or_one_query,
)

COUNTS = frozenset([*range(1, 2049), *range(3072, 8193, 1024)])


def _declines(call: hal.IndexerTopkCall) -> Iterator[str]:
    yield from needs_half(call.q)
    yield from needs("a head size", call.cache.head_size, [128], "of 128")
    yield from needs_at_most("heads", call.q.shape[1], 64)
    yield from needs("k", call.k, COUNTS, "up to 2048, or a multiple of 1024 up to 8192")
    yield from needs_pages(call.cache)
    yield from needs_keys_apart(call.batch)
    yield from needs_contiguous(**{"cache.keys": call.cache.keys})
    yield from needs_whole_or_one_query(call.batch, len(call.q))


# On an A5 the kernel takes no fp32 weights, and rounding them would change the scores.
@aclnn(
    "indexer_topk",
    chips=("A2", "A3"),
    options=["unpaged", "table_rows", "shard", "order"],
    declines=_declines,
    needs_host_lengths=lambda call: not call.cache.is_paged,  # to know that no keys overlap
)
def indexer_topk(call: hal.IndexerTopkCall) -> None:
    batch, tokens, most = call.batch, len(call.q), call.batch.most_keys(call.cache)
    layout = sequences.on_device(batch, call.cache, tokens, most)
    if call.cache.is_paged:
        best = _select(call, call.q, call.weights, layout.q_ends, layout.kv_lens, layout.homes)
    else:
        if platform.is_capturing():
            graphs.tasks(call.device).check(functools.partial(unpaged.lists, call.cache.pages, tokens, None), batch)
        order = unpaged.in_order(layout, call.cache.pages)
        best = _select(call, order.sort(call.q), order.sort(call.weights), order.q_ends, order.kv_ends)[order.places]
    seen = (layout.kv_lens - layout.q_ends)[layout.owners] + torch.arange(1, tokens + 1, device=call.device)
    is_unused = torch.arange(call.k, device=call.device) >= seen[:, None]
    if call.order == "index":  # integers are sorted on the slow AI CPU, so only if fp32 cannot hold them
        best = best.masked_fill_(is_unused, torch.iinfo(best.dtype).max)
        best = (best.float() if most <= 2**24 else best).sort().values
    best = best.masked_fill_(is_unused, -1).int()
    call.out.copy_(best if batch.shard is None else batch.shard.to_global(best))


def _select(
    call: hal.IndexerTopkCall,
    q: torch.Tensor,
    weights: torch.Tensor,
    q_ends: torch.Tensor,
    kv_lens: torch.Tensor,
    table: torch.Tensor | None = None,
) -> torch.Tensor:
    """Without a table, `kv_lens` are running totals."""
    best: torch.Tensor = torch.ops.npu.npu_lightning_indexer(
        q.contiguous(),
        call.cache.keys.unsqueeze(-2),
        weights.contiguous(),
        actual_seq_lengths_query=q_ends,
        actual_seq_lengths_key=kv_lens,
        block_table=table,
        layout_query="TND",
        layout_key="TND" if table is None else "PA_BSND",
        sparse_count=call.k,
        sparse_mode=3,  # causal, aligned bottom-right
    )[0]
    return best[:, 0]
