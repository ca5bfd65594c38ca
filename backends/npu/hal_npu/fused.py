"""The one fused attention kernel, `npu_fused_infer_attention_score_v2`, and its conventions.

It takes packed queries, and their lengths as host lists. A row without keys gets an LSE of +inf, and any output.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

import hal
from hal_npu import graphs, mask, platform
from hal_reference.softmax import LOWEST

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


def submit(batch: hal.Batch, lengths: graphs.Lengths, *, out: list[torch.Tensor], **arguments: Any) -> None:
    """Launch with the lists that `lengths` makes of the batch. In a graph, it makes them again for each replay."""
    if not platform.is_capturing():
        launch(**arguments, **lengths(batch), out=out)
        return
    tasks = graphs.tasks(batch.device)
    workspace = tasks.workspace(largest_workspace(**arguments, **lengths(batch)))
    # The graph's pool owns the temporaries. Were they kept alive too, no round or layer could reuse another's memory.
    addresses = tree_map_only(torch.Tensor, platform.weak_alias, arguments | {"out": out})
    tasks.add(functools.partial(launch, **addresses, workspace=workspace), lengths, batch)


def packed_lists(lengths: Iterable[tuple[int, int]]) -> dict[str, list[int]]:
    """From each sequence's queries and keys. Without a page table, both are running totals."""
    q_lens, kv_lens = zip(*lengths, strict=True)
    return {"actual_seq_qlen": [*itertools.accumulate(q_lens)], "actual_seq_kvlen": [*itertools.accumulate(kv_lens)]}


def new_results(q: torch.Tensor, value_size: int) -> list[torch.Tensor]:
    """The output and the LSE. Rows that no launch writes count as having no keys."""
    return [q.new_empty(*q.shape[:2], value_size), q.new_full((*q.shape[:2], 1), math.inf, dtype=torch.float32)]


def merge(parts: Iterator[list[torch.Tensor]]) -> list[torch.Tensor]:
    """The results of launches on the same queries, as an online softmax in fp32. There is at least one."""
    (out, top), total = next(parts), None
    for part, lse in parts:
        if total is None:
            has_keys = ~top.isinf()
            out, top, total = out.float().masked_fill_(~has_keys, 0), top.where(has_keys, LOWEST), has_keys.float()
        is_empty = lse.isinf()
        old_top, top = top, top.maximum(lse.masked_fill_(is_empty, -math.inf))
        decay, weight = (old_top - top).exp(), (lse - top).exp()
        out.mul_(decay).addcmul_(part.masked_fill_(is_empty, 0), weight)
        total = total * decay + weight
    return [out, top] if total is None else [out.div_(total), top + total.log()]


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
