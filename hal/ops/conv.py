"""`chunked_conv` and `recurrent_conv`, the short convolution of hybrid models. `hal.hookspecs` has the contracts."""

from typing import NamedTuple

import torch

from hal.errors import InvalidInput
from hal.ops import state_slots
from hal.ops.declare import BATCH_INVARIANT, Context, Options, operation, options_of
from hal.ops.state_slots import StateSlots, as_columns
from hal.validation import FLOATS, check_outputs, check_shape, check_tensor, check_writable, flag, integer, reject


class ChunkedConvCall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    x: torch.Tensor  # [T, C]: bf16, fp16 or fp32
    weight: torch.Tensor  # [C, W]: likewise
    bias: torch.Tensor | None  # [C]: likewise
    state: torch.Tensor  # [slots, L, C], in x's dtype or fp32
    cu_seqlens: torch.Tensor  # [N + 1]: int32 or int64
    state_indices: torch.Tensor  # [N]: likewise
    initial_indices: torch.Tensor | None  # [N]: likewise
    checkpoint_offsets: torch.Tensor | None  # [N, checkpoints]: likewise
    checkpoint_indices: torch.Tensor | None  # [N, checkpoints]: likewise
    activation: str | None  # "silu" or None
    out: torch.Tensor  # [T, C], in x's dtype
    workspace_bytes: int
    batch_invariant: bool = False

    @property
    def op(self) -> str:
        return "chunked_conv"

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def result(self) -> torch.Tensor:
        return self.out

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


class RecurrentConvCall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    x: torch.Tensor  # [T, C]: bf16, fp16 or fp32
    weight: torch.Tensor  # [C, W]: likewise
    bias: torch.Tensor | None  # [C]: likewise
    state: torch.Tensor  # [slots, L, C], in x's dtype or fp32
    cu_seqlens: torch.Tensor | None  # [N + 1]: int32 or int64. Without it, N is T
    state_indices: torch.Tensor  # [N]: int32 or int64
    num_accepted_tokens: torch.Tensor | None  # [N]: likewise
    activation: str | None  # "silu" or None
    out: torch.Tensor  # [T, C], in x's dtype
    workspace_bytes: int
    batch_invariant: bool = False

    @property
    def op(self) -> str:
        return "recurrent_conv"

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def result(self) -> torch.Tensor:
        return self.out

    @property
    def steps(self) -> int:
        """Q, the most tokens of a sequence that the state has room for."""
        return self.state.shape[1] - self.weight.shape[1] + 2

    def options(self) -> dict[str, str]:
        return options_of(self)

    def slots(self) -> StateSlots:
        """Return what each sequence reads and stores, and the rows that break a bound. No sync."""
        lengths, targets = state_slots.bounds_of(self).diff(), self.slots_used()
        origins = targets[:, 0]
        if self.num_accepted_tokens is not None:  # too high a count is broken as a slot past the end is
            origins = origins.masked_fill(self.num_accepted_tokens > self.steps, len(self.state))
        return state_slots.resolve(self, origins, lengths[:, None], targets, self.steps)

    def slots_used(self) -> torch.Tensor:
        """Return `state_indices` as int64 `[N, 1]`, with 0 for each slot that the call neither reads nor writes."""
        slots = self.state_indices.long().clamp(min=0)
        return (slots if self.cu_seqlens is None else slots.masked_fill(self.cu_seqlens.diff() <= 0, 0))[:, None]

    def check_values(self) -> None:
        state_slots.check_bounds(self)
        used, allowed = self.slots_used(), f"at most {self.steps}, as the state has {self.state.shape[1]} rows"
        counts = {"the length": state_slots.bounds_of(self).diff(), "num_accepted_tokens": self.num_accepted_tokens}
        for name, values in counts.items():
            if values is not None:
                reject(name, values, (values > self.steps) & (used[:, 0] > 0), allowed, "sequence")
        state_slots.check_in_pool("state_indices", used, self.state)
        state_slots.check_unshared(used)

    def is_empty(self) -> bool:
        return state_slots.is_empty(self)

    def fill_empty(self) -> None:
        state_slots.fill_empty(self.out, self.slots().broken_rows)


OPTIONS: Options = {
    **BATCH_INVARIANT,
    "bias": lambda call: call.bias is not None and "bias",
    "activation": lambda call: call.activation is not None and f"activation={call.activation}",
}


