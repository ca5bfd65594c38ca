"""The delta rule's prefill, in chunks that each lie within one sequence and end at its checkpoints.

With S the state before a chunk, `F[i]` the decay from there to token i, `E[j]` the decay from token j to the chunk's
end, and `D[i, j]` the decay from j to i, the updates u solve a unit triangular system:

    u[i] = beta[i] * (v[i] - S @ (k[i] * F[i]) - sum(k[i] @ (k[j] * D[i, j]) * u[j] for j < i))
    out[i] = S @ (q[i] * F[i]) + sum(q[i] @ (k[j] * D[i, j]) * u[j] for j <= i)

So the state after the chunk, `S * F[-1] + sum(outer(u[j], k[j] * E[j]))`, is `S @ A + B`, where neither A nor B depends
on S. All else is computed for many chunks at once, and the serial part takes two operators for each chunk.
"""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

import hal
from hal_reference.kda_tokens import activated, kda_head_ranges, kda_select_heads
from hal_reference.one_by_one import stateful_kernel
from hal_reference.state_pool import store_states

OPTIONS = ("dt_bias", "lower_bound", "grouped", "head_gate", "initial_indices", "checkpoints")
LONGEST_CHUNK = 64
STATE_COPIES, TOKEN_COPIES = 7, 14  # the tensors of a chunk's head that are live at once, of either size


class Chunks(NamedTuple):
    """The M chunks of C rows. The host does not know the lengths, so M is the most that there can be."""

    rows: torch.Tensor  # [M, C], with T where a chunk has no token
    is_first: torch.Tensor  # [M]: whether it is its sequence's first
    origins: torch.Tensor  # [M]: the slot that its sequence starts from, or 0 for zeros
    targets: torch.Tensor  # [M]: the slot that gets the state after it, or 0 for none


