"""`decode` with a soft cap, which none of CANN's attention kernels takes, in a few large torch operators.

Unlike `vanilla` it knows the lengths on the host. So it gathers whole pages, and needs no online softmax: a step takes
all the keys of as many sequences as fit the workspace.
"""

import math
from collections.abc import Iterator

import torch

import hal
from hal_npu import fused, host, marks, uploads
from hal_npu.declaring import aclnn, needs_contiguous, needs_half, parts_of


def _declines(call: hal.AttentionCall) -> Iterator[str]:
    if call.softcap is None:
        yield "needs a softcap"
        return
    yield from needs_half(call.q)
    yield from needs_contiguous(**parts_of(call.cache))
    if call.batch.q_starts is not None:
        yield "needs a batch without q_starts"
    pages = marks.width_in_window(call, call.window, call.batch.most_keys(call.cache))
    if (needed := _sequence_bytes(call, pages)) > call.workspace_bytes:
        yield f"needs a workspace of {needed} bytes, or a smaller max_kv_len, got {call.workspace_bytes}"


def _sequence_bytes(call: hal.AttentionCall, pages: int) -> int:
    cache, queries = call.cache, len(call.q) // max(len(call.batch), 1)
    copies = 6 * cache.kv_heads * max(cache.k.shape[-1], cache.v.shape[-1])  # of a key or a value, in 16 and 32 bits
    scores = queries * (12 * call.q.shape[1] + 8)
    return 2 * pages * cache.page_size * (copies + scores)  # half is left for the allocator and CANN's own buffers


@aclnn(
    "decode",
    name="capped",
    options=["softcap", "window", "table_rows", "sinks", "lse"],
    declines=_declines,
    needs_host_lengths=True,
)
def capped_decode(call: hal.AttentionCall) -> None:
    cache, sequences = call.cache, len(call.batch)
    pages = marks.width_in_window(call, call.window, marks.longest(call))
    table, rows = marks.against_host(call, call.window)
    table = table[:, :pages].clamp(0, cache.pages - 1)  # the entries past a sequence's keys are gathered too
    positions, firsts, lasts = uploads.upload(call, _visible, call.window, cache.page_size, pages)
    # [sequences, kv_heads, queries, group, D]
    q = _by_head(call.q.unflatten(1, (cache.kv_heads, -1)).unflatten(0, (sequences, -1))).mul_(call.scale)
    out = q.new_empty(*q.shape[:-1], call.out.shape[2])
    lse = None if call.lse is None and call.sinks is None else q.new_empty(*q.shape[:-1], 1)
    step = max(1, call.workspace_bytes // _sequence_bytes(call, pages))
    for first in range(0, sequences, step):
        own = slice(first, first + step)
        hidden = positions.clamp(firsts[own], lasts[own]) != positions
        _attend(call, q[own], table[own], hidden, out[own], None if lse is None else lse[own])
    fused.store(call, rows, _by_token(out), None if lse is None else _by_token(lse))


def _visible(lengths: host.Lengths, window: int | None, page_size: int, pages: int) -> list[torch.Tensor]:
    """Return the positions in the gathered pages, and the first and last that each query sees, `[B, queries, 1]`."""
    keys = torch.tensor(lengths.keys) - marks.first_pages(lengths, window, page_size) * page_size
    lasts = keys[:, None, None] + torch.arange(-lengths.q_lens[0], 0)[:, None]
    firsts = torch.zeros_like(lasts) if window is None else (lasts - window + 1).clamp(min=0)
    return [part.int() for part in (torch.arange(pages * page_size), firsts, lasts)]


def _attend(
    call: hal.AttentionCall,
    q: torch.Tensor,
    table: torch.Tensor,
    hidden: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> None:
    """Run one step. `hidden` is `[sequences, queries, keys]`. A row that sees no key gets NaN."""
    assert call.softcap is not None

    def gather(stored: torch.Tensor) -> torch.Tensor:
        return _by_head(stored.index_select(0, table.flatten()).view(len(table), -1, *stored.shape[2:]))

    scores = q.new_empty(*q.shape[:-1], hidden.shape[2])
    _multiply(q, gather(call.cache.k).mT, scores)
    scores.div_(call.softcap).tanh_().mul_(call.softcap).masked_fill_(hidden[:, None, :, None], -math.inf)
    if lse is not None:
        torch.logsumexp(scores, -1, keepdim=True, out=lse)
    is_unused = hidden if hidden.shape[1] == 1 else hidden.all(1, keepdim=True)  # it may hold NaN
    _multiply(scores.softmax(-1), gather(call.cache.v).masked_fill_(is_unused[..., None], 0), out)


def _multiply(rows: torch.Tensor, matrices: torch.Tensor, out: torch.Tensor) -> None:
    """Take one product for each sequence and KV head. With `out`, autocast leaves it in fp32."""
    rows, out = (part.flatten(2, 3).flatten(0, 1) for part in (rows, out))
    torch.bmm(rows, matrices.flatten(0, 1), out=out)


def _by_head(part: torch.Tensor) -> torch.Tensor:
    """Copy `[sequences, tokens, kv_heads, ...]` to fp32 with the heads first. A product in 16 bits would be rounded."""
    swapped = part.transpose(1, 2)
    return swapped.new_empty(swapped.shape, dtype=torch.float32).copy_(swapped)


def _by_token(result: torch.Tensor) -> torch.Tensor:
    return result.transpose(1, 2).flatten(2, 3).flatten(0, 1)
