"""`chunked_kda` for Gated DeltaNet, on torch-npu's `npu_chunk_gated_delta_rule`.

The kernel takes a dense state for each sequence and returns another, so the slots are gathered and stored around it.
The norms and the activations are ours too. It carries the state from chunk to chunk in the dtype that it is given, and
only an A5 takes fp32. The contract asks for fp32, so the other chips get only the calls that carry nothing.
"""

import math
from collections.abc import Iterator

import torch
from torch.nn.functional import pad

import hal
from hal_npu import platform
from hal_npu.declaring import aclnn, needs
from hal_reference import kda_head_ranges, kda_log_decay, kda_select_heads, kda_unit, store_states

CHUNK, MAX_HEADS, SIZE = 64, 64, 128
# The kernel subtracts running sums of gates, in which a huge one would swallow the rest. This one leaves 2e-9.
LOWEST_GATE = -20.0
BYTES_PER_CHANNEL = 24  # of a token's head: q and k on the way to their norms, v and the output
BYTES_PER_ELEMENT = 20  # of a sequence's state: the initial one, the final one, and its copies on the way to its slot


def _declines(call: hal.ChunkedKDACall) -> Iterator[str]:
    if not platform.has("npu_chunk_gated_delta_rule") or platform.cann_version() < (9, 2):
        yield "needs CANN 9.2 or later, and a torch-npu with npu_chunk_gated_delta_rule"
    if call.raw_g.shape[2] != 1:
        yield "needs one gate for each head, got one for each channel"
    yield from needs("the dtype", call.q.dtype, [torch.bfloat16], "bf16")
    yield from needs("head sizes", (call.q.shape[2], call.v.shape[2]), [(SIZE, SIZE)], f"of {SIZE}")
    if platform.family() != "A5" and (len(call.q) > CHUNK or call.state.dtype != torch.bfloat16):
        yield (
            f"needs a bf16 state and at most {CHUNK} tokens, as an {platform.family()} carries the state in bf16, "
            f"got {call.state.dtype} and {len(call.q)}"
        )
    if (needed := _head_bytes(call)) > call.workspace_bytes:
        yield f"needs a workspace of {needed} bytes, got {call.workspace_bytes}"


def _head_bytes(call: hal.ChunkedKDACall) -> int:
    return SIZE * (BYTES_PER_CHANNEL * len(call.q) + BYTES_PER_ELEMENT * SIZE * (len(call.state_indices) + 1))


@aclnn("chunked_kda", options=["dt_bias", "lower_bound", "grouped", "head_gate", "initial_indices"], declines=_declines)
def chunked_kda(call: hal.ChunkedKDACall) -> None:
    slots, tokens = call.slots(), len(call.q)
    ends = slots.firsts + slots.lengths
    # The kernel's sequences must cover all rows. So the idle ones run too, and one more takes the rows after the last.
    lengths = torch.cat([ends.new_zeros(1), slots.firsts[1:], ends[-1:], ends.new_full((1,), tokens)]).diff().int()
    origins = pad(slots.origins, (0, 1))
    for heads in kda_head_ranges(call, min(MAX_HEADS, call.workspace_bytes // _head_bytes(call))):
        part = kda_select_heads(call, heads)
        out, states = _launch(part, lengths, origins)
        part.out.copy_(out)
        store_states(part.state, states[:-1], slots.targets[:, 0])
    is_idle = torch.arange(tokens, device=call.device) >= ends[slots.owners]
    call.out.masked_fill_(is_idle[:, None, None], 0).masked_fill_(slots.broken_rows[:, None, None], math.nan)


def _launch(call: hal.ChunkedKDACall, lengths: torch.Tensor, origins: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the output and each sequence's last state, which is unwritten for an empty one."""
    carried = torch.float32 if platform.family() == "A5" else torch.bfloat16
    results: tuple[torch.Tensor, ...] = torch.ops.npu.npu_chunk_gated_delta_rule(
        *(kda_unit(x.float()).bfloat16().contiguous() for x in (call.q, call.k)),
        call.v.contiguous(),
        beta=call.raw_beta.sigmoid().bfloat16().contiguous(),
        initial_state=call.state[origins].to(carried).masked_fill_((origins == 0)[:, None, None, None], 0).contiguous(),
        actual_seq_lengths=lengths,
        scale=SIZE**-0.5,
        g=kda_log_decay(call, call.raw_g.float())[..., 0].clamp(min=LOWEST_GATE).contiguous(),
    )
    return results
