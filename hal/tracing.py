"""The operations as `torch.library` operators, so that `torch.compile` traces through them without a graph break.

Eager calls never come here: an operator's own dispatch costs more host time than all the rest of a call.
"""

import itertools
import weakref
from typing import Any

import torch

# An operator takes tensors and scalars only, so a backend travels as a number.
_backends: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_handles = itertools.count()


def enrol(backend: object) -> int:
    handle = next(_handles)
    _backends[handle] = backend
    return handle


@torch.library.custom_op("hal::topk", mutates_args=["out"])
def _topk(
    handle: int,
    scores: torch.Tensor,
    k: int,
    ends: torch.Tensor | None,
    starts: torch.Tensor | None,
    next_n: int,
    stable: bool,
    order: str,
    max_len: int | None,
    kernel: str | None,
    out: torch.Tensor,
) -> None:
    _backends[handle].topk(
        scores,
        k,
        ends=ends,
        starts=starts,
        next_n=next_n,
        stable=stable,
        order=order,
        max_len=max_len,
        kernel=kernel,
        out=out,
    )


def topk(handle: int, scores: torch.Tensor, k: int, *rest: Any) -> torch.Tensor:
    *options, out = rest
    if out is None:
        out = torch.empty(scores.shape[0], k, dtype=torch.int32, device=scores.device)
    _topk(handle, scores.detach(), k, *options, out)
    return out  # type: ignore[no-any-return]
