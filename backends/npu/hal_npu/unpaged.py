"""The fused kernels on a cache that is not paged.

They take keys that lie end to end, as running totals. So the queries are put in the order of their keys, and the gap
before each sequence becomes a dummy sequence without queries. Sequences without keys come last, at the cache's end.
"""

import functools
import itertools
from typing import NamedTuple

import torch

import hal
from hal_npu import fused, host, platform, uploads
from hal_npu.declaring import NEEDS_DISJOINT_KEYS


def attend(
    call: hal.AttentionCall | hal.MLACall,
    queries: dict[str, torch.Tensor],
    keys: dict[str, torch.Tensor],
    kv_heads: int,
    window: int | None = None,
    is_head_major: bool = False,
) -> fused.Results:
    """Run the fused attention, and return its output and LSE. `queries` and `keys` are its keyword arguments."""
    q, order = queries["query"], in_order(call)
    arguments, results = fused.prepare(call, q, kv_heads, window)
    arguments |= keys | {name: order.sort(part) for name, part in queries.items()}
    if is_head_major:
        arguments |= {"input_layout": "NTD_TND", "query": arguments["query"].transpose(0, 1).contiguous()}
    lists = functools.partial(_lists, call.cache.pages, window, platform.is_capturing())
    fused.submit(call, lists, **arguments, out=results)
    out, lse = fused.finished(call, arguments, results)
    return order.unsort(out), None if lse is None else order.unsort(lse)


def _sequences_in_order(lengths: host.Lengths, size: int) -> list[tuple[int, int]]:
    """Return each sequence's first key and its number, sorted."""
    starts = (start if keys else size for start, keys in zip(lengths.kv_starts, lengths.keys, strict=True))
    return sorted(zip(starts, itertools.count()))


def _lists(size: int, window: int | None, fixed: bool, lengths: host.Lengths) -> dict[str, list[int]]:
    """Return the length arguments. Keys before the window count as a part of the gap.

    A graph needs a `fixed` number of sequences, so it keeps the empty ones too.
    """
    spans, end, skipped = [], 0, lengths.keys_before_window(window)
    for start, sequence in _sequences_in_order(lengths, size):
        if start < end:
            raise hal.Unsupported(f"kernel aclnn on npu {NEEDS_DISJOINT_KEYS}: use kernel='vanilla'")
        queries, keys, unseen = lengths.q_lens[sequence], lengths.keys[sequence], skipped[sequence]
        spans += [(0, start + unseen - end), (queries, keys - unseen)]
        end = start + keys
    spans += [(0, size - end), (lengths.padding, 0)]
    return fused.packed_lists(spans if fixed else filter(any, spans))


class Order(NamedTuple):
    """The permutation that sorts query rows by their keys' place. The host computes it, to agree with its lengths."""

    sources: torch.Tensor  # for each sorted row, the row that it comes from
    places: torch.Tensor  # for each row, the sorted row that it goes to

    def sort(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.index_select(0, self.sources).contiguous()

    def unsort(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.index_select(0, self.places)


def in_order(call: host.Call) -> Order:
    return Order(*uploads.upload(call, _order, call.cache.pages))


def _order(lengths: host.Lengths, size: int) -> list[torch.Tensor]:
    rows = torch.arange(lengths.tokens, dtype=torch.int32).split([*lengths.q_lens, lengths.padding])
    sources = torch.cat([*(rows[sequence] for _, sequence in _sequences_in_order(lengths, size)), rows[-1]])
    return [sources, sources.argsort().int()]


def totals(lengths: host.Lengths, size: int) -> list[torch.Tensor]:
    """Return the running totals of queries and of keys as int32, for a kernel that reads them on the device."""
    return [torch.tensor(values, dtype=torch.int32) for values in _lists(size, None, True, lengths).values()]
