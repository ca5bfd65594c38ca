"""KDA in its chunked form, for sequences that have more tokens than `state_indices` has columns.

The host does not know their lengths, and a loop over the most there could be would take T steps. So the packed token
axis is cut into chunks, whatever sequences they hold. With S a sequence's state before a chunk, `F[i]` the decay from
there to token i, and `D[i, j]` the decay from token j to token i, the updates u solve a unit triangular system:

    u[i] = beta[i] * (v[i] - S @ (k[i] * F[i]) - sum(k[i] @ (k[j] * D[i, j]) * u[j] for j < i))
    out[i] = S @ (q[i] * F[i]) + sum(q[i] @ (k[j] * D[i, j]) * u[j] for j <= i)

Tokens are masked with `where`, and never by a weight of 0, so that a NaN stays in its own sequence.
"""

from typing import NamedTuple

import torch

import hal
from hal_reference.kda_tokens import activated

LONGEST_CHUNK = 64
PAIR_BYTES = 12  # for a channel of a pair of tokens: its decay, and a copy in float64
STATE_BYTES = 32  # for an element of a sequence's state or tokens: the copies before and after a product


class Layout(NamedTuple):
    """Which sequence each row of each chunk of C rows belongs to. A chunk advances at most L sequences."""

    rows: torch.Tensor  # [chunks, C], with T for a row that is left alone
    sequences: torch.Tensor  # [chunks, L]. Spare entries repeat a sequence, and store the same state again
    sequence_of_row: torch.Tensor  # [chunks, C]
    owns: torch.Tensor  # [chunks, L, C]: whether a row is a token of that sequence
    sees: torch.Tensor  # [chunks, C, C]: whether row j is row i, or an earlier token of its sequence


class Terms(NamedTuple):
    """The terms that do not depend on the states, and so are computed for many chunks at once."""

    decayed_kq: torch.Tensor  # [chunks, H, 2 C, K]: k * F, and then q * F
    v: torch.Tensor  # [chunks, H, C, V]
    solver: torch.Tensor  # [chunks, H, C, C]: the inverse of the triangular system, times beta
    scores: torch.Tensor  # [chunks, H, C, C]: the weights of the updates in the outputs
    last_keys: torch.Tensor  # [chunks, H, C, K]: k, decayed to its sequence's last token in the chunk
    decays: torch.Tensor  # [chunks, L, H, 1, K]: the decay over all of a sequence's tokens in the chunk


def may_need_chunks(call: hal.RecurrentKDACall) -> bool:
    """Return whether the shapes allow a sequence with more tokens than `state_indices` has columns."""
    return call.cu_seqlens is not None and len(call.q) > call.state_indices.shape[1]


