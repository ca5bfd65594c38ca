"""Whether a result of `chunked_prefill` or `decode` keeps the contract. `bounds` argues the tolerances."""

from collections.abc import Iterable
from typing import Any

import torch

import hal
from hal_conformance.attention.oracle import oracle
from hal_conformance.tolerance import expect_form

NO_PART_OF_THE_ANSWER = ("batch_invariant", "return_lse", "kernel", "out")


def verify(
    result: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    q: torch.Tensor,
    cache: hal.KVCache,
    batch: hal.Batch,
    *,
    rows: Iterable[int] | None = None,
    **options: Any,
) -> None:
    """Raise a `Violation` unless `result` is a right answer to this call. The tensors may be on any device.

    Args:
        rows: Check only these rows of `q`, which spares the CPU a large call.
        options: The keyword arguments of the call.
    """
    out, lse = result if isinstance(result, tuple | list) else (result, None)
    expect_form("out", out, (*q.shape[:2], cache.v.shape[-1]), q.dtype)
    every = range(len(q))
    chosen = list(every) if rows is None else sorted({every[row] for row in rows})
    options = {name: value for name, value in options.items() if name not in NO_PART_OF_THE_ANSWER}
    answer = oracle(q, cache, batch, chosen, **options)
    answer.out.compare("out", out[chosen], chosen)
    if lse is not None:
        expect_form("lse", lse, q.shape[:2], torch.float32)
        answer.lse.compare("lse", lse[chosen], chosen)
