"""`recurrent_kda`, the decode step of Kimi delta attention. `hal.hookspecs.recurrent_kda` has the contract."""

import math
from typing import NamedTuple

import torch

from hal.errors import InvalidInput
from hal.ops.declare import Context, Options, operation, options_of
from hal.rows import sequence_of_rows
from hal.validation import (
    FLOATS,
    INDICES,
    check_outputs,
    check_shape,
    check_tensor,
    check_writable,
    integer,
    real,
    reject,
)


class RecurrentKDACall(NamedTuple):
    """A validated call. No tensor has a leading axis of 1. Read its fields by name, as later versions add more."""

    q: torch.Tensor  # [T, H, K]: bf16, fp16 or fp32
    k: torch.Tensor  # [T, H, K], in q's dtype
    v: torch.Tensor  # [T, H, V], in q's dtype
    raw_g: torch.Tensor  # [T, H, K]: bf16, fp16 or fp32
    raw_beta: torch.Tensor  # [T, H]: likewise
    A_log: torch.Tensor  # [H]: likewise
    dt_bias: torch.Tensor | None  # [H, K]: likewise
    lower_bound: float | None  # below 0
    state: torch.Tensor  # [slots, H, V, K]: likewise
    cu_seqlens: torch.Tensor | None  # [N + 1]: int32 or int64. Without it, N is T
    state_indices: torch.Tensor  # [N, Q]: int32 or int64
    num_accepted_tokens: torch.Tensor | None  # [N]: int32 or int64
    out: torch.Tensor  # [T, H, V], in q's dtype
    result: torch.Tensor  # `out`, with the leading axis of 1 if the caller's tensors have it
    workspace_bytes: int

    @property
    def op(self) -> str:
        return "recurrent_kda"

    @property
    def device(self) -> torch.device:
        return self.q.device

    def options(self) -> dict[str, str]:
        return options_of(self)

    def slots_used(self) -> torch.Tensor:
        """Return `state_indices` as int64, with 0 for each slot that the call neither reads nor writes."""
        steps, slots = self.state_indices.shape[1], self.state_indices.long()
        lengths, columns = self.bounds().diff(), torch.arange(steps, device=self.device)
        first = 0 if self.num_accepted_tokens is None else self.num_accepted_tokens.clamp(1, steps)[:, None] - 1
        starts_there = columns == first
        is_live = (lengths > 0) & ((slots > 0) & starts_there).any(1)
        return slots.masked_fill(~(is_live[:, None] & ((columns < lengths[:, None]) | starts_there)), 0).clamp(min=0)

    def bounds(self) -> torch.Tensor:
        """Return `cu_seqlens` as int64, or one token for each sequence without it."""
        if self.cu_seqlens is None:
            return torch.arange(len(self.q) + 1, device=self.device)
        return self.cu_seqlens.long()

    def in_order(self) -> torch.Tensor:
        """Return bool `[N]`: whether a sequence's token range is within bounds and overlaps no other. No sync."""
        return self.sorted_bounds()[1]

    def sorted_bounds(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `bounds` sorted and clamped to T, which keeps the range of each sequence `in_order`, and that too."""
        tokens = len(self.q)
        bounds = self.bounds().clamp(-1, tokens + 1)
        # Ascend sorts only floats on its AI cores, and has no running maximum there.
        values, order = (bounds.float() if tokens < 2**24 else bounds).sort(stable=True)
        # The sum is 0 where the entries so far are the smallest. One that also stays in its place is in order.
        moves = order - torch.arange(len(order), device=self.device)
        is_sound = (moves.cumsum(0, dtype=torch.int32) == 0) & (moves == 0) & (bounds.clamp(0, tokens) == bounds)
        is_sound[:1] &= bounds[:1] == 0
        return values.long().clamp(0, tokens), is_sound[:-1] & is_sound[1:]

    def origins(self) -> torch.Tensor:
        """Return int64 `[N]`: the state slot that each sequence starts from. No sync.

        With an accepted count above Q it is a slot past the state's end, unless all the sequence's slots are null.
        """
        slots, steps = self.state_indices.long(), self.state_indices.shape[1]
        if self.num_accepted_tokens is None:
            return slots[:, 0]
        accepted = self.num_accepted_tokens.long()
        origins = slots.gather(1, accepted.clamp(1, steps)[:, None] - 1)[:, 0]
        return origins.masked_fill((accepted > steps) & (slots > 0).any(1), len(self.state) + 1)

    def broken_rows(self) -> torch.Tensor:
        """Return bool `[T]`: the rows of `out` that the contract marks with NaN. No sync."""
        (sequences, steps), past_end = self.state_indices.shape, max(len(self.state), 1)
        if self.cu_seqlens is None:
            origins = self.origins()
            return (origins >= past_end) | ((origins > 0) & (self.state_indices[:, 0].long() >= past_end))
        bounds, rows = self.bounds(), torch.arange(len(self.q), device=self.device)
        if not sequences:
            return (bounds != 0).expand(len(rows))
        ordered, in_order = self.sorted_bounds()
        owners = sequence_of_rows(ordered[1:], len(rows))
        is_token, owners = owners < sequences, owners.clamp(max=sequences - 1)
        origins = self.origins()[owners]
        targets = self.state_indices[owners, (rows - bounds[owners]).clamp(0, steps - 1)].long()
        return ~in_order[owners] | (is_token & (origins > 0) & (origins.maximum(targets) >= past_end))

    def check_values(self) -> None:
        steps = self.state_indices.shape[1]
        starts = self.bounds()
        lengths = starts.diff()
        reject("cu_seqlens", starts[:1], starts[:1] != 0, "0")
        reject("cu_seqlens", starts, starts > len(self.q), f"at most {len(self.q)}, the number of tokens")
        reject("the length", lengths, lengths < 0, "at least 0", "sequence")
        if (accepted := self.num_accepted_tokens) is not None:
            too_many = (accepted > steps) & (lengths > 0) & (self.state_indices > 0).any(1)
            allowed = f"at most {steps}, the width of state_indices"
            reject("num_accepted_tokens", accepted, too_many, allowed, "sequence")
        used = self.slots_used()
        largest = used.amax(1)
        outside = (largest > 0) & (largest >= len(self.state))
        reject("state_indices", largest, outside, f"below {len(self.state)}, the state's size", "sequence")
        ordered, order = used.flatten().sort(stable=True)
        if (shared := (ordered[1:] > 0) & (ordered.diff() == 0) & ((order // steps).diff() != 0)).any():
            at = int(shared.nonzero()[0])
            one, other = (order[at : at + 2] // steps).tolist()
            raise InvalidInput(
                f"state_indices of sequences {one} and {other} must differ, got {int(ordered[at])} twice"
            )

    def is_empty(self) -> bool:
        return not (len(self.q) and len(self.state_indices) and len(self.state))

    def fill_empty(self) -> None:
        with torch.inference_mode():
            self.out.zero_().masked_fill_(self.broken_rows()[:, None, None], math.nan)


OPTIONS: Options = {
    "dt_bias": lambda call: call.dt_bias is not None and "dt_bias",
    "lower_bound": lambda call: call.lower_bound is not None and f"lower_bound={call.lower_bound}",
    "cu_seqlens": lambda call: call.cu_seqlens is not None and "cu_seqlens",
    "num_accepted_tokens": lambda call: call.num_accepted_tokens is not None and "num_accepted_tokens",
}


@operation(options=OPTIONS, updates=lambda call: ("state",))
def recurrent_kda(
    ctx: Context,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    raw_g: torch.Tensor,
    raw_beta: torch.Tensor,
    A_log: torch.Tensor,
    dt_bias: torch.Tensor | None,
    lower_bound: float | None,
    state: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    state_indices: torch.Tensor,
    num_accepted_tokens: torch.Tensor | None = None,
    *,
    kernel: str | None = None,
    out: torch.Tensor | None = None,
) -> RecurrentKDACall:
    """Run decode steps of Kimi delta attention: `[T, H, K]` to `[T, H, V]`, or both with a leading axis of 1.

    Args:
        state: `[slots, H, V, K]`, updated in place. Slots at or below 0 are null.
        cu_seqlens: `[N + 1]`, where each sequence's tokens start. Without it, each sequence has one token.
        state_indices: `[N, Q]` or `[N]`: the slot that gets the state after each of a sequence's tokens.
            With more than Q tokens, the last column's slot gets the state after the last one.
        num_accepted_tokens: `[N]`. A sequence starts from the slot of the last token accepted in the step before.
    """
    if ctx.validate:
        check_tensor("q", q, FLOATS, None)
        check_shape("q", q, *[1] * (q.ndim == 4), "T", "H", "K")
        *rows, size = q.shape
        heads, device = integer("the number of heads in q", rows[-1], 1), q.device
        others: list[tuple[str, torch.Tensor, tuple[torch.dtype, ...], tuple[int | str, ...]]] = [
            ("k", k, (q.dtype,), (*rows, integer("the head size of q", size, 1))),
            ("v", v, (q.dtype,), (*rows, "V")),
            ("raw_g", raw_g, FLOATS, (*rows, size)),
            ("raw_beta", raw_beta, FLOATS, (*rows,)),
        ]
        for name, tensor, dtypes, axes in others:
            check_tensor(name, tensor, dtypes, device)
            check_shape(name, tensor, *axes)
        _check_parameter("A_log", A_log, [heads], device)
        if dt_bias is not None:
            _check_parameter("dt_bias", dt_bias, [heads, size], device)
        if lower_bound is not None and real("lower_bound", lower_bound) >= 0:
            raise InvalidInput(f"lower_bound must be below 0, or None, got {lower_bound}")
        check_tensor("state", state, FLOATS, device)
        check_shape("state", state, "slots", heads, integer("the head size of v", v.shape[-1], 1), size)
        check_writable("state", state)
        _check_sequences(rows[-2], device, cu_seqlens, state_indices, num_accepted_tokens)
        check_outputs(out, [(tuple(v.shape), q.dtype)], device)
    result = out = v.new_empty(v.shape) if out is None else out
    if q.ndim == 4:
        q, k, v, raw_g, raw_beta, out = q[0], k[0], v[0], raw_g[0], raw_beta[0], out[0]
    bias = None if dt_bias is None else dt_bias.reshape(q.shape[1:])
    gate = raw_g, raw_beta, A_log.flatten(), bias, None if lower_bound is None else float(lower_bound)
    slots = state_indices[:, None] if state_indices.ndim == 1 else state_indices
    return RecurrentKDACall(
        q, k, v, *gate, state, cu_seqlens, slots, num_accepted_tokens, out, result, ctx.workspace_bytes
    )


def _check_parameter(name: str, values: torch.Tensor, shape: list[int], device: torch.device) -> None:
    """Check a learned parameter, which may be flat, or have the axes of 1 that checkpoints give it."""
    check_tensor(name, values, FLOATS, device)
    axes, *allowed = ([n for n in sizes if n != 1] for sizes in (values.shape, shape, [math.prod(shape)]))
    if axes not in allowed:
        raise InvalidInput(f"{name} must have shape [{math.prod(shape)}], got {list(values.shape)}")


def _check_sequences(
    tokens: int,
    device: torch.device,
    cu_seqlens: torch.Tensor | None,
    state_indices: torch.Tensor,
    num_accepted_tokens: torch.Tensor | None,
) -> None:
    if cu_seqlens is not None:
        check_tensor("cu_seqlens", cu_seqlens, INDICES, device)
        check_shape("cu_seqlens", cu_seqlens, "N + 1")
    count = tokens if cu_seqlens is None else integer("the length of cu_seqlens", cu_seqlens.shape[0], 1) - 1
    check_tensor("state_indices", state_indices, INDICES, device)
    check_shape("state_indices", state_indices, count, *["Q"] * (state_indices.ndim != 1))
    if state_indices.ndim == 2:
        integer("the width of state_indices", state_indices.shape[1], 1)
    if num_accepted_tokens is not None:
        check_tensor("num_accepted_tokens", num_accepted_tokens, INDICES, device)
        check_shape("num_accepted_tokens", num_accepted_tokens, count)
