"""The attention residual, for as many tokens at a time as the workspace holds."""

import torch
from torch.nn.functional import pad

import hal
from hal_reference.declaring import kernel

BYTES_PER_ELEMENT = 16  # a source as stored, in fp32, and in a product
INVARIANT_TOKENS = 32  # torch orders a sum by the shapes of its operands, so each step is padded to this many


@kernel("attn_res", options=["delta", "block_write", "output_norm"])
def attn_res(call: hal.AttnResCall) -> None:
    tokens, size = call.prefix.shape
    step = max(1, call.workspace_bytes // (BYTES_PER_ELEMENT * (call.num_blocks + 2) * size))
    step = min(step, INVARIANT_TOKENS) if call.batch_invariant else step
    with torch.inference_mode():
        if call.delta is not None:
            call.prefix.add_(call.delta)
        if call.block_write_idx >= 0:
            call.blocks[:, call.block_write_idx].copy_(call.prefix)
        for first in range(0, tokens, step):
            _mix(call, slice(first, first + step), step if call.batch_invariant else 0)


def _mix(call: hal.AttnResCall, rows: slice, padded: int) -> None:
    sources = torch.cat([call.blocks[rows, : call.num_blocks], call.prefix[rows, None]], 1).float()
    tokens = len(sources)
    if tokens < padded:
        sources = pad(sources, (0, 0, 0, 0, 0, padded - tokens))
    query = call.norm_weight.float() * call.qk_weight.float()
    scores = (sources * query).sum(-1, keepdim=True) / _root_mean_square(sources, call.eps)
    mixed = sources.mul_(scores.softmax(1)).sum(1)
    if call.output_norm_weight is not None:
        mixed = mixed / _root_mean_square(mixed, call.output_norm_eps) * call.output_norm_weight
    call.out[rows].copy_(mixed[:tokens])


def _root_mean_square(x: torch.Tensor, eps: float) -> torch.Tensor:
    return ((x * x).mean(-1, keepdim=True) + eps).sqrt()
