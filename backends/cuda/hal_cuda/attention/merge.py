"""`triton`: `merge_attention` in one launch. `triton_merge` has the device code."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

import hal
from hal_cuda import platform
from hal_cuda.common.arguments import divisor, is_aligned
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.compile import launch
from hal_cuda.compile.specialization import Specialization

ROWS, CHUNK, WARPS = 16, 64, 4  # in bf16, 16 bytes of a chunk for each thread
FEW_STACKS, MOST_STACKS = 2, 8  # a list is padded to one of these lengths, so that few kernels are compiled


class Stack(NamedTuple):
    """Partials that lie at equal distances. A list of parts is as many stacks of one."""

    out: torch.Tensor
    out_strides: tuple[int, ...]
    lse: torch.Tensor
    lse_strides: tuple[int, ...]
    parts: int


def _single(out: torch.Tensor, lse: torch.Tensor) -> Stack:
    return Stack(out, (0, *out.stride()), lse, (0, *lse.stride()), 1)


def _stacks(call: hal.MergeAttentionCall) -> list[Stack]:
    outs, lses = call.outs, call.lses
    if isinstance(outs, torch.Tensor) and isinstance(lses, torch.Tensor):
        return [Stack(outs, outs.stride(), lses, lses.stride(), outs.shape[0])]
    return list(map(_single, outs, lses))


def _is_aligned(call: hal.MergeAttentionCall) -> bool:
    return is_aligned(call.out, *(stack.out for stack in _stacks(call))) and call.out.shape[-1] % 8 == 0


def _count_stacks(call: hal.MergeAttentionCall) -> int:
    """Return how many stacks the call's kernel takes. The slow, unaligned kernels serve both lists and tensors."""
    if isinstance(call.outs, torch.Tensor):
        return 1 if _is_aligned(call) else FEW_STACKS
    return FEW_STACKS if len(call.outs) <= FEW_STACKS else MOST_STACKS


def _arguments(call: hal.MergeAttentionCall, count: int) -> tuple[object, ...]:
    stacks = _stacks(call)
    tokens, heads, size = call.out.shape
    padded = *stacks, *[stacks[0]._replace(parts=0)] * (count - len(stacks))
    return padded, _single(call.out, call.lse), tokens, divisor(heads), size


def specialization(call: hal.MergeAttentionCall) -> Specialization:
    """For a call of at most `MOST_STACKS` stacks."""
    from hal_cuda.attention.triton.merge import merge_rows

    aligned = _is_aligned(call)
    constants = {
        "ROWS": ROWS,
        "CHUNK": CHUNK,
        "LISTED": aligned and not isinstance(call.outs, torch.Tensor),
        "ALIGNED": aligned,
        "OVERLAP": platform.gpu(call.device).overlaps_launches,
    }
    return Specialization.of(merge_rows, _arguments(call, _count_stacks(call)), constants, warps=WARPS)


def _bind(call: hal.MergeAttentionCall) -> Callable[[hal.MergeAttentionCall], None]:
    run = launch.launcher(specialization(call), call.device)
    grid, count = (math.ceil(call.lse.numel() / ROWS), 1, 1), _count_stacks(call)
    return lambda call: run(grid, *_arguments(call, count))


@torch.no_grad()
def _stack_and_merge(call: hal.MergeAttentionCall) -> None:
    """A long list is copied into one stack, as many tokens at a time as the workspace holds."""
    token_bytes = len(call.outs) * (call.out[0].nbytes + call.lse[0].nbytes)
    step = max(1, call.workspace_bytes // token_bytes)
    for first in range(0, len(call.out), step):
        tokens = slice(first, first + step)
        outs, lses = (torch.stack([part[tokens] for part in parts]) for parts in (call.outs, call.lses))
        piece = call._replace(outs=outs, lses=lses, out=call.out[tokens], lse=call.lse[tokens])
        _bind(piece)(piece)
        del outs, lses, piece  # or two pieces would be held at once


@triton_kernel("merge_attention")
def merge_attention(call: hal.MergeAttentionCall) -> Callable[[hal.MergeAttentionCall], None]:
    return _bind(call) if len(_stacks(call)) <= MOST_STACKS else _stack_and_merge
