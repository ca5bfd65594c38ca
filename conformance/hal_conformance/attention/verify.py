"""Checks a result of `chunked_prefill` or `decode` against the contract. `bounds` derives the tolerances."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch

import hal
from hal_conformance.attention.bounds import result_dtype
from hal_conformance.attention.marks import compare_rows, marks_of
from hal_conformance.attention.oracle import Answer, Options, oracle
from hal_conformance.attention.spans import Cache
from hal_conformance.harness.tolerance import expect_form

IGNORED_OPTIONS = ("batch_invariant", "return_lse", "kernel", "out")

Result: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def verify(
    result: Result,
    q: torch.Tensor,
    cache: hal.KVCache,
    batch: hal.Batch,
    *,
    rows: Iterable[int] | None = None,
    decode: bool = False,
    **options: Any,
) -> None:
    """Raise a `Violation` unless `result` is a right answer to this call. The tensors may be on any device.

    Args:
        rows: Check only these rows of `q`, which spares the CPU a large call.
        decode: Whether the call is a `decode`, where a sequence with more than T // B queries may be NaN.
        options: The keyword arguments of the call.
    """
    compare(
        result, functools.partial(oracle, q, cache, batch), q, cache, batch, cache.v.shape[-1], rows, options, decode
    )


def compare(
    result: Result,
    oracle: Callable[..., Answer],
    q: torch.Tensor,
    cache: Cache,
    batch: hal.Batch,
    value_size: int,
    rows: Iterable[int] | None,
    options: dict[str, Any],
    decode: bool = False,
) -> None:
    """Compare `result` with what `oracle(rows, **options)` gives."""
    out, lse = result if isinstance(result, tuple | list) else (result, None)
    expect_form("out", out, (*q.shape[:2], value_size), result_dtype(q.dtype))
    every = range(len(q))
    chosen = list(every) if rows is None else sorted({every[row] for row in rows})
    options = {name: value for name, value in options.items() if name not in IGNORED_OPTIONS}
    if lse is not None:
        expect_form("lse", lse, q.shape[:2], torch.float32)
    marks = marks_of(len(q), cache, batch, Options(**options), decode)
    compare_rows(oracle(chosen, **options), marks, out[chosen], None if lse is None else lse[chosen], chosen)
