"""Deliberately wrong kernels for `chunked_kda`. Those whose fault is in the chunked form share a plain one."""

import torch

import hal_reference
from hal import ChunkedKDACall
from hal_conformance.harness.wrong import declarer
from hal_conformance.recurrent_kda.oracle import decays, unit_vectors
from hal_conformance.state_slots import wrong
from hal_conformance.state_slots.oracle import prompts

CHUNK = 64

_wrong = declarer("chunked_kda")
globals().update(wrong.kernels("chunked_kda", wrong.PROMPTS))


def _in_chunks(call: ChunkedKDACall, fault: str) -> None:
    """Run the chunked form in fp32, without checkpoints, and with that one fault."""
    q, k = unit_vectors(call.q, call.k, call.v.shape[1])
    gates = decays(call.raw_g, call.A_log, call.dt_bias, call.lower_bound).value.log()
    inputs = [x.float().transpose(0, 1) for x in (q, k, call.v, gates, call.raw_beta.float().sigmoid()[..., None])]
    for prompt in prompts(call._asdict(), len(call.state), call.out):
        state = call.state[prompt.origin].float() if prompt.origin > 0 else torch.zeros(call.state.shape[1:])
        for first in prompt.rows[::CHUNK]:
            rows = slice(first, min(first + CHUNK, prompt.rows.stop))
            q, k, v, g, beta = (x[:, rows] for x in inputs)
            sums = g.cumsum(1)
            pairs = (sums[:, :, None] - sums[:, None]).clamp(max=0).exp()
            if fault == "division":
                pairs = sums[:, :, None].exp() * (-sums[:, None]).exp()
            system, scores = ((x[:, :, None] * pairs * k[:, None]).sum(-1) for x in (beta * k, q))
            updates = _inverse(system.tril(-1), fault) @ (beta * (v - (k * sums.exp()) @ state.mT))
            results = (q * sums.exp()) @ state.mT + scores.tril() @ updates
            call.out[rows] = results.transpose(0, 1) * q.shape[2] ** -0.5
            state = state * sums[:, -1:].exp() + updates.mT @ (k * pairs[:, -1])
            if fault == "padding" and prompt.origin > 0:
                state *= inputs[3][:, rows.stop : first + CHUNK].nan_to_num().sum(1, keepdim=True).exp()
            if fault == "bf16" and rows.stop < prompt.rows.stop:
                state = state.bfloat16().float()
        call.state[list(prompt.stores)] = state.to(call.state.dtype)


def _inverse(lower: torch.Tensor, fault: str) -> torch.Tensor:
    identity = torch.eye(lower.shape[1])
    if fault != "series":
        return torch.inverse(identity + lower.nan_to_num())
    inverse = identity - lower
    for _ in range(CHUNK.bit_length() - 2):
        lower = lower @ lower
        inverse = inverse + inverse @ lower
    return inverse


@_wrong
def divides_by_the_decay(call: ChunkedKDACall) -> None:
    _in_chunks(call, "division")


@_wrong
def inverts_by_a_series(call: ChunkedKDACall) -> None:
    _in_chunks(call, "series")


@_wrong
def decays_through_padding(call: ChunkedKDACall) -> None:
    _in_chunks(call, "padding")


@_wrong
def carries_the_state_in_bf16(call: ChunkedKDACall) -> None:
    _in_chunks(call, "bf16")


@_wrong
def rounds_beta_to_bf16(call: ChunkedKDACall) -> None:
    hal_reference.chunked_kda(call._replace(raw_beta=call.raw_beta.sigmoid().bfloat16().float().logit()))


@_wrong
def masks_by_a_weight_of_zero(call: ChunkedKDACall) -> None:
    hal_reference.chunked_kda(call)
    call.out.add_(0 * call.v)


@_wrong
def interleaves_the_groups(call: ChunkedKDACall) -> None:
    group = call.v.shape[1] // call.q.shape[1]
    hal_reference.chunked_kda(call._replace(q=call.q.repeat(1, group, 1), k=call.k.repeat(1, group, 1)))


@_wrong
def has_keys_first(call: ChunkedKDACall) -> None:
    hal_reference.chunked_kda(call._replace(state=call.state.mT if call.q.shape == call.v.shape else call.state))
