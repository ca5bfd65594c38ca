"""`recurrent_kda` for one or two tokens a sequence, on the vendor's gated delta rule.

That kernel wants q and k normalized and beta activated, but takes them in bf16, whose rounding the contract does not
allow. Only its decay is fp32. So it gets q, k and v as they are, and a token becomes three of its steps:

1. The decay also divides the state by the norm of k. On that state, the update with the raw k is the right one if beta
   is divided by the norm's square.
2. and 3. That beta is not a bf16 number, so two more updates make up what the first left.

Two more follow the last token. A decay alone rescales the state so that the raw q reads the output, and another
restores its scale. The kernel keeps a state in fp32 for 8 steps, and so each token is reached afresh from the starting
state, which leaves room for two. It knows no null slot and stores every step, so it works on copies of the starting
states, and the cache write takes each result to its slot.
"""

from collections.abc import Iterator

import torch
from torch.nn.functional import pad

import hal
from hal_npu.declaring import aclnn, needs, needs_at_most, needs_contiguous
from hal_reference.recurrent_kda import NORM_EPS, log_decay, schedule

UPDATES, RESCALINGS, MAX_STEPS = 3, 2, 8
MAX_TOKENS = (MAX_STEPS - RESCALINGS) // UPDATES
SHORT_OF_IT = 1 - 2.0**-7  # even rounded up, such an update does not overshoot
BYTES_PER_ELEMENT = 2 * (MAX_STEPS + 2)  # of a state: a block for each step, and the starting one
BYTES_PER_CHANNEL = 160  # of a head: each step's inputs and output, and their sources in fp32


def _declines(call: hal.RecurrentKDACall) -> Iterator[str]:
    _, heads, value_size, key_size = call.state.shape
    yield from needs("a state and activations", {call.state.dtype, call.q.dtype}, [{torch.bfloat16}], "in bf16")
    yield from needs_contiguous(state=call.state)
    yield from needs_at_most("heads", heads, 256)
    yield from needs_at_most("channels in a head", max(key_size, value_size), 512)
    if call.cu_seqlens is not None and (tokens := min(call.state_indices.shape[1], len(call.q))) > MAX_TOKENS:
        yield (
            f"needs at most {MAX_TOKENS} tokens per sequence, got state_indices for {tokens}: the vendor's kernel "
            f"rounds q, k and beta to bf16, and making up for that takes more than its {MAX_STEPS} steps in fp32"
        )


@aclnn(
    "recurrent_kda",
    chips=("A2", "A3"),
    preference=hal.Preference.BY_NAME,
    options=["dt_bias", "lower_bound", "cu_seqlens", "num_accepted_tokens"],
    declines=_declines,
)
def recurrent_kda(call: hal.RecurrentKDACall) -> None:
    count, heads, *sizes = call.state.shape
    each = BYTES_PER_ELEMENT * call.state[0].numel() + BYTES_PER_CHANNEL * heads * max(sizes)
    height = max(1, call.workspace_bytes // each)
    out = call.out.new_zeros(len(call.out) + 1, *call.out.shape[1:])
    for origins, rows, slots in zip(*(part.split(height) for part in schedule(call)), strict=True):
        starting = call.state[origins.masked_fill(origins == 0, count - 1)]  # an idle sequence's result is dropped
        for last in range(rows.shape[1]):
            out[rows[:, last]], states = _advance(call, starting, rows[:, : last + 1].clamp(max=len(call.q) - 1))
            _store(call.state, states, slots[:, last])
    call.out.copy_(out[:-1])


def _advance(
    call: hal.RecurrentKDACall, starting: torch.Tensor, tokens: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the state after each sequence's `tokens`, which are `[N, 1 or 2]`."""
    count, steps = len(tokens), UPDATES * tokens.shape[1] + RESCALINGS
    q, k, v = (part[tokens] for part in (call.q, call.k, call.v))
    q_square, k_square = (part.float().square().sum(-1) for part in (q[:, -1:], k))
    log_q, log_k = ((square + NORM_EPS).log()[..., None] / 2 for square in (q_square, k_square))
    betas = _in_three(call.raw_beta[tokens].float().sigmoid() / (k_square + NORM_EPS), k_square)
    decays = log_k.new_zeros(count, steps, *k.shape[2:])
    rescaling = pad(log_k[:, :-1], (0, 0, 0, 0, 1, 0)) - log_k
    decays[:, :-RESCALINGS:UPDATES] = log_decay(call, call.raw_g[tokens].float()) + rescaling
    decays[:, -RESCALINGS:] = torch.cat([log_k[:, -1:] - log_q, log_q], 1)
    sources = (torch.arange(steps, device=call.device) // UPDATES).clamp(max=tokens.shape[1] - 1)

    blocks = starting.new_empty(count * steps, *starting.shape[1:])  # the kernel wants as many as it takes steps
    blocks[:count] = starting
    out: torch.Tensor = torch.ops.npu.npu_recurrent_gated_delta_rule(
        *(part[:, sources].flatten(0, 1).contiguous() for part in (q, k, v)),
        blocks,
        beta=pad(betas, (0, 0, 0, RESCALINGS)).flatten(0, 1).contiguous(),
        scale=k.shape[-1] ** -0.5,
        actual_seq_lengths=torch.full((count,), steps, dtype=torch.int32, device=call.device),
        ssm_state_indices=torch.arange(count * steps, dtype=torch.int32, device=call.device) // steps,
        gk=decays.flatten(0, 1),
    )
    return out[steps - RESCALINGS :: steps], blocks[:count]


def _in_three(beta: torch.Tensor, k_square: torch.Tensor) -> torch.Tensor:
    """bf16 `[N, 3 * tokens, H]`: updates that together do one of `beta`. Each leaves `1 - its * k_square` to do."""
    parts = []
    for _ in range(UPDATES - 1):
        parts.append((beta * SHORT_OF_IT).bfloat16())
        beta = (beta - parts[-1]) / (1 - parts[-1] * k_square)
    return torch.stack([*parts, beta.bfloat16()], 2).flatten(1, 2)


def _store(state: torch.Tensor, new: torch.Tensor, slots: torch.Tensor) -> None:
    """A slot is a page, and a head a token. Only the paired cache write skips rows, so the state is both its caches."""
    heads = state.shape[1]
    cells = slots[:, None] * heads + torch.arange(heads, device=state.device)
    cells, rows = cells.masked_fill_(slots[:, None] == 0, -1).flatten(), new.flatten(0, 1)
    torch.ops.npu.npu_scatter_pa_kv_cache(rows, rows, state, state, cells, cache_mode="Norm")
