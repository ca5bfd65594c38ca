"""The one fused attention kernel, `npu_fused_infer_attention_score_v2`, and its conventions.

It takes packed queries, and their lengths as host lists. A row without keys gets an LSE of +inf, and any output.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

import hal
from hal_npu import graphs, mask, platform, sequences
from hal_npu.declaring import needs_at_most, needs_half, needs_pages, needs_whole_or_one_query

MAX_SEQUENCES = 4096
NO_MASK, CAUSAL, BAND = 0, 3, 4  # the values of `sparse_mode`. Both masks are aligned bottom-right


def settings(
    q: torch.Tensor, kv_heads: int, scale: float | torch.Tensor, causal: bool, window: int | None = None
) -> dict[str, Any]:
    """The arguments that do not depend on where the keys lie. None of their defaults would do."""
    arguments = {
        "input_layout": "TND",
        "num_query_heads": q.shape[1],
        "num_key_value_heads": kv_heads,
        "softmax_scale": scale,
        "return_softmax_lse": True,
        "sparse_mode": BAND if window else CAUSAL if causal else NO_MASK,
        "atten_mask": mask.triangle(q.device) if causal or window else None,
    }
    if window:
        arguments |= {"pre_tokens": window - 1, "next_tokens": 0 if causal else window - 1}
    return arguments


def mla_heads(heads: int) -> int:
    """The MLA kernels take a power of two. One head on one would also need its cache in another shape."""
    return max(2, 1 << (heads - 1).bit_length())


def launch(**arguments: Any) -> None:
    torch.ops.npu.npu_fused_infer_attention_score_v2.out(**arguments)


def largest_workspace(**arguments: Any) -> torch.Tensor:
    """One that serves this call at any lengths."""
    workspace: torch.Tensor = torch.ops.npu._npu_fused_infer_attention_score_v2_get_max_workspace(**arguments)
    return workspace


def new_results(q: torch.Tensor, value_size: int) -> list[torch.Tensor]:
    """The output and the LSE. Rows that no launch writes count as having no keys."""
    return [q.new_empty(*q.shape[:2], value_size), q.new_full((*q.shape[:2], 1), math.inf, dtype=torch.float32)]


def store(
    call: hal.AttentionCall | hal.MLACall | hal.MLAPrefillCall,
    out: torch.Tensor,
    lse: torch.Tensor,
    sinks: torch.Tensor | None = None,
) -> None:
    """Write the kernel's results as the contract has them. Its own sinks are bf16, so they are applied here."""
    heads, q_starts = call.out.shape[1], call.batch.q_starts
    out, lse = out[:, :heads], lse[:, :heads]
    is_empty = lse.isinf()
    if sinks is not None:
        logits = sinks.float()[:, None]
        out, lse = out * (lse - logits).sigmoid(), torch.where(is_empty, logits, lse.logaddexp(logits))
    else:
        lse = lse.masked_fill(is_empty, -math.inf)
    if q_starts is not None:
        is_padding = (torch.arange(len(out), device=call.device) >= q_starts[-1])[:, None, None]
        is_empty, lse = is_empty | is_padding, lse.masked_fill(is_padding, -math.inf)
    call.out.copy_(out.masked_fill_(is_empty, 0))
    if call.lse is not None:
        call.lse.copy_(lse[..., 0])


def paged_limits(call: hal.AttentionCall | hal.MLACall) -> Iterator[str]:
    yield from needs_half(call.out)
    if call.cache.is_paged:
        yield from needs_pages(call.cache.page_size)
    yield from needs_at_most("sequences", len(call.batch), MAX_SEQUENCES - 1)  # one more owns a graph's padding
    yield from needs_at_most("elements in a cache tensor", call.cache.shape.numel(), 2**31 - 1)
    if call.causal:
        yield from needs_whole_or_one_query(call.batch, len(call.out), decode=call.op != "chunked_prefill")