def advance_in_chunks(
    call: hal.RecurrentKDACall, out: torch.Tensor, states: torch.Tensor, firsts: torch.Tensor, ends: torch.Tensor
) -> None:
    """Advance the fp32 `states [N, H, V, K]` over the tokens `[firsts, ends)` in place, and write their rows of `out`.

    A range must be empty unless its sequence has more tokens than `state_indices` has columns. `out` has T + 1 rows:
    the last one takes the writes that are to be discarded.
    """
    if call.device.type == "cpu" and not (firsts < ends).any():
        return
    size, at_once = _sizes(call, len(states))
    rows = torch.arange(-(-len(call.q) // size) * size, device=call.device).view(-1, size)
    for layout in zip(*(part.split(at_once) for part in _layout(call, rows, firsts, ends)), strict=True):
        terms = _terms(call, Layout(*layout))
        for chunk in range(len(terms.v)):
            _advance(out, states, Layout(*(part[chunk] for part in layout)), Terms(*(part[chunk] for part in terms)))


def _max_sequences(call: hal.RecurrentKDACall, size: int, sequences: int) -> int:
    """Return how many sequences with more tokens than columns of `state_indices` can overlap `size` rows."""
    return min(sequences, 2 + (size - 2) // (call.state_indices.shape[1] + 1))


def _sizes(call: hal.RecurrentKDACall, sequences: int) -> tuple[int, int]:
    """Return the chunk size, and how many chunks fit half the workspace. The caller's states take the other half."""
    _, heads, values, keys = call.state.shape
    size, room = min(LONGEST_CHUNK, 1 << (len(call.q) - 1).bit_length()), call.workspace_bytes // (2 * heads)
    while True:
        state_bytes = STATE_BYTES * _max_sequences(call, size, sequences) * (values * keys + size * (values + keys))
        fitting = room // (PAIR_BYTES * size * (size + 8) * max(keys, values))
        if (fitting > 0 and state_bytes <= room) or size == 1:
            return size, max(1, fitting)
        size //= 2


def _layout(call: hal.RecurrentKDACall, rows: torch.Tensor, firsts: torch.Tensor, ends: torch.Tensor) -> Layout:
    count, tokens, size = len(firsts), len(call.q), rows.shape[1]
    numbers = torch.arange(count, device=call.device)
    totals = (firsts < ends).cumsum(0, dtype=torch.int32)
    running = hal.sequence_of_rows(totals, count).clamp(max=count - 1)  # sequences with tokens first
    running_ends = ends[running].masked_fill(numbers >= totals[-1:], tokens)
    ranks = hal.sequence_of_rows(running_ends, rows.numel()).view_as(rows).clamp(max=count - 1)
    owners, width = running[ranks], _max_sequences(call, size, count)
    is_token = (rows >= firsts[owners]) & (rows < ends[owners])
    sequences = running[(ranks[:, :1] + numbers[:width]).clamp(max=count - 1)]
    owns = (sequences[:, :, None] == owners[:, None]) & is_token[:, None]
    sees = (owners[:, :, None] == owners[:, None]) & (rows[:, :, None] >= rows[:, None])
    sees &= is_token[:, :, None] & is_token[:, None]
    return Layout(
        rows.masked_fill(~is_token, tokens), sequences, (ranks - ranks[:, :1]).clamp(max=width - 1), owns, sees
    )


def _terms(call: hal.RecurrentKDACall, layout: Layout) -> Terms:
    q, k, v, g, beta = (x.transpose(1, 2) for x in activated(call, layout.rows))
    sees = layout.sees[:, None]
    follows = sees & (layout.rows[:, None, :, None] != layout.rows[:, None, None])
    from_start = g[:, :, None].where(sees[..., None], 0).sum(3).exp()
    # Each pair has its own sum of gates, as the difference of two running sums would cancel.
    decayed_keys = g[:, :, :, None].where(follows[..., None], 0).cumsum(2).exp_().mul_(k[:, :, None])
    overlaps, scores = _product(decayed_keys, torch.stack([k, q], -1)).unbind(-1)
    # A NaN that is dropped here still reaches its own sequence, by `decayed_kq` or by beta.
    system = beta * overlaps
    solver = _inverse(system.where(follows & system.isfinite(), 0)) * beta.mT
    decays = g[:, None].where(layout.owns[:, :, None, :, None], 0).sum(3, keepdim=True).exp()
    decayed_kq = torch.cat([k * from_start, q * from_start], 2)
    return Terms(decayed_kq, v, solver, scores, decayed_keys[:, :, -1].clone(), decays)


def _inverse(lower: torch.Tensor) -> torch.Tensor:
    """Invert `I + lower`, by diagonal blocks that double in size. A power series would cancel for repeated keys."""
    index = torch.arange(lower.shape[-1], device=lower.device)
    inverse = (index[:, None] == index).float().expand_as(lower)
    for level in range(len(index).bit_length() - 1):
        blocks = index // 2**level
        joins = (blocks[:, None] > blocks) & (blocks[:, None] // 2 == blocks // 2)
        inverse = inverse - _product(_product(inverse, lower.where(joins, 0)), inverse)
    return inverse


def _advance(out: torch.Tensor, states: torch.Tensor, layout: Layout, terms: Terms) -> None:
    """Run one chunk. `layout` and `terms` lack their first axis."""
    before = states[layout.sequences]
    reads = _product(terms.decayed_kq, before.mT).unflatten(
        2, (2, -1)
    )  # every row reads every state, and keeps its own
    by_k, by_q = reads.gather(0, layout.sequence_of_row[:, None].expand_as(reads[:1]))[0].unbind(1)
    updates = _mix(terms.solver, terms.v - by_k, layout.sees)
    out[layout.rows] = (by_q + _mix(terms.scores, updates, layout.sees)).transpose(0, 1).to(out.dtype)
    owns = layout.owns[:, None, :, None]
    increment = _product(updates.where(owns, 0).mT, terms.last_keys.where(owns, 0))
    states[layout.sequences] = increment.addcmul_(before, terms.decays)


def _mix(weights: torch.Tensor, values: torch.Tensor, sees: torch.Tensor) -> torch.Tensor:
    """Return `weights @ values`, summed over only the rows that each row sees."""
    return (weights[..., None] * values[:, None]).masked_fill_(~sees[..., None], 0).sum(2)


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return `a @ b` in at least fp32 precision. float64, where the device has it, keeps the product out of TF32."""
    dtype = torch.float64 if a.device.type in ("cpu", "cuda") else torch.float32
    with torch.autocast(a.device.type, enabled=False):
        return (a.to(dtype) @ b.to(dtype)).float()
