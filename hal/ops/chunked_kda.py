"""`chunked_kda`, the prefill of KDA and Gated DeltaNet. `hal.hookspecs.chunked_kda` has the contract."""

from typing import Any, NamedTuple

import torch

from hal.ops import kda_inputs, state_slots
from hal.ops.declare import Context, operation, options_of
from hal.ops.state_slots import StateSlots, as_columns
from hal.validation import flag


class ChunkedKDACall(NamedTuple):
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
    cu_seqlens: torch.Tensor  # [N + 1]: int32 or int64
    state_indices: torch.Tensor  # [N]: likewise
    initial_indices: torch.Tensor | None  # [N]: likewise
    checkpoint_offsets: torch.Tensor | None  # [N, C]: likewise
    checkpoint_indices: torch.Tensor | None  # [N, C]: likewise
    out: torch.Tensor  # [T, H, V], in q's dtype
    result: torch.Tensor  # `out`, with the leading axis of 1 if the caller's tensors have it
    workspace_bytes: int
    batch_invariant: bool = False

    @property
    def op(self) -> str:
        return "chunked_kda"

    @property
    def device(self) -> torch.device:
        return self.q.device

    def options(self) -> dict[str, str]:
        return options_of(self)

    def slots(self) -> StateSlots:
        """Return what each sequence reads and stores, and the rows that break a bound. No sync."""
        return state_slots.resolve(self, *state_slots.prefill_slots(self))

    def slots_used(self) -> torch.Tensor:
        """Return the final, checkpoint and initial slots side by side, with 0 for each that the call does not use."""
        return state_slots.prefill_slots_used(self)

    def check_values(self) -> None:
        state_slots.check_prefill_values(self)

    def is_empty(self) -> bool:
        return state_slots.is_empty(self)

    def fill_empty(self) -> None:
        state_slots.fill_empty(self.out, self.slots().broken_rows)


@operation(options={**kda_inputs.OPTIONS, **state_slots.PREFILL_OPTIONS}, updates=state_slots.updates)
def chunked_kda(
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
    cu_seqlens: torch.Tensor,
    state_indices: torch.Tensor,
    initial_indices: torch.Tensor | None,
    *,
    checkpoint_offsets: torch.Tensor | None = None,
    checkpoint_indices: torch.Tensor | None = None,
    batch_invariant: bool = False,
    kernel: str | None = None,
    out: torch.Tensor | None = None,
) -> ChunkedKDACall:
    """Run prompts through KDA or Gated DeltaNet. The arguments up to `state`, and the result, are `recurrent_kda`'s.

    Args:
        cu_seqlens: `[N + 1]`, where each sequence's tokens start.
        state_indices: `[N]`: the slot that gets the state after a sequence's last token. A null slot marks padding.
        initial_indices: `[N]`: the slot that a sequence starts from. If it is null or None, it starts from zeros.
        checkpoint_offsets: `[N]` or `[N, C]`: after how many of this call's tokens a sequence also stores its state.
        checkpoint_indices: The slots that those states go to, in the same shape.
    """
    inputs = q, k, v, raw_g, raw_beta, A_log, dt_bias, lower_bound
    indices = cu_seqlens, state_indices, initial_indices
    if ctx.validate:
        flag("batch_invariant", batch_invariant)
        kda_inputs.check(inputs, state, out)
        state_slots.check_prefill_indices(q.device, *indices, checkpoint_offsets, checkpoint_indices)
    *tensors, out, result = kda_inputs.as_fields(inputs, out)
    checkpoints = as_columns(checkpoint_offsets), as_columns(checkpoint_indices)
    fields: tuple[Any, ...] = *tensors, state, *indices, *checkpoints, out, result, ctx.workspace_bytes, batch_invariant
    return ChunkedKDACall(*fields)