def attend_paged(
    call: hal.AttentionCall | hal.MLACall,
    queries: dict[str, torch.Tensor],
    keys: dict[str, torch.Tensor],
    kv_heads: int,
    window: int | None = None,
) -> list[torch.Tensor]:
    """`queries` and `keys` are those arguments of the kernel. Returns its results."""
    batch, cache, q = call.batch, call.cache, queries["query"]
    paging = _Paging(len(q), len(batch), batch.reach(cache), cache.pages, cache.page_size, window)
    table, results = paging.table(batch, cache), new_results(q, call.out.shape[2])
    common = {**keys, **settings(q, kv_heads, call.scale, call.causal, window), "block_size": cache.page_size}
    if platform.is_capturing():
        common |= {**queries, "block_table": pad(table, (0, 0, 0, 1))}
        tasks = graphs.tasks(call.device)
        workspace = tasks.workspace(largest_workspace(**common, **paging.for_graph(batch)))
        tasks.add(functools.partial(launch, **common, workspace=workspace, out=results), paging.for_graph, batch)
        return results
    q_lens, kv_lens = paging.lengths(batch)
    for run in list(paging.runs(kv_lens)):
        if any(kv_lens[run]):
            rows = slice(sum(q_lens[: run.start]), sum(q_lens[: run.stop]))
            own = {name: part[rows] for name, part in queries.items()} | paged_lists(q_lens[run], kv_lens[run])
            launch(**common, **own, block_table=table[run], out=[result[rows] for result in results])
    return results


class _Paging(NamedTuple):
    """Pages behind the window are left out of the table and of the lengths alike, as the engine may have freed them."""

    tokens: int
    batch_size: int
    reach: int
    pages: int
    page_size: int
    window: int | None

    def table(self, batch: hal.Batch, cache: sequences.Cache) -> torch.Tensor:
        table = sequences.page_table(batch, cache)
        if self.window is None:
            return table
        q_lens, kv_lens = sequences.lengths(batch, self.tokens, self.reach)
        behind = (kv_lens - q_lens - (self.window - 1)).clamp(min=0) // self.page_size
        columns = behind[:, None] + torch.arange(table.shape[1], device=table.device)
        return table.gather(1, columns.clamp(max=table.shape[1] - 1))

    def lengths(self, batch: hal.Batch) -> tuple[list[int], list[int]]:
        q_lens, kv_lens = sequences.host_lengths(batch, self.tokens, self.reach)
        if self.window is not None:
            behind = (max(keys - n - self.window + 1, 0) for n, keys in zip(q_lens, kv_lens, strict=True))
            kv_lens = [keys - n + n % self.page_size for n, keys in zip(behind, kv_lens, strict=True)]
        return q_lens, kv_lens

    def runs(self, kv_lens: Sequence[int]) -> Iterator[slice]:
        """A launch may refer to no more pages than the cache has, which sequences that share theirs can exceed."""
        first = used = 0
        for sequence, count in enumerate(-(-keys // self.page_size) for keys in kv_lens):
            if count > self.pages:
                raise self._too_many(f"{count} in sequence {sequence}")
            if (used := used + count) > self.pages:
                yield slice(first, sequence)
                first, used = sequence, count
        yield slice(first, len(kv_lens))

    def for_graph(self, batch: hal.Batch) -> dict[str, list[int]]:
        """With one more sequence. It owns the padding, and has a key if no other does, as some sequence must."""
        if batch.host_kv_lens is None or (batch.host_q_lens is None and batch.q_starts is not None):
            raise hal.InvalidInput("batch must have its lengths on the host, like the one that was captured")
        if len(batch.host_kv_lens) != self.batch_size or sum(batch.host_q_lens or ()) > self.tokens:
            raise hal.InvalidInput(
                f"batch must have {self.batch_size} sequences and at most {self.tokens} queries, like the one that was "
                f"captured, got {len(batch.host_kv_lens)} and {sum(batch.host_q_lens or ())}"
            )
        q_lens, kv_lens = self.lengths(batch)
        if (count := sum(-(-keys // self.page_size) for keys in kv_lens)) > self.pages:
            raise self._too_many(f"{count} in a graph")
        return paged_lists([*q_lens, self.tokens - sum(q_lens)], [*kv_lens, int(not any(kv_lens))])

    def _too_many(self, got: str) -> hal.Unsupported:
        return hal.Unsupported(
            f"kernel aclnn on npu needs to refer to at most the cache's {self.pages} pages, counting a shared one each "
            f"time, got {got}: use kernel='vanilla'"
        )


def paged_lists(q_lens: Sequence[int], kv_lens: Sequence[int]) -> dict[str, list[int]]:
    """With a page table, only the queries' are running totals."""
    return {"actual_seq_qlen": list(itertools.accumulate(q_lens)), "actual_seq_kvlen": list(kv_lens)}
