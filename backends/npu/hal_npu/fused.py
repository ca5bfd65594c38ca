"""Launches the vendor's fused attention, `npu_fused_infer_attention_score_v2`, and converts its results.

The kernel takes packed queries, and their lengths as host lists. It gives a row without keys an LSE of +inf, and an
arbitrary output.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

import hal
from hal_npu import graphs, host, marks, mask, platform

MAX_SEQUENCES = 4096
NO_MASK, CAUSAL, BAND = 0, 3, 4  # the values of `sparse_mode`. Both masks are aligned bottom-right
ANY_DISTANCE = 2**31 - 1
MAX_FLOOR = torch.finfo(torch.float32).min  # the running maximum of a row without keys: -inf would give NaN

Results = tuple[torch.Tensor, torch.Tensor | None]
"""The output `[T, heads, Dv]`, and the LSE `[T, heads, 1]` if the kernel was asked for it. Heads may be padded."""


def settings(
    q: torch.Tensor,
    kv_heads: int,
    scale: float | torch.Tensor,
    causal: bool,
    window: int | None = None,
    as_band: bool = False,
    has_lse: bool = True,
) -> dict[str, Any]:
    """Return the arguments that do not depend on the cache's layout. None of the kernel's defaults would do."""
    arguments = {
        "input_layout": "TND",
        "num_query_heads": q.shape[1],
        "num_key_value_heads": kv_heads,
        "softmax_scale": scale,
        "return_softmax_lse": has_lse,
        "sparse_mode": BAND if window else CAUSAL if causal else NO_MASK,
        "atten_mask": mask.triangle(q.device) if causal or window else None,
    }
    if window:
        arguments |= {"pre_tokens": window - 1, "next_tokens": 0 if causal else window - 1}
    elif causal and as_band:
        arguments |= {"sparse_mode": BAND, "pre_tokens": ANY_DISTANCE, "next_tokens": 0}
    return arguments


def prepare(
    call: hal.AttentionCall | hal.MLACall, q: torch.Tensor, kv_heads: int, window: int | None, merges: bool = False
) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """Return a call's `settings` and its unwritten results. With `merges`, several launches will be combined.

    CANN's kernel for large decode batches takes neither a mask nor an LSE, so both are asked for only if needed. With
    one query per sequence, the causal mask hides nothing.
    """
    causal = call.causal and (window is not None or host.Source.of(call).most_queries > 1)
    sinks = None if merges else _kernel_sinks(call)
    has_lse = merges or call.lse is not None or (call.sinks is not None and sinks is None)
    if sinks is not None:
        causal = call.causal  # the sinks are known to work only with a mask
    arguments = settings(q, kv_heads, call.scale, causal, window, needs_band(call), has_lse)
    fits = call.out.is_contiguous() and call.out.numel() == q.shape[:2].numel() * call.out.shape[2]
    own = call.out.view(*q.shape[:2], -1) if fits and call.out.data_ptr() % 32 == 0 else None
    results = new_results(q, call.out.shape[2], has_lse, own)
    return arguments if sinks is None else arguments | {"learnable_sink": sinks}, results


def _kernel_sinks(call: hal.AttentionCall | hal.MLACall) -> torch.Tensor | None:
    """Return the sinks if the kernel can apply them. It takes only bf16, and its LSE may or may not include them."""
    sinks, cache = call.sinks, call.cache
    if sinks is None or call.lse is not None or not call.causal or not cache.is_paged or call.out.shape[2] > 128:
        return None
    return sinks.contiguous() if sinks.dtype == cache.dtype == torch.bfloat16 else None


def finished(call: hal.AttentionCall | hal.MLACall, arguments: dict[str, Any], results: list[torch.Tensor]) -> Results:
    """Return what a launch with those arguments has written to `results`, with a row for each of the call's."""
    out, lse = (result.view(len(call.out), -1, result.shape[2]) for result in results)
    return out, lse if arguments["return_softmax_lse"] else None


def needs_band(call: hal.AttentionCall | hal.MLACall | hal.MLAPrefillCall) -> bool:
    """Return whether a sequence has more queries than keys, or may come to have in a replay.

    On an A2 or A3 the causal mode subtracts those lengths as unsigned numbers, and then masks the wrong keys. The band
    mode is right. Absorbed MLA runs in another kernel, which does not have the fault.
    """
    if isinstance(call, hal.MLACall) or (source := host.Source.of(call)).most_queries < 2:
        return False
    lengths = source.read()
    pairs = zip(lengths.q_lens, lengths.keys, strict=True)
    return platform.is_capturing() or any(0 < keys < queries for queries, keys in pairs)


def mla_heads(heads: int) -> int:
    """Return the head count to pad to: a power of two, and at least 2, as one head needs another cache shape."""
    return max(2, 1 << (heads - 1).bit_length())


def launch(**arguments: Any) -> None:
    torch.ops.npu.npu_fused_infer_attention_score_v2.out(**_in_layout(arguments))


