"""`indexer_topk`, in a kernel that scores and selects at once. It returns no scores, and ties are not stable.

The one for FP8 is a kernel of its own, as it ranks the scores after rounding them to bf16.
"""

from collections.abc import Iterator

import torch

import hal
from hal_npu import host, marks, unpaged, uploads
from hal_npu.declaring import (
    aclnn,
    needs,
    needs_at_most,
    needs_contiguous,
    needs_contiguous_pages,
    needs_disjoint_keys,
    needs_half,
    needs_pages,
    needs_unsharded_or_one_query,
)

COUNTS = frozenset([*range(1, 2049), *range(3072, 8193, 1024)])


def _takes_every_key(call: hal.IndexerTopkCall) -> bool:
    """Return whether no row can have more than k keys. Nothing need be scored then, and ties do not matter."""
    return call.batch.most_keys(call.cache) <= call.k


def _declines(call: hal.IndexerTopkCall) -> Iterator[str]:
    yield from needs_half(call.q)
    yield from needs_contiguous(**{"cache.keys": call.cache.keys})
    yield from _limits(call)


def _declines_fp8(call: hal.IndexerTopkCall) -> Iterator[str]:
    yield from needs("queries and keys", {call.q.dtype, call.cache.dtype}, [{torch.float8_e4m3fn}], "in FP8")
    yield from needs("heads", call.q.shape[1], (8, 16, 24, 32, 64), "that number 8, 16, 24, 32 or 64")
    yield from needs_at_most("positions in a row", call.k, 2048)
    yield from needs_contiguous_pages(call.cache)
    yield from _limits(call)


def _limits(call: hal.IndexerTopkCall) -> Iterator[str]:
    if call.stable and not _takes_every_key(call):
        yield f"does not honour stable=True with more than k keys, got up to {call.batch.most_keys(call.cache)}"
    yield from needs("a head size", call.cache.head_size, [128], "of 128")
    yield from needs_at_most("heads", call.q.shape[1], 64)
    yield from needs("k", call.k, COUNTS, "up to 2048, or a multiple of 1024 up to 8192")
    yield from needs_pages(call.cache)
    yield from needs_disjoint_keys(call.batch)
    yield from needs_unsharded_or_one_query(call.batch, len(call.q))


# On an A5 the kernel takes no fp32 weights, and rounding them would change the scores.
@aclnn(
    "indexer_topk",
    chips=("A2", "A3"),
    options=["unpaged", "table_rows", "shard", "stable", "order"],
    declines=_declines,
    needs_host_lengths=lambda call: not call.cache.is_paged,  # to put the keys in order
)
def indexer_topk(call: hal.IndexerTopkCall) -> None:
    batch, most = call.batch, call.batch.most_keys(call.cache)
    best, seen = _select_paged(call) if call.cache.is_paged else _select_unpaged(call)
    is_unused = torch.arange(call.k, device=call.device) >= seen[:, None]
    if call.order == "index" and not _takes_every_key(call):
        # Integers are sorted on the slow AI CPU, so only if fp32 cannot hold them.
        best = best.masked_fill_(is_unused, torch.iinfo(best.dtype).max)
        best = (best.float() if most <= 2**24 else best).sort().values
    best = best.masked_fill_(is_unused, -1).int()
    call.out.copy_(best if batch.shard is None else batch.shard.to_global(best))


@aclnn(
    "indexer_topk",
    name="aclnn_fp8",
    chips=("A5",),
    preference=hal.Preference.BY_NAME,
    options=["table_rows", "shard", "stable", "order", "fp8", "fp8_q"],
    declines=_declines_fp8,
)
def indexer_topk_fp8(call: hal.IndexerTopkCall) -> None:
    indexer_topk(call)


def _select_paged(call: hal.IndexerTopkCall) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's best positions, and how many keys it sees: none, if its sequence is broken."""
    layout = marks.on_device(call, reads_all_keys=True)
    best = _select(call, call.q, call.weights, layout.q_ends, layout.kv_lens, layout.table_or_starts)
    counts = torch.arange(1, len(call.q) + 1, dtype=torch.int32, device=call.device)
    return best, (layout.kv_lens - layout.q_ends).index_select(0, layout.sequence_of_row) + counts


def _select_unpaged(call: hal.IndexerTopkCall) -> tuple[torch.Tensor, torch.Tensor]:
    """Return what `_select_paged` does, from the host's lengths: bad ones on the device could read out of bounds."""
    order, (_, rows) = unpaged.in_order(call), marks.against_host(call)
    q_ends, kv_ends, seen = uploads.upload(call, _totals_and_seen, call.cache.pages)
    best = order.unsort(_select(call, order.sort(call.q), order.sort(call.weights), q_ends, kv_ends))
    return best, seen.masked_fill(rows.is_broken if rows.is_padding is None else rows.is_broken | rows.is_padding, 0)


def _totals_and_seen(lengths: host.Lengths, size: int) -> list[torch.Tensor]:
    pairs = zip(lengths.q_lens, lengths.keys, strict=True)
    seen = [count for queries, keys in pairs for count in range(keys - queries + 1, keys + 1)]
    return [*unpaged.totals(lengths, size), torch.tensor(seen + [0] * lengths.padding, dtype=torch.int32)]


def _select(
    call: hal.IndexerTopkCall,
    q: torch.Tensor,
    weights: torch.Tensor,
    q_ends: torch.Tensor,
    kv_lens: torch.Tensor,
    table: torch.Tensor | None = None,
) -> torch.Tensor:
    """Run the vendor's indexer. Without a table, `kv_lens` are running totals."""
    if _takes_every_key(call):
        return torch.arange(call.k, dtype=torch.int32, device=call.device).repeat(len(q), 1)
    inputs, scales = (q.contiguous(), call.cache.keys.unsqueeze(-2)), call.cache.scales
    options = {
        "actual_seq_lengths_query": q_ends,
        "actual_seq_lengths_key": kv_lens,
        "block_table": table,
        "layout_query": "TND",
        "layout_key": "TND" if table is None else "PA_BSND",
        "sparse_count": call.k,
        "sparse_mode": 3,  # causal, aligned bottom-right
    }
    if scales is None:
        best: torch.Tensor = torch.ops.npu.npu_lightning_indexer(*inputs, weights.contiguous(), **options)[0]
    else:  # its weights are bf16 and its queries' scales fp32, so they get the signs and the magnitudes
        factors = weights.sign().bfloat16().contiguous(), weights.abs().contiguous(), scales.unsqueeze(-1)
        best = torch.ops.npu.npu_quant_lightning_indexer(*inputs, *factors, 0, 0, **options)
    return best.squeeze(1)
