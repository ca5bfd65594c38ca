"""Pooling tokens into entries, as a gather of each entry's tokens and a softmax over them.

The host does not know which rows complete an entry. But sequence b completes at most `q_len // ratio + 1`, so
`T // ratio + B` places hold all entries, and the device assigns them. They are taken as many at a time as fit the
workspace, and if need be only some of their channels.
"""

import math
from typing import NamedTuple

import torch

import hal
from hal_reference.declaring import kernel
from hal_reference.tiles import kv_bases_and_lengths, look_up

BYTES_PER_ELEMENT = 48  # of a gathered token: kv and gates from both sources, in fp32, and the softmax's copies
BYTES_PER_TOKEN = 128  # its position, its row and its slot


class Entries(NamedTuple):
    """The entries that a step completes. Each field is int64 `[entries, 1]`."""

    row: torch.Tensor  # of `out`. It is T for a spare place
    position: torch.Tensor  # of the last token. It is -1 for a spare place
    first_new: torch.Tensor  # the position of its sequence's first token in `kv`
    kv_base: torch.Tensor  # its sequence's row of the table, or first token of a history that is not paged


@kernel("compress_kv", options=["unpaged", "table_rows", "bias", "overlap"])
def compress_kv(call: hal.CompressKVCall) -> None:
    with torch.inference_mode():
        (tokens, size), pooled = call.out.shape, call.ratio * (1 + call.overlap)
        budget = call.workspace_bytes // 2 // pooled
        channels = min(size, max(1, budget // BYTES_PER_ELEMENT))
        height = max(1, budget // (channels * BYTES_PER_ELEMENT + BYTES_PER_TOKEN))
        height = 1 if call.batch_invariant else height  # torch orders a sum by the shapes of its operands
        out = call.out.new_zeros(tokens + 1, size)  # an extra row takes the results of the spare places
        for fields in zip(*(field.split(height) for field in _find_entries(call)), strict=True):
            entries = Entries(*fields)
            for first in range(0, size, channels):
                own = slice(first, first + channels)
                out[:, own][entries.row[:, 0]] = _pool(call, entries, own).to(out.dtype)
        call.out.copy_(out[:tokens].masked_fill_(call.batch.broken_rows(tokens, call.history)[:, None], math.nan))


def _find_entries(call: hal.CompressKVCall) -> Entries:
    batch, tokens, ratio = call.batch, len(call.kv), call.ratio
    starts = batch.query_starts(tokens)
    kv_bases, lengths = kv_bases_and_lengths(batch, tokens, call.history)
    first_new = lengths - starts.diff().clamp(min=0)
    counts = lengths // ratio - first_new.clamp(min=0) // ratio
    ends = counts.cumsum(0, dtype=torch.int32)  # Ascend would scan int64 on its slow AI CPU
    places = min(tokens, tokens // ratio + len(batch))
    sequence = hal.sequence_of_rows(ends, places)
    is_spare, sequence = sequence >= len(batch), sequence.clamp(max=len(batch) - 1)
    later_entries = ends[sequence] - 1 - torch.arange(places, device=call.device)
    position = (lengths[sequence] // ratio - later_entries) * ratio - 1
    row = (starts[sequence] + position - first_new[sequence]).masked_fill(is_spare, tokens)
    fields = row, position.masked_fill(is_spare, -1), first_new[sequence], kv_bases[sequence]
    return Entries(*(field[:, None] for field in fields))


def _pool(call: hal.CompressKVCall, entries: Entries, own: slice) -> torch.Tensor:
    """Return those channels of the entries, in fp32."""
    size = call.out.shape[1]
    groups = [_read_group(call, entries, 0, slice(-size, None), own)]
    if call.overlap:
        groups.append(_read_group(call, entries, call.ratio, slice(size), own))
    values, logits = (torch.cat(parts, 1) for parts in zip(*groups, strict=True))
    return logits.softmax(1).mul_(values).sum(1)


def _read_group(
    call: hal.CompressKVCall, entries: Entries, back: int, half: slice, own: slice
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the values and logits, `[entries, ratio, channels]`, of the group that ends `back` tokens before each.

    A token before the sequence's start has a logit of -inf, and one in a missing page a value of NaN.
    """
    distance = torch.arange(1 - call.ratio - back, 1 - back, device=call.device)
    positions, rows = entries.position + distance, (entries.row + distance).clamp(0, len(call.kv) - 1)
    is_absent = positions < 0
    is_old = (positions < entries.first_new) & ~is_absent
    slots, missing = look_up(call.batch, call.history, entries.kv_base, positions.masked_fill(~is_old, 0), ~is_old)

    def read(new: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
        old = slots.gather(stored[:, :, 0, half][..., own])
        return old.where(is_old[..., None], new[:, half][:, own][rows]).float()

    old_kv, old_gates = call.history.paged()
    values, logits = read(call.kv, old_kv), read(call.gates, old_gates)
    if call.bias is not None:
        logits += call.bias[:, half][:, own]
    values.masked_fill_(is_absent[..., None], 0).masked_fill_(missing[..., None], math.nan)
    return values, logits.masked_fill_(is_absent[..., None], -math.inf)