def largest_workspace(**arguments: Any) -> torch.Tensor:
    """Allocate a workspace that serves this call at any lengths."""
    workspace: torch.Tensor = torch.ops.npu._npu_fused_infer_attention_score_v2_get_max_workspace(
        **_in_layout(arguments)
    )
    return workspace


def _in_layout(arguments: dict[str, Any]) -> dict[str, Any]:
    """Restate a launch on an int8 cache in the layout BNSD, with one query per sequence. TND takes no int8."""
    if arguments["key"].dtype != torch.int8:
        return arguments
    changes = {"input_layout": "BNSD", "query": arguments["query"].unsqueeze(2), "actual_seq_qlen": None}
    if "out" in arguments:
        changes["out"] = [result.unsqueeze(2) for result in arguments["out"]]
    return arguments | changes


def submit(call: host.Call, lists: graphs.Lists, *, out: list[torch.Tensor], **arguments: Any) -> None:
    """Launch with the arguments that `lists` computes from the host's lengths. A graph recomputes them per replay."""
    source = host.Source.of(call)
    if not platform.is_capturing():
        launch(**arguments, **lists(source.read()), out=out)
        return
    tasks = graphs.tasks(call.device)
    workspace = tasks.workspace(largest_workspace(**arguments, **lists(source.read())))
    # The graph's pool owns the temporaries. Were they kept alive too, no round or layer could reuse another's memory.
    addresses = tree_map_only(torch.Tensor, platform.weak_alias, arguments | {"out": out})
    tasks.add(functools.partial(launch, **addresses, workspace=workspace), lists, source)


def packed_lists(lengths: Iterable[tuple[int, int]]) -> dict[str, list[int]]:
    """Turn each sequence's query and key counts into running totals, as the kernel wants without a page table."""
    q_lens, kv_lens = zip(*lengths, strict=True)
    return {"actual_seq_qlen": [*itertools.accumulate(q_lens)], "actual_seq_kvlen": [*itertools.accumulate(kv_lens)]}


def new_results(
    q: torch.Tensor, value_size: int, has_lse: bool = True, out: torch.Tensor | None = None
) -> list[torch.Tensor]:
    """Allocate the LSE, and the output unless it is given. Rows that no launch writes count as having no keys."""
    lse = q.new_empty(*q.shape[:2], 1, dtype=torch.float32)
    return [q.new_empty(*q.shape[:2], value_size) if out is None else out, lse.fill_(math.inf) if has_lse else lse]


def merge(parts: Iterator[list[torch.Tensor]]) -> list[torch.Tensor]:
    """Combine the partial results of one or more launches on the same queries, by an online softmax in fp32."""
    (out, row_max), row_sum = next(parts), None
    for part, lse in parts:
        if row_sum is None:
            has_keys = ~row_max.isinf()
            out, row_max, row_sum = (
                out.float().masked_fill_(~has_keys, 0),
                row_max.where(has_keys, MAX_FLOOR),
                has_keys.float(),
            )
        is_empty = lse.isinf()
        old_max, row_max = row_max, row_max.maximum(lse.masked_fill_(is_empty, -math.inf))
        rescale, weight = (old_max - row_max).exp(), (lse - row_max).exp()
        out.mul_(rescale).addcmul_(part.masked_fill_(is_empty, 0), weight)
        row_sum = row_sum * rescale + weight
    return [out, row_max] if row_sum is None else [out.div_(row_sum), row_max + row_sum.log()]


def store(
    call: hal.AttentionCall | hal.MLACall | hal.MLAPrefillCall,
    rows: marks.Rows,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    v_scale: float | torch.Tensor | None = None,
) -> None:
    """Write the results as the contract defines them. If there is an `lse`, any sinks are still to be applied."""
    heads, sinks = call.out.shape[1], getattr(call, "sinks", None)
    out, lse = out[:, :heads], None if lse is None else lse[:, :heads, 0]
    if sinks is not None and lse is not None:
        out = out * (lse - sinks.float()).sigmoid()[..., None]
    if isinstance(v_scale, torch.Tensor):  # with its own axes, torch does not round it to the dtype of `out`
        out.unflatten(1, (v_scale.numel(), -1)).mul_(v_scale.reshape(-1, 1, 1))
    elif v_scale is not None:
        out.mul_(v_scale)
    is_zero = rows.is_empty if rows.is_padding is None else _either(rows.is_empty, rows.is_padding)
    _fill(out, (is_zero, 0), (rows.is_broken, math.nan))
    if out.data_ptr() != call.out.data_ptr():
        call.out.copy_(out)
    if call.lse is None or lse is None:
        return
    _fill(lse, (rows.is_empty, -math.inf))
    lse = lse if sinks is None else lse.logaddexp(sinks.float())
    _fill(lse, (rows.is_padding, -math.inf), (rows.is_broken, math.nan))
    call.lse.copy_(lse)


def _either(one: torch.Tensor | None, other: torch.Tensor) -> torch.Tensor:
    return other if one is None else one | other


def _fill(result: torch.Tensor, *fills: tuple[torch.Tensor | None, float]) -> None:
    for rows, value in fills:
        if rows is not None:
            result.masked_fill_(rows.view(-1, *[1] * (result.ndim - 1)), value)
