"""`recurrent_kda`, the decode step of KDA and Gated DeltaNet. `hal.hookspecs.recurrent_kda` has the contract."""

from typing import Any, NamedTuple

import torch

from hal.ops import kda_inputs, state_slots
from hal.ops.declare import Context, operation, options_of
from hal.rows import sequence_of_rows
from hal.validation import INDICES, check_shape, check_tensor, flag, integer, reject


class RecurrentKDACall(NamedTuple):
    """A validated call. No tensor has a leading axis of 1. Read its fields by name, as later versions add more."""

    q: torch.Tensor  # [T, Hk, K]: bf16, fp16 or fp32
    k: torch.Tensor  # [T, Hk, K], in q's dtype
    v: torch.Tensor  # [T, H, V], in q's dtype
    raw_g: torch.Tensor  # [T, H, K], or [T, H, 1] with `head_gate`: bf16, fp16 or fp32
    raw_beta: torch.Tensor  # [T, H]: likewise
    A_log: torch.Tensor  # [H]: likewise
    dt_bias: torch.Tensor | None  # [H, K], or [H, 1] with `head_gate`: likewise
    lower_bound: float | None  # below 0
    state: torch.Tensor  # [slots, H, V, K]: likewise
    cu_seqlens: torch.Tensor | None  # [N + 1]: int32 or int64. Without it, N is T
    state_indices: torch.Tensor  # [N, Q]: int32 or int64
    num_accepted_tokens: torch.Tensor | None  # [N]: int32 or int64
    out: torch.Tensor  # [T, H, V], in q's dtype
    result: torch.Tensor  # `out`, with the leading axis of 1 if the caller's tensors have it
    workspace_bytes: int
    batch_invariant: bool = False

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
        return state_slots.bounds_of(self)

    def in_order(self) -> torch.Tensor:
        """Return bool `[N]`: whether a sequence's token range is within bounds and overlaps no other. No sync."""
        return self.sorted_bounds()[1]

    def sorted_bounds(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `bounds` sorted and clamped to T, which keeps the range of each sequence `in_order`, and that too."""
        return state_slots.sorted_bounds(self)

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
        state_slots.check_bounds(self)
        steps, lengths = self.state_indices.shape[1], self.bounds().diff()
        if (accepted := self.num_accepted_tokens) is not None:
            too_many = (accepted > steps) & (lengths > 0) & (self.state_indices > 0).any(1)
            allowed = f"at most {steps}, the width of state_indices"
            reject("num_accepted_tokens", accepted, too_many, allowed, "sequence")
        used = self.slots_used()
        state_slots.check_in_pool("state_indices", used, self.state)
        state_slots.check_unshared(used)

    def is_empty(self) -> bool:
        return state_slots.is_empty(self)

    def fill_empty(self) -> None:
        state_slots.fill_empty(self.out, self.broken_rows())


@operation(options={**kda_inputs.OPTIONS, **state_slots.DECODE_OPTIONS}, updates=state_slots.updates)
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
    batch_invariant: bool = False,
    kernel: str | None = None,
    out: torch.Tensor | None = None,
) -> RecurrentKDACall:
    """Run decode steps of Kimi delta attention (KDA) or Gated DeltaNet. The result is `[T, H, V]`, like `v`.

    It has a leading axis of 1 if the first five arguments have one.

    Args:
        q: `[T, Hk, K]`, like `k`. H is a multiple of Hk.
        raw_g: `[T, H, K]` with a `dt_bias` of `[H, K]` or `[H * K]`, or one gate for each head: `[T, H]` with `[H]`.
        state: `[slots, H, V, K]`, updated in place. Slots at or below 0 are null.
        cu_seqlens: `[N + 1]`, where each sequence's tokens start. Without it, each sequence has one token.
        state_indices: `[N, Q]` or `[N]`: the slot that gets the state after each of a sequence's tokens.
            With more than Q tokens, the last column's slot gets the state after the last one.
        num_accepted_tokens: `[N]`. A sequence starts from the slot of the last token accepted in the step before.
    """
    inputs = q, k, v, raw_g, raw_beta, A_log, dt_bias, lower_bound
    if ctx.validate:
        flag("batch_invariant", batch_invariant)
        kda_inputs.check(inputs, state, out)
        count = q.shape[-3] if cu_seqlens is None else state_slots.count_sequences(cu_seqlens, q.device)
        check_tensor("state_indices", state_indices, INDICES, q.device)
        check_shape("state_indices", state_indices, count, *["Q"] * (state_indices.ndim != 1))
        if state_indices.ndim == 2:
            integer("the width of state_indices", state_indices.shape[1], 1)
        if num_accepted_tokens is not None:
            state_slots.check_indices("num_accepted_tokens", num_accepted_tokens, q.device, count)
    *tensors, out, result = kda_inputs.as_fields(inputs, out)
    slots = state_slots.as_columns(state_indices)
    fields: tuple[Any, ...] = (
        *tensors,
        state,
        cu_seqlens,
        slots,
        num_accepted_tokens,
        out,
        result,
        ctx.workspace_bytes,
        batch_invariant,
    )
    return RecurrentKDACall(*fields)
