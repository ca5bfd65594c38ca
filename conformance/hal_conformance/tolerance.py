"""Results that are right up to rounding. Each element has an error bound of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hal_conformance.violation import Violation


def roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of rounding a normal number to `dtype`."""
    return torch.finfo(dtype).eps / 2


U32 = roundoff(torch.float32)


def rounding(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The most that rounding to `dtype` moves each of `values`, subnormal ones included."""
    size = values.abs()
    return torch.minimum(size, roundoff(dtype) * size.clamp(min=torch.finfo(dtype).smallest_normal))


class Bounded(NamedTuple):
    """The exact values in float64, and how far from each a result may be."""

    value: torch.Tensor
    error: torch.Tensor

    def around(self, golden: torch.Tensor) -> "Bounded":
        """The same bounds about another project's fp32 result, widened by what that may itself be off."""
        return Bounded(golden.double(), self.error + 1e-6 * (1 + golden.abs().nan_to_num(posinf=0)))

    def compare(self, name: str, result: torch.Tensor, rows: Sequence[int] | None = None) -> None:
        """Raise a `Violation` of the clause `name` unless `result` is within bounds. `rows` numbers its first axis."""
        got = result.detach().cpu().double()
        wrong = ~((got == self.value) | ((got - self.value).abs() <= self.error))
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            place = [at[0] if rows is None else rows[at[0]], *at[1:]]
            raise Violation(
                name,
                f"expected {self.value[at]:.9g} +- {self.error[at]:.2g} at {place}, got {got[at]:.9g} "
                f"({int(wrong.sum())} of {wrong.numel()} are wrong, in {int(wrong.flatten(1).any(1).sum())} rows)",
            )


def expect_form(name: str, result: object, shape: Sequence[int], dtype: torch.dtype) -> None:
    got = f"{result.dtype} {list(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
    if got != (expected := f"{dtype} {list(shape)}"):
        raise Violation("shape", f"expected {name} to be {expected}, got {got}")
