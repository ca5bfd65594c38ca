"""The fused kernels on a cache that is not paged.

They take keys that lie end to end, as running totals. So the queries are put in the order of their keys, and the gap
before each sequence becomes one more, without queries. Sequences without keys come last, and begin at the cache's end.
"""

import functools
from typing import NamedTuple

import torch
from torch.nn.functional import pad

import hal
from hal_npu import fused, platform, sequences
from hal_npu.declaring import KEYS_APART

SMALLEST_NORMAL = 1 << 23  # the bits of that fp32 number


def attend(
    call: hal.AttentionCall | hal.MLACall,
    queries: dict[str, torch.Tensor],
    keys: dict[str, torch.Tensor],
    kv_heads: int,
    window: int | None = None,
    is_head_major: bool = False,
) -> list[torch.Tensor]:
    """`queries` and `keys` are those arguments of the kernel. Returns its results."""
    q, size = queries["query"], call.cache.pages
    order = in_order(sequences.on_device(call.batch, call.cache, len(q), size), size)
    arguments = fused.settings(q, kv_heads, call.scale, call.causal, window) | keys
    arguments |= {name: order.sort(part) for name, part in queries.items()}
    if is_head_major:
        arguments |= {"input_layout": "NTD_TND", "query": arguments["query"].transpose(0, 1).contiguous()}
    results = fused.new_results(q, call.out.shape[2])
    lengths = functools.partial(lists, size, len(q), window, fixed=platform.is_capturing())
    fused.submit(call.batch, lengths, **arguments, out=results)
    return [result[order.places] for result in results]


def lists(size: int, tokens: int, window: int | None, batch: hal.Batch, fixed: bool = False) -> dict[str, list[int]]:
    """From the host's. Keys behind the window join the gap. A graph needs a `fixed` count, so empty ones too."""
    q_lens, kv_lens = sequences.host_lengths(batch, size, tokens, size)
    starts = (start if keys else size for start, keys in zip(batch.host_kv_starts or (), kv_lens, strict=True))
    spans = [*zip(starts, q_lens, kv_lens, strict=True), (size, tokens - sum(q_lens), 0)]
    lengths, end = [], 0
    for start, queries, keys in sorted(spans, key=lambda span: span[0]):
        if start < end:
            raise hal.Unsupported(f"kernel aclnn on npu {KEYS_APART}: use kernel='vanilla'")
        behind = sequences.behind_window(queries, keys, window)
        lengths += [(0, start + behind - end), (queries, keys - behind)]
        end = start + keys
    return fused.packed_lists(lengths if fixed else filter(any, lengths))


class Order(NamedTuple):
    """The same on the device."""

    places: torch.Tensor  # where each token goes
    q_ends: torch.Tensor  # int32 running totals
    kv_ends: torch.Tensor

    def sort(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.new_empty(rows.shape).index_copy_(0, self.places, rows)


def in_order(layout: sequences.OnDevice, size: int) -> Order:
    tokens, q_lens = len(layout.owners), pad(layout.q_ends, (1, 0)).diff()
    starts = layout.homes.masked_fill(layout.kv_lens == 0, size).int()
    # Integers would be sorted on the slow AI CPU. As the bits of positive floats, they keep their order.
    order = (starts + SMALLEST_NORMAL).view(torch.float32).sort(stable=True).indices
    q_ends = q_lens[order].cumsum(0)
    moves = torch.empty_like(q_ends).index_copy_(0, order, q_ends) - layout.q_ends
    places = (torch.arange(tokens, device=starts.device) + moves[layout.owners]).clamp(0, tokens - 1)

    def with_gaps(firsts: torch.Tensor, ends: torch.Tensor, total: int) -> torch.Tensor:
        return pad(torch.stack([firsts, ends], 1).flatten().int(), (0, 1), value=total)

    q_totals = with_gaps(q_ends - q_lens[order], q_ends, tokens)
    return Order(places, q_totals, with_gaps(starts[order], (starts + layout.kv_lens)[order], size))
