"""`batch_invariant` for the operations with a state for each sequence: each sequence gets a call of its own.

torch orders a sum by the shapes of its operands, and these follow the batch. Taking the batch apart needs its bounds
on the host, so this is for the CPU alone.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hal_reference.declaring import kernel

PER_TOKEN = ("q", "k", "v", "raw_g", "raw_beta", "x", "out")
PER_SEQUENCE = ("state_indices", "initial_indices", "checkpoint_offsets", "checkpoint_indices", "num_accepted_tokens")

Function = Callable[[Any], None]


def stateful_kernel(op: str, **declaration: Any) -> Callable[[Function], Function]:
    """Declare a kernel like `kernel`, whose function need not know of `batch_invariant`."""

    def declare(function: Function) -> Function:
        @functools.wraps(function)
        def run(call: Any) -> None:
            for part in _sequences(call) if call.batch_invariant else [call]:
                function(part)

        return kernel(op, declines=_declines, **declaration)(run)

    return declare


def _declines(call: Any) -> Iterator[str]:
    if call.batch_invariant and call.device.type != "cpu":
        yield f"needs the CPU for batch_invariant=True, got {call.device.type}"


def _sequences(call: Any) -> Iterator[Any]:
    """Fill `out` with zeros and the marks of broken bounds, and yield the call of each sequence that is left."""
    call.fill_empty()
    bounds = range(len(call.out) + 1) if call.cu_seqlens is None else call.cu_seqlens.tolist()
    for number, (start, end) in enumerate(itertools.pairwise(bounds)):
        if 0 <= start < end and not call.out[start:end].isnan().all():
            own = dict.fromkeys(PER_TOKEN, slice(start, end)) | dict.fromkeys(PER_SEQUENCE, slice(number, number + 1))
            parts = {name: x[own[name]] for name in own if (x := getattr(call, name, None)) is not None}
            yield call._replace(**parts, cu_seqlens=torch.tensor([0, end - start], device="cpu"))