@stateful_kernel("chunked_kda", options=OPTIONS)
def chunked_kda(call: hal.ChunkedKDACall) -> None:
    _, heads, values, keys = call.state.shape
    # float64, where the device has it, keeps the products out of TF32.
    dtype = torch.float64 if call.device.type in ("cpu", "cuda") else torch.float32
    with torch.inference_mode(), torch.autocast(call.device.type, enabled=False):
        slots, widest = call.slots(), max(values, keys)
        size = min(LONGEST_CHUNK, 1 << (math.ceil(len(call.q) / slots.targets.numel()) - 1).bit_length())
        elements = STATE_COPIES * widest * keys + TOKEN_COPIES * size * max(widest, size)
        fitting = max(1, call.workspace_bytes // (elements * dtype.itemsize))
        groups = [*zip(*(part.split(max(1, fitting // heads)) for part in _chunks(call, slots, size)), strict=True)]
        out = call.out.new_zeros(len(call.out) + 1, heads, values)  # the last row takes what is to be discarded
        for own in kda_head_ranges(call, fitting):
            part = kda_select_heads(call, own)
            state = torch.zeros(part.state.shape[1:], dtype=dtype, device=call.device)
            for group in groups:
                state = _advance(part, out[:, own], state, Chunks(*group))
        call.out.copy_(out[:-1].masked_fill_(slots.broken_rows[:, None, None], math.nan))


def _chunks(call: hal.ChunkedKDACall, slots: hal.StateSlots, size: int) -> Chunks:
    """Cut each sequence into a segment for each state that it stores, and each segment into at least one chunk."""
    tokens, ends, targets = len(call.q), slots.offsets, slots.targets
    if ends.shape[1] > 1:
        order = (ends.float() if tokens < 2**24 else ends).argsort(dim=1, stable=True)  # Ascend sorts only floats
        ends, targets = ends.gather(1, order), targets.gather(1, order)
    starts = pad(ends[:, :-1], (1, 0))
    counts = ((ends - starts + size - 1) // size).clamp(min=1).masked_fill(targets == 0, 0).flatten()
    totals = counts.cumsum(0, dtype=torch.int32)
    numbers = torch.arange(len(counts) + (tokens - 1) // size, device=call.device)
    segments = hal.sequence_of_rows(totals, len(numbers)).clamp(max=len(counts) - 1)
    sequences, remaining = segments // ends.shape[1], totals[segments] - numbers
    offsets = starts.flatten()[segments] + (counts[segments] - remaining) * size
    positions = offsets[:, None] + torch.arange(size, device=call.device)
    is_token = positions < ends.flatten()[segments, None]
    rows = (slots.firsts[sequences, None] + positions).masked_fill(~is_token, tokens)
    return Chunks(
        rows, offsets == 0, slots.origins[sequences], targets.flatten()[segments].masked_fill(remaining != 1, 0)
    )


def _advance(call: hal.ChunkedKDACall, out: torch.Tensor, state: torch.Tensor, chunks: Chunks) -> torch.Tensor:
    """Run consecutive chunks, and return the state after them. `state [H, V, K]` is the one before them."""
    is_idle = (chunks.rows == len(call.q))[:, :, None, None]
    inputs = (x.masked_fill(is_idle, 0).transpose(1, 2).to(state.dtype) for x in activated(call, chunks.rows))
    q, k, v, g, beta = inputs  # [M, H, C, channels]
    solver, scores, from_start, to_end = _triangles(q, k, g.exp(), beta)
    reads, writes, last_keys = solver @ (k * from_start), solver @ v, k * to_end
    identity = torch.eye(k.shape[-1], dtype=k.dtype, device=k.device)
    transitions, increments = identity * from_start[:, :, -1:] - reads.mT @ last_keys, writes.mT @ last_keys
    initial = call.state[chunks.origins].to(state.dtype).masked_fill_((chunks.origins == 0)[:, None, None, None], 0)
    before, after = torch.empty_like(increments), torch.empty_like(increments)
    for n, is_first in enumerate(chunks.is_first):
        torch.where(is_first, initial[n], state, out=before[n])  # a weight of 0 would let a NaN into the next sequence
        state = torch.baddbmm(increments[n], before[n], transitions[n], out=after[n])
    results = (q * from_start) @ before.mT + scores @ (writes - reads @ before.mT)
    out[chunks.rows] = results.transpose(1, 2).to(out.dtype)
    store_states(call.state, after, chunks.targets)
    return state.clone()


def _triangles(q: torch.Tensor, k: torch.Tensor, decay: torch.Tensor, beta: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the inverse of the system times beta, the weights of the updates in the outputs, F and E.

    All four are built from blocks that double in size. For a token i in one block and j in the block before it,
    `D[i, j]` is i's decay from its block's start times j's decay to its block's end. Neither factor can overflow, as
    one of `F[i] / F[j]` would. Unlike a power series, the inverse does not cancel for repeated keys.
    """
    index = torch.arange(k.shape[2], device=k.device)
    inverse = torch.eye(len(index), dtype=k.dtype, device=k.device)
    scores, from_start, to_end = inverse * (q * k).sum(-1, keepdim=True), decay, torch.ones_like(decay)
    rows = torch.stack([q, beta * k])
    for size in (2**level for level in range(len(index).bit_length() - 1)):
        blocks = index // size
        joins = (blocks[:, None] > blocks) & (blocks[:, None] // 2 == blocks // 2)
        more_scores, system = ((rows * from_start) @ (k * to_end).mT).masked_fill_(~joins, 0)
        scores, inverse = scores + more_scores, inverse - inverse @ system @ inverse
        starts, ends = from_start.unflatten(2, (-1, 2, size)), to_end.unflatten(2, (-1, 2, size))
        ends[:, :, :, 0].mul_(starts[:, :, :, 1, -1:])
        starts[:, :, :, 1].mul_(starts[:, :, :, 0, -1:].clone())
    return inverse * beta.mT, scores, from_start, to_end