@operation(options={**OPTIONS, **state_slots.PREFILL_OPTIONS}, updates=state_slots.updates)
def chunked_conv(
    ctx: Context,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    state: torch.Tensor,
    cu_seqlens: torch.Tensor,
    state_indices: torch.Tensor,
    initial_indices: torch.Tensor | None,
    *,
    activation: str | None = "silu",
    checkpoint_offsets: torch.Tensor | None = None,
    checkpoint_indices: torch.Tensor | None = None,
    batch_invariant: bool = False,
    kernel: str | None = None,
    out: torch.Tensor | None = None,
) -> ChunkedConvCall:
    """Run prompts through a causal depthwise convolution: `[T, C]` to `[T, C]`. The indices are `chunked_kda`'s.

    Args:
        weight: `[C, W]` or `[C, 1, W]`, with W at least 2.
        state: `[slots, L, C]`, with L at least W - 1, updated in place. It holds the last inputs, oldest first.
        activation: "silu" or None.
    """
    indices = cu_seqlens, state_indices, initial_indices
    if ctx.validate:
        flag("batch_invariant", batch_invariant)
        _check(x, weight, bias, state, activation, out)
        state_slots.check_prefill_indices(x.device, *indices, checkpoint_offsets, checkpoint_indices)
    checkpoints = as_columns(checkpoint_offsets), as_columns(checkpoint_indices)
    out = x.new_empty(x.shape) if out is None else out
    return ChunkedConvCall(
        x, _taps(weight), bias, state, *indices, *checkpoints, activation, out, ctx.workspace_bytes, batch_invariant
    )


@operation(options={**OPTIONS, **state_slots.DECODE_OPTIONS}, updates=state_slots.updates)
def recurrent_conv(
    ctx: Context,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    state: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    state_indices: torch.Tensor,
    num_accepted_tokens: torch.Tensor | None = None,
    *,
    activation: str | None = "silu",
    batch_invariant: bool = False,
    kernel: str | None = None,
    out: torch.Tensor | None = None,
) -> RecurrentConvCall:
    """Run decode steps of `chunked_conv`'s convolution, plain or speculative.

    Args:
        state: `[slots, L, C]`, updated in place. A step may have L - W + 2 tokens for each sequence.
        cu_seqlens: `[N + 1]`, where each sequence's tokens start. Without it, each sequence has one token.
        state_indices: `[N]`: each sequence's one slot, within which its drafts roll back.
        num_accepted_tokens: `[N]`: how many of a sequence's tokens were accepted in the step before.
    """
    if ctx.validate:
        flag("batch_invariant", batch_invariant)
        _check(x, weight, bias, state, activation, out)
        count = x.shape[0] if cu_seqlens is None else state_slots.count_sequences(cu_seqlens, x.device)
        state_slots.check_indices("state_indices", state_indices, x.device, count)
        if num_accepted_tokens is not None:
            state_slots.check_indices("num_accepted_tokens", num_accepted_tokens, x.device, count)
    indices = cu_seqlens, state_indices, num_accepted_tokens
    out = x.new_empty(x.shape) if out is None else out
    return RecurrentConvCall(
        x, _taps(weight), bias, state, *indices, activation, out, ctx.workspace_bytes, batch_invariant
    )


def _taps(weight: torch.Tensor) -> torch.Tensor:
    return weight[:, 0] if weight.ndim == 3 else weight


def _check(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    state: torch.Tensor,
    activation: str | None,
    out: torch.Tensor | None,
) -> None:
    check_tensor("x", x, FLOATS, None)
    check_shape("x", x, "T", "C")
    channels, device = integer("the number of channels in x", x.shape[1], 1), x.device
    check_tensor("weight", weight, FLOATS, device)
    check_shape("weight", weight, channels, *[1] * (weight.ndim == 3), "W")
    width = integer("the width of weight", weight.shape[-1], 2)
    if bias is not None:
        check_tensor("bias", bias, FLOATS, device)
        check_shape("bias", bias, channels)
    check_tensor("state", state, (x.dtype,) if x.dtype == torch.float32 else (x.dtype, torch.float32), device)
    check_shape("state", state, "slots", "L", channels)
    if state.shape[1] < width - 1:
        raise InvalidInput(f"state must have at least W - 1 = {width - 1} rows in a slot, got {state.shape[1]}")
    check_writable("state", state)
    if not (activation is None or (isinstance(activation, str) and activation == "silu")):
        raise InvalidInput(f"activation must be 'silu' or None, got {activation!r}")
    check_outputs(out, [(tuple(x.shape), x.dtype)], device)
