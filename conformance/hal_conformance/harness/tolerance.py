"""Comparing a result with exact values, where each element has its own error bound."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from hal_conformance.harness.violation import Violation


def roundoff(dtype: torch.dtype) -> float:
    """Return the unit roundoff: the largest relative error of rounding a normal number to `dtype`."""
    return torch.finfo(dtype).eps / 2


U32 = roundoff(torch.float32)
FP8_STEP = 2.0**-13


def fp8_sum_error(sums: torch.Tensor, sizes: torch.Tensor, terms: int) -> torch.Tensor:
    """Return the error of dot products on FP8 tensor cores, which truncate each term 13 bits below the running sum.

    Terms of one sign all lose, and their running sum is half of the result on average. Terms of mixed signs lose and
    gain at random, which twice the sum of their magnitudes, `sizes`, covers.
    """
    return FP8_STEP * (terms / 2 * sums.abs() + 2 * sizes)


def rounding(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the largest error of rounding each of `values` to `dtype`, subnormal ones included."""
    size = values.abs()
    return torch.minimum(size, roundoff(dtype) * size.clamp(min=torch.finfo(dtype).smallest_normal))


class Margin(NamedTuple):
    """The element of a result with the largest `share`, which is error / tolerance. A share above 1 fails."""

    share: float
    error: float
    tolerance: float
    expected: float
    got: float
    at: list[int]


_margins: contextvars.ContextVar[dict[str, Margin] | None] = contextvars.ContextVar("margins", default=None)


@contextlib.contextmanager
def measuring() -> Iterator[dict[str, Margin]]:
    """Collect the worst element of each result that is compared inside the block, by the result's name."""
    margins: dict[str, Margin] = {}
    token = _margins.set(margins)
    try:
        yield margins
    finally:
        _margins.reset(token)


class Bounded(NamedTuple):
    """The exact values in float64, and how far from each a result may be."""

    value: torch.Tensor
    error: torch.Tensor

    def around(self, golden: torch.Tensor) -> "Bounded":
        """Return these bounds centred on another project's fp32 result, and widened by that result's own error."""
        return Bounded(golden.double(), self.error + 1e-6 * (1 + golden.abs().nan_to_num(posinf=0)))

    def rounded(self, dtype: torch.dtype) -> "Bounded":
        """Return these bounds widened by one rounding of the result to `dtype`."""
        return Bounded(self.value, self.error + rounding(self.value.abs() + self.error, dtype))

    def compare(self, name: str, result: torch.Tensor, rows: Sequence[int] | None = None) -> None:
        """Raise a `Violation` of clause `name` unless `result` is within bounds. `rows` labels its rows in messages."""
        got = result.detach().cpu().double()
        equal = got == self.value
        error = (got - self.value).abs_().masked_fill_(equal, 0)
        wrong = ~(equal | (error <= self.error))
        is_wrong, margins = bool(wrong.any()), _margins.get()
        if not error.numel() or (margins is None and not is_wrong):
            return
        shares = (error / self.error).masked_fill_(equal, 0).nan_to_num_(math.inf, math.inf)
        at = _largest(shares)
        place = [at[0] if rows is None else rows[at[0]], *at[1:]]
        share, off, tolerance, expected, found = (
            float(part[at]) for part in (shares, error, self.error, self.value, got)
        )
        if margins is not None and (name not in margins or share > margins[name].share):
            margins[name] = Margin(share, off, tolerance, expected, found, place)
        if is_wrong:
            raise Violation(
                name,
                f"expected {expected:.9g} +- {tolerance:.2g} at {place}, got {found:.9g} (the worst of "
                f"{int(wrong.sum())} wrong among {wrong.numel()}, in {int(wrong.flatten(1).any(1).sum())} rows)",
            )


def furthest(wrong: torch.Tensor, got: torch.Tensor, expected: torch.Tensor) -> tuple[int, ...]:
    """Return the index of the `wrong` element that is furthest from `expected`. A NaN counts as furthest."""
    distance = (got.double() - expected.double()).abs().nan_to_num(math.inf, math.inf)
    return _largest(distance.masked_fill(~wrong, -1))


def _largest(values: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(int(values.argmax()), values.shape)))


def expect_form(name: str, result: object, shape: Sequence[int], dtype: torch.dtype) -> None:
    got = f"{result.dtype} {list(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
    if got != (expected := f"{dtype} {list(shape)}"):
        raise Violation("shape", f"expected {name} to be {expected}, got {got}")
