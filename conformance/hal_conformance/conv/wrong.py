"""Deliberately wrong kernels for `chunked_conv` and `recurrent_conv`."""

import torch

import hal_reference
from hal import ChunkedConvCall, RecurrentConvCall
from hal_conformance.harness.wrong import declarer
from hal_conformance.state_slots import wrong

_prefill, _decode = declarer("chunked_conv"), declarer("recurrent_conv")
globals().update(wrong.kernels("chunked_conv", wrong.PROMPTS) | wrong.kernels("recurrent_conv", wrong.SEQUENCES))


@_prefill
def drops_the_history_of_a_short_chunk(call: ChunkedConvCall) -> None:
    hal_reference.chunked_conv(call)
    hal_reference.chunked_conv(call._replace(initial_indices=None, out=torch.empty_like(call.out)))


@_prefill
def stores_before_it_reads(call: ChunkedConvCall) -> None:
    hal_reference.chunked_conv(call)
    hal_reference.chunked_conv(call._replace(state=call.state.clone()))


@_decode
def rounds_by_the_batch_size(call: RecurrentConvCall) -> None:
    hal_reference.recurrent_conv(call)
    if len(call.state_indices) > 1:
        call.out.mul_(1 + 2**-23)


@_prefill
def sums_in_bf16(call: ChunkedConvCall) -> None:
    hal_reference.chunked_conv(call)
    call.out.copy_(call.out.bfloat16())


@_decode
def never_rolls_back(call: RecurrentConvCall) -> None:
    hal_reference.recurrent_conv(call._replace(num_accepted_tokens=None))


@_decode
def clamps_the_count_to_the_length(call: RecurrentConvCall) -> None:
    if call.num_accepted_tokens is not None and call.cu_seqlens is not None:
        call = call._replace(num_accepted_tokens=call.num_accepted_tokens.minimum(call.cu_seqlens.diff()))
    hal_reference.recurrent_conv(call)


@_decode
def clamps_the_count_to_the_state(call: RecurrentConvCall) -> None:
    if call.num_accepted_tokens is not None:
        call = call._replace(num_accepted_tokens=call.num_accepted_tokens.clamp(max=call.steps))
    hal_reference.recurrent_conv(call)


@_decode
def skips_a_count_of_zero(call: RecurrentConvCall) -> None:
    if call.num_accepted_tokens is not None:
        call = call._replace(state_indices=call.state_indices.where(call.num_accepted_tokens > 0, 0))
    hal_reference.recurrent_conv(call)
