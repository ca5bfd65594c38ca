"""The sequences and slots of the operations that keep a state for each sequence: the delta rule and the convolution."""

import math
from typing import Any, NamedTuple

import torch

from hal.errors import InvalidInput
from hal.ops.declare import Options
from hal.rows import sequence_of_rows
from hal.validation import INDICES, check_shape, check_tensor, integer, reject

DECODE_OPTIONS: Options = {
    "cu_seqlens": lambda call: call.cu_seqlens is not None and "cu_seqlens",
    "num_accepted_tokens": lambda call: call.num_accepted_tokens is not None and "num_accepted_tokens",
}
PREFILL_OPTIONS: Options = {
    "initial_indices": lambda call: call.initial_indices is not None and "initial_indices",
    "checkpoints": lambda call: call.checkpoint_offsets is not None and "checkpoints",
}


class StateSlots(NamedTuple):
    """What each sequence of a call reads and stores, after the rules for padding and broken bounds. All on the device.

    A sequence that is empty, is padding or breaks a bound has a length of 0 and only null slots.
    """

    firsts: torch.Tensor  # int64 [N]: the row of its first token
    lengths: torch.Tensor  # int64 [N]: how many of its tokens are computed
    origins: torch.Tensor  # int64 [N]: the slot that it starts from, or 0 for zeros
    offsets: torch.Tensor  # int64 [N, 1 + C]: after how many tokens it stores a state. Column 0 is `lengths`
    targets: torch.Tensor  # int64 [N, 1 + C]: the slots that those states go to, or 0 for none
    owners: torch.Tensor  # int64 [T]: each row's sequence, or the last one for the rows after it
    broken_rows: torch.Tensor  # bool [T]: the rows of `out` that the contract marks with NaN


def updates(call: object) -> tuple[str, ...]:
    return ("state",)


def bounds_of(call: Any) -> torch.Tensor:
    """Return `cu_seqlens` as int64, or one token for each sequence without it."""
    if call.cu_seqlens is None:
        return torch.arange(len(call.out) + 1, device=call.device)
    bounds: torch.Tensor = call.cu_seqlens.long()
    return bounds


