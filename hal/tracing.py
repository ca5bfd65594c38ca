"""The operations as `torch.library` operators, so that `torch.compile` traces through them without a graph break.

Eager calls never come here: an operator's own dispatch costs more host time than all the rest of a call.
"""

import itertools
import math
import weakref
from typing import Any

import torch

from hal.dispatch import Dispatcher
from hal.ops.arguments import integer
from hal.ops.topk import OPERATION, prepare

# An operator takes tensors and scalars only, so a backend travels as a number.
_dispatchers: weakref.WeakValueDictionary[int, Dispatcher] = weakref.WeakValueDictionary()
_handles = itertools.count()


def enrol(dispatcher: Dispatcher) -> int:
    handle = next(_handles)
    _dispatchers[handle] = dispatcher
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
    dispatcher, options = _dispatchers[handle], {"k": k, "next_n": next_n, "stable": stable, "order": order}
    arguments = {"scores": scores, "ends": ends, "starts": starts, "out": out, "max_len": max_len, **options}
    if route := dispatcher.route(OPERATION, kernel, arguments):
        route(scores, ends, starts, out)
    else:
        dispatcher.run(OPERATION, kernel, **arguments)


def topk(handle: int, kernel: str | None, *arguments: Any) -> torch.Tensor:
    """Takes the arguments of `prepare`, whose checks must come before torch converts them to the operator's types."""
    *inputs, max_len, out = arguments
    call = prepare(*inputs, max_len=None, out=out, workspace_bytes=0)  # type: ignore[misc]
    bound = None if max_len is None else integer("max_len", max_len, 0, math.inf)  # not rounded, so it stays symbolic
    scores = call.scores.detach()
    _topk(handle, scores, call.k, call.ends, call.starts, call.next_n, call.stable, call.order, bound, kernel, call.out)
    return call.out
