"""Merging attention: a softmax over the parts' LSEs weighs their outputs."""

import functools
import math

import torch

import hal
from hal_reference.declaring import kernel


@kernel("merge_attention")
def merge_attention(call: hal.MergeAttentionCall) -> None:
    with torch.inference_mode():
        top = functools.reduce(torch.maximum, map(_finite_or_nothing, call.lses))
        top = top.masked_fill(top == -math.inf, 0)
        total = torch.zeros_like(top)
        weighted = top.new_zeros(call.out.shape)
        for out, lse in zip(call.outs, call.lses, strict=True):
            weight = (_finite_or_nothing(lse) - top).exp()
            total += weight
            weighted.addcmul_(weight[..., None], out.masked_fill(~lse.isfinite()[..., None], 0))
        # Every part has been read by now, so the outputs may be among them.
        call.out.copy_(weighted.div_(total.clamp(min=1)[..., None]))
        call.lse.copy_(top + total.log())


def _finite_or_nothing(lse: torch.Tensor) -> torch.Tensor:
    return lse.masked_fill(~lse.isfinite(), -math.inf)
