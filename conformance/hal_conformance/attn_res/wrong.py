"""Deliberately wrong kernels for `attn_res`."""

from typing import Any

import torch

import hal_reference
from hal import AttnResCall
from hal_conformance.harness.wrong import declarer

_wrong = declarer("attn_res")


def _right(call: AttnResCall, **changes: Any) -> None:
    hal_reference.attn_res(call._replace(**changes))


@_wrong
def updates_a_copy(call: AttnResCall) -> None:
    _right(call, prefix=call.prefix.contiguous())


@_wrong
def rounds_by_the_batch_size(call: AttnResCall) -> None:
    _right(call)
    if len(call.out) > 100:
        call.out.mul_(1 + 2**-23)


@_wrong
def takes_the_size_for_the_stride(call: AttnResCall) -> None:
    _right(call, prefix=call.prefix.as_strided(call.prefix.shape, (call.prefix.shape[1], 1)))


@_wrong
def mixes_the_unrounded_sum(call: AttnResCall) -> None:
    prefix = call.prefix.float().clone()
    _right(call)
    _right(call, prefix=prefix, blocks=call.blocks.float(), block_write_idx=-1)


@_wrong
def writes_its_block_last(call: AttnResCall) -> None:
    _right(call, block_write_idx=-1)
    if call.block_write_idx >= 0:
        call.blocks[:, call.block_write_idx] = call.prefix


@_wrong
def always_writes_the_next_block(call: AttnResCall) -> None:
    _right(call, block_write_idx=min(call.block_write_idx, call.num_blocks))


@_wrong
def normalizes_a_rounded_mix(call: AttnResCall) -> None:
    _right(call, output_norm_weight=None)
    _right(call, prefix=call.out.clone(), delta=None, num_blocks=0, block_write_idx=-1)


@_wrong
def has_one_epsilon(call: AttnResCall) -> None:
    _right(call, output_norm_eps=call.eps)


@_wrong
def takes_off_no_maximum(call: AttnResCall) -> None:
    _right(call)
    scores = torch.rms_norm(call.prefix.float(), call.prefix.shape[1:]) @ (call.norm_weight * call.qk_weight).float()
    call.out.mul_((scores.exp() / scores.exp())[:, None])
