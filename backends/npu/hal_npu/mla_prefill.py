"""`mla_prefill`: the keys are expanded in rounds that fit the workspace, and the fused attention runs on each round.

The rounds go back from the sequences' ends. The first holds the queries' own keys, so it alone needs the causal mask.
Their sizes follow the host's lengths, which is why a graph cannot hold this kernel.
"""

import itertools
import math
from collections.abc import Iterable, Iterator

import torch

import hal
from hal_npu import fused, sequences
from hal_npu.declaring import aclnn, needs, needs_at_most, needs_half, needs_whole_or_one_query
from hal_reference.mla import read_rows, row_bytes
from hal_reference.tiles import Cells

NOPE_SIZE, ROPE_SIZE, VALUE_SIZE = SIZES = 128, 64, 128
BYTES_PER_HEAD = 2 * (2 * NOPE_SIZE + ROPE_SIZE + 2 * VALUE_SIZE)  # of a token: as expanded, and as key and value


def _declines(call: hal.MLAPrefillCall) -> Iterator[str]:
    sizes = call.q.shape[2] - call.cache.rope_size, call.cache.rope_size, call.out.shape[2]
    yield from needs_half(call.q)
    yield from needs("head sizes", sizes, [SIZES], "of 128 + 64 for keys and 128 for values")
    yield from needs_at_most("heads", call.q.shape[1], 256)
    yield from needs_at_most("sequences", len(call.batch), fused.MAX_SEQUENCES)
    if call.causal:
        yield from needs_whole_or_one_query(call.batch, len(call.q))


@aclnn(
    "mla_prefill",
    options=["table_rows", "shard", "fp8", "fp8_tiles", "layer", "noncausal", "lse"],
    declines=_declines,
    graph_safe=False,
    needs_host_lengths=True,
)
def mla_prefill(call: hal.MLAPrefillCall) -> None:
    fused.store(call, *_merge(_rounds(call), call.q))


def _rounds(call: hal.MLAPrefillCall) -> Iterator[list[torch.Tensor]]:
    """Each one's output and LSE. The lengths are kept on the device too, so that no index must be uploaded."""
    batch, cache, (tokens, heads, _) = call.batch, call.cache, call.q.shape
    q, table, causal = call.q.contiguous(), sequences.page_table(batch, cache), call.causal
    q_lens, left = sequences.host_lengths(batch, tokens, batch.reach(cache))
    device_q_lens, ends = sequences.lengths(batch, tokens, batch.reach(cache))
    room = call.workspace_bytes // 2 // (row_bytes(cache) + heads * BYTES_PER_HEAD)
    while any(left):
        share = max(room // sum(map(bool, left)), 1)
        counts = [min(keys, share + queries * causal) for queries, keys in zip(q_lens, left, strict=True)]
        device_counts = ends.minimum(share + device_q_lens * causal)
        results = fused.new_results(q, VALUE_SIZE)
        fused.launch(
            query=q[: sum(q_lens)],
            **_expand(call, _cells(table, cache.page_size, ends, device_counts, sum(counts))),
            **fused.settings(q, heads, call.scale, causal),
            actual_seq_qlen=list(itertools.accumulate(q_lens)),
            actual_seq_kvlen=list(itertools.accumulate(counts)),
            out=[result[: sum(q_lens)] for result in results],
        )
        yield results
        left, ends = [keys - count for keys, count in zip(left, counts, strict=True)], ends - device_counts
        causal = False


def _cells(table: torch.Tensor, page_size: int, ends: torch.Tensor, counts: torch.Tensor, total: int) -> Cells:
    """Each sequence's last `counts` keys before `ends`, one sequence after the other."""
    index, totals = torch.arange(total, device=table.device), counts.cumsum(0)
    owners = torch.searchsorted(totals, index, right=True).clamp(max=len(table) - 1)
    positions = ((ends - totals)[owners] + index).clamp(0, table.shape[1] * page_size - 1)
    return Cells(page=table[owners, positions // page_size].long(), place=positions % page_size, hidden=index < 0)


def _expand(call: hal.MLAPrefillCall, cells: Cells) -> dict[str, torch.Tensor]:
    projection, heads = call.kv_b_proj, call.q.shape[1]
    latents, rope = read_rows(call.cache, cells).to(call.q.dtype).split([call.cache.latent_size, ROPE_SIZE], 1)
    if isinstance(projection, torch.Tensor):  # autocast spares a product with an `out`
        expanded = torch.mm(latents, projection.T, out=latents.new_empty(len(latents), len(projection)))
    else:
        expanded = projection(latents.contiguous())
    nope, value = expanded.reshape(len(latents), heads, -1).split([NOPE_SIZE, VALUE_SIZE], 2)
    return {"key": torch.cat([nope, rope[:, None].expand(-1, heads, -1)], 2), "value": value.contiguous()}


def _merge(rounds: Iterable[list[torch.Tensor]], q: torch.Tensor) -> list[torch.Tensor]:
    """An online softmax over the rounds, in fp32. A row with keys has some in the first."""
    rounds = iter(rounds)
    out, top = next(rounds, None) or fused.new_results(q, VALUE_SIZE)
    total = None
    for part, lse in rounds:
        is_empty = lse.isinf()
        old_top, top = top, top.maximum(lse.masked_fill_(is_empty, -math.inf))
        decay, weight = (old_top - top).exp(), (lse - top).exp()
        out = out.float().mul_(decay).addcmul_(part.masked_fill_(is_empty, 0), weight)
        total = weight + (decay if total is None else total * decay)
    return [out, top] if total is None else [out.div_(total), top.where(top.isinf(), top + total.log())]