def sorted_bounds(call: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the bounds, sorted and clamped to T, and whether each sequence is in order. Such a one keeps its range."""
    tokens = len(call.out)
    bounds = bounds_of(call).clamp(-1, tokens + 1)
    # Ascend sorts only floats on its AI cores, and has no running maximum there.
    values, order = (bounds.float() if tokens < 2**24 else bounds).sort(stable=True)
    # The sum is 0 where the entries so far are the smallest. One that also stays in its place is in order.
    moves = order - torch.arange(len(order), device=call.device)
    is_sound = (moves.cumsum(0, dtype=torch.int32) == 0) & (moves == 0) & (bounds.clamp(0, tokens) == bounds)
    is_sound[:1] &= bounds[:1] == 0
    return values.long().clamp(0, tokens), is_sound[:-1] & is_sound[1:]


def resolve(
    call: Any, origins: torch.Tensor, offsets: torch.Tensor, targets: torch.Tensor, most: int | None = None
) -> StateSlots:
    """Apply the rules to the slots that the arguments name. Tokens beyond the `most` of a sequence are broken rows."""
    tokens, lengths, is_live = len(call.out), offsets[:, 0], targets[:, 0] > 0
    rows = torch.arange(tokens, device=call.device)
    is_outside = origins.maximum(targets.amax(1)) >= len(call.state)
    if call.cu_seqlens is None:
        firsts, owners, runs, broken = rows, rows, is_live & ~is_outside, is_live & is_outside
    elif not len(origins):
        firsts, owners, runs, broken = lengths, rows * 0, is_live, (call.cu_seqlens != 0).expand(tokens)
    else:
        bounds, in_order = sorted_bounds(call)
        firsts, runs, owners = bounds[:-1], in_order & is_live & ~is_outside, sequence_of_rows(bounds[1:], tokens)
        is_token, owners = owners < len(origins), owners.clamp(max=len(origins) - 1)
        is_lost = is_outside[owners] if most is None else is_outside[owners] | (rows - firsts[owners] >= most)
        broken = ~in_order[owners] | (is_token & is_live[owners] & is_lost)
    offsets, targets = (x.masked_fill(~runs[:, None], 0) for x in (offsets.clamp(0, most), targets))
    return StateSlots(firsts, offsets[:, 0], origins.masked_fill(~runs, 0), offsets, targets, owners, broken)


def prefill_slots(call: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the `origins`, `offsets` and `targets` that a prefill names, with 0 for each slot that it does not use."""
    offsets, targets = bounds_of(call).diff()[:, None], call.state_indices.long()[:, None]
    is_idle = (offsets <= 0) | (targets <= 0)
    origins = torch.zeros_like(targets) if call.initial_indices is None else call.initial_indices.long()[:, None]
    if call.checkpoint_offsets is not None:
        more = call.checkpoint_offsets.long()
        slots = call.checkpoint_indices.long().masked_fill((more < 1) | (more > offsets), 0)
        offsets, targets = torch.cat([offsets, more.masked_fill(slots <= 0, 0)], 1), torch.cat([targets, slots], 1)
    origins, targets = (slots.clamp(min=0).masked_fill(is_idle, 0) for slots in (origins, targets))
    return origins[:, 0], offsets, targets


def prefill_slots_used(call: Any) -> torch.Tensor:
    origins, _, targets = prefill_slots(call)
    return targets if call.initial_indices is None else torch.cat([targets, origins[:, None]], 1)


def check_bounds(call: Any) -> None:
    """Check the values of `cu_seqlens`. This syncs."""
    starts, tokens = bounds_of(call), len(call.out)
    lengths = starts.diff()
    reject("cu_seqlens", starts[:1], starts[:1] != 0, "0")
    reject("cu_seqlens", starts, starts > tokens, f"at most {tokens}, the number of tokens")
    reject("the length", lengths, lengths < 0, "at least 0", "sequence")


def check_in_pool(name: str, slots: torch.Tensor, state: torch.Tensor) -> None:
    """Check that the slots `[N, n]` exist or are null. This syncs."""
    if slots.numel():
        largest = slots.amax(1)
        outside = (largest > 0) & (largest >= len(state))
        reject(name, largest, outside, f"below {len(state)}, the state's size", "sequence")


def check_unshared(used: torch.Tensor) -> None:
    """Check that no two sequences of a decode have the same slot among the `used [N, Q]`. This syncs."""
    ordered, order = used.flatten().sort(stable=True)
    sequences = order // used.shape[1]
    if (shared := (ordered[1:] > 0) & (ordered.diff() == 0) & (sequences.diff() != 0)).any():
        at = int(shared.nonzero()[0])
        one, other = sequences[at : at + 2].tolist()
        raise InvalidInput(f"state_indices of sequences {one} and {other} must differ, got {int(ordered[at])} twice")


def check_prefill_values(call: Any) -> None:
    """Implement `Record.check_values` for a prefill."""
    check_bounds(call)
    origins, _, targets = (part.cpu() for part in prefill_slots(call))
    check_in_pool("state_indices", targets[:, :1], call.state)
    check_in_pool("initial_indices", origins[:, None], call.state)
    check_in_pool("checkpoint_indices", targets[:, 1:], call.state)
    writers: dict[int, int] = {}
    for sequence, slots in enumerate(targets.tolist()):
        for slot in filter(None, slots):
            if slot in writers:
                by = f"by sequence {writers[slot]} and again by sequence {sequence}"
                raise InvalidInput(f"state_indices and checkpoint_indices must be distinct, got slot {slot} {by}")
            writers[slot] = sequence
    for sequence, slot in enumerate(origins.tolist()):
        if writers.get(slot, sequence) != sequence:
            raise InvalidInput(
                f"initial_indices of sequence {sequence} must be a slot that no other sequence writes, "
                f"got {slot}, which sequence {writers[slot]} does"
            )


def check_indices(name: str, indices: torch.Tensor | None, device: torch.device, *axes: int | str) -> None:
    check_tensor(name, indices, INDICES, device)
    assert indices is not None
    check_shape(name, indices, *axes)


def count_sequences(cu_seqlens: torch.Tensor, device: torch.device) -> int:
    """Check the form of `cu_seqlens`, and return N."""
    check_indices("cu_seqlens", cu_seqlens, device, "N + 1")
    return integer("the length of cu_seqlens", cu_seqlens.shape[0], 1) - 1


def check_prefill_indices(
    device: torch.device,
    cu_seqlens: torch.Tensor,
    state_indices: torch.Tensor,
    initial_indices: torch.Tensor | None,
    checkpoint_offsets: torch.Tensor | None,
    checkpoint_indices: torch.Tensor | None,
) -> None:
    count = count_sequences(cu_seqlens, device)
    check_indices("state_indices", state_indices, device, count)
    if initial_indices is not None:
        check_indices("initial_indices", initial_indices, device, count)
    if (checkpoint_offsets is None) != (checkpoint_indices is None):
        raise InvalidInput("checkpoint_offsets and checkpoint_indices must be given together, got only one")
    if checkpoint_offsets is not None:
        check_tensor("checkpoint_offsets", checkpoint_offsets, INDICES, device)
        check_shape("checkpoint_offsets", checkpoint_offsets, count, *["C"] * (checkpoint_offsets.ndim != 1))
        check_indices("checkpoint_indices", checkpoint_indices, device, *checkpoint_offsets.shape)


def as_columns(indices: torch.Tensor | None) -> Any:
    """Return `[N]` as `[N, 1]`, and anything else as it is."""
    return indices[:, None] if indices is not None and indices.ndim == 1 else indices


def is_empty(call: Any) -> bool:
    return not (len(call.out) and len(call.state_indices) and len(call.state))


def fill_empty(out: torch.Tensor, broken_rows: torch.Tensor) -> None:
    with torch.inference_mode():
        out.zero_().masked_fill_(broken_rows.view(-1, *[1] * (out.ndim - 1)), math.nan)
