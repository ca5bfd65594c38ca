"""`indexer_topk`, in a kernel that scores and selects at once. It keeps its scores, and breaks ties its own way."""

import math
from collections.abc import Iterator

import torch

import hal
from hal_npu import sequences
from hal_npu.declaring import (
    aclnn,
    needs,
    needs_at_most,
    needs_contiguous,
    needs_half,
    needs_pages,
    needs_whole_or_one_query,
)

COUNTS = frozenset([*range(1, 2049), *range(3072, 8193, 1024)])


def _declines(call: hal.IndexerTopkCall) -> Iterator[str]:
    yield from needs_half(call.q)
    yield from needs("a head size", call.cache.head_size, [128], "of 128")
    yield from needs_at_most("heads", call.q.shape[1], 64)
    yield from needs("k", call.k, COUNTS, "up to 2048, or a multiple of 1024 up to 8192")
    if call.cache.is_paged:
        yield from needs_pages(call.cache.page_size)
    yield from needs_contiguous(**{"cache.keys": call.cache.keys})
    yield from needs_whole_or_one_query(call.batch, len(call.q))
    if call.order == "index":
        yield from needs_at_most("keys in a sequence to order them", call.batch.most_keys(call.cache), 2**24)


# On an A5 the kernel takes no fp32 weights, and rounding them would change the scores.
@aclnn("indexer_topk", chips=("A2", "A3"), options=["table_rows", "shard", "order"], declines=_declines)
def indexer_topk(call: hal.IndexerTopkCall) -> None:
    batch, tokens = call.batch, len(call.q)
    layout = sequences.on_device(batch, call.cache, tokens, batch.most_keys(call.cache))
    best, _ = torch.ops.npu.npu_lightning_indexer(
        call.q.contiguous(),
        call.cache.keys[:, :, None],
        call.weights.contiguous(),
        actual_seq_lengths_query=layout.q_ends,
        actual_seq_lengths_key=layout.kv_lens,
        block_table=layout.table,
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=call.k,
        sparse_mode=3,  # causal, aligned bottom-right
    )
    seen = (layout.kv_lens - layout.q_ends)[layout.owners] + torch.arange(1, tokens + 1, device=call.device)
    best, is_unused = best[:, 0], torch.arange(call.k, device=call.device) >= seen[:, None]
    if call.order == "index":  # integers would be sorted on the slow AI CPU
        best = best.float().masked_fill_(is_unused, math.inf).sort().values
    best = best.masked_fill_(is_unused, -1).int()
    call.out.copy_(best if batch.shard is None else batch.shard.to_global(best))
