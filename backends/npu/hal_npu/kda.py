"""`recurrent_kda` for one token a sequence, on the vendor's gated delta rule.

That kernel wants q and k normalized and beta activated, but takes them in bf16, whose rounding the contract does not
allow. Only its decay is fp32. So it gets q, k and v as they are, and each token becomes five of its steps:

1. The decay also divides the state by the norm of k. On that state, the update with the raw k is the right one if beta
   is divided by the norm's square.
2. and 3. That beta is not a bf16 number, so two more updates make up what the first left.
4. A decay alone rescales the state so that the raw q reads the output.
5. Another restores the state's scale.

Each step stores a rounded state. So a sequence's next token could not go on in fp32, and drafts are declined.
"""

from collections.abc import Iterator

import torch
from torch.nn.functional import pad

import hal
from hal_npu.declaring import aclnn, needs, needs_at_most, needs_contiguous
from hal_reference.recurrent_kda import NORM_EPS, log_decay, schedule

STEPS, OUTPUT_STEP = 5, 3
SHORT_OF_IT = 1 - 2.0**-7  # even rounded up, such an update does not overshoot
BYTES_PER_CHANNEL = 80  # of a head: five times its inputs and its output, and their sources in fp32


def _declines(call: hal.RecurrentKDACall) -> Iterator[str]:
    slots, heads, value_size, key_size = call.state.shape
    yield from needs("a state and activations", {call.state.dtype, call.q.dtype}, [{torch.bfloat16}], "in bf16")
    yield from needs_contiguous(state=call.state)
    yield from needs_at_most("heads", heads, 256)
    yield from needs_at_most("channels in a head", max(key_size, value_size), 512)
    yield from needs("state_indices", call.state_indices.shape[1], [1], "of width 1")
    if slots < STEPS:
        yield f"needs a state of at least {STEPS} slots, got {slots}"


@aclnn(
    "recurrent_kda",
    chips=("A2", "A3"),
    preference=hal.Preference.BY_NAME,
    options=["dt_bias", "lower_bound", "cu_seqlens", "num_accepted_tokens"],
    declines=_declines,
)
def recurrent_kda(call: hal.RecurrentKDACall) -> None:
    count, heads, *sizes = call.state.shape
    fitting = call.workspace_bytes // (BYTES_PER_CHANNEL * heads * max(sizes))
    height = max(1, min(count // STEPS, fitting))  # a launch may have no more steps than the state has slots
    _, rows, slots = schedule(call)
    out, null_state = call.out.new_zeros(len(call.out) + 1, *call.out.shape[1:]), call.state[0].clone()
    for some_rows, some_slots in zip(rows[:, 0].split(height), slots[:, 0].split(height), strict=True):
        out[some_rows] = _advance(call, some_rows.clamp(max=len(call.q) - 1), some_slots)
    call.state[0] = null_state  # the kernel skips no sequence, so idle ones ran on it
    call.out.copy_(out[:-1])


def _advance(call: hal.RecurrentKDACall, tokens: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    q, k, v = (part[tokens] for part in (call.q, call.k, call.v))
    q_square, k_square = (part.float().square().sum(-1) for part in (q, k))
    log_q, log_k = ((square + NORM_EPS).log() / 2 for square in (q_square, k_square))
    betas = _in_three(call.raw_beta[tokens].float().sigmoid() / (k_square + NORM_EPS), k_square)
    zero = torch.zeros_like(log_k)
    decays = torch.stack([-log_k, zero, zero, log_k - log_q, log_q], 1)[..., None].repeat(1, 1, 1, k.shape[2])
    decays[:, 0] += log_decay(call, call.raw_g[tokens].float())
    out: torch.Tensor = torch.ops.npu.npu_recurrent_gated_delta_rule(
        *map(_for_each_step, (q, k, v)),
        call.state,
        beta=pad(betas, (0, 0, 0, STEPS - 3)).flatten(0, 1).contiguous(),
        scale=k.shape[2] ** -0.5,
        actual_seq_lengths=torch.full_like(slots, STEPS, dtype=torch.int32),
        ssm_state_indices=_for_each_step(slots.int()),
        gk=decays.flatten(0, 1),
    )
    return out[OUTPUT_STEP::STEPS]


def _in_three(beta: torch.Tensor, k_square: torch.Tensor) -> torch.Tensor:
    """bf16 `[N, 3, H]`: updates that together do what one of `beta` does. Each leaves `1 - its * k_square` to do."""
    parts = []
    for _ in range(2):
        parts.append((beta * SHORT_OF_IT).bfloat16())
        beta = (beta - parts[-1]) / (1 - parts[-1] * k_square)
    return torch.stack([*parts, beta.bfloat16()], 1)


def _for_each_step(rows: torch.Tensor) -> torch.Tensor:
    return rows[:, None].expand(-1, STEPS, *rows.shape[1:]).flatten(0, 1).contiguous()
