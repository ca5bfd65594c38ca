"""Building blocks for `OpInfo.compare`, which checks a kernel's results against the reference's on an engine's call.

Most calls are settled on the device: the results are equal, or within a few roundings of each other. Rows that are not
go to the operation's oracle, which knows how far rounding can move each element. Oracles work in float64 on the CPU,
so they get only the rows that differ most.
"""

import math
from typing import Any

import torch

from hal_conformance.harness.problem import Tensors
from hal_conformance.harness.tolerance import Bounded
from hal_conformance.harness.violation import Violation

MAX_ROWS = 16  # that go to an oracle
MIN_ROUNDOFF = 2.0**-17  # even an fp32 result is allowed this, since it has many roundings behind it


def expect_equal(name: str, got: torch.Tensor, expected: torch.Tensor, ignored: torch.Tensor | None = None) -> None:
    """Raise a `Violation` unless the tensors are equal outside the mask `ignored`. NaN equals NaN."""
    got, expected = (t.cpu().float() if t.itemsize == 1 else t for t in (got, expected))
    wrong = (got != expected) & ~(got.isnan() & expected.isnan())
    if (wrong := wrong if ignored is None else wrong.cpu() & ~ignored).any():
        at = tuple(wrong.nonzero()[0].tolist())
        count = f"{int(wrong.sum())} of {wrong.numel()} differ"
        raise Violation(name, f"expected {expected[at].item():.9g} at {list(at)}, got {got[at].item():.9g} ({count})")


def expect_all_equal(call: object, got: Tensors, expected: Tensors) -> None:
    """Compare the results of an operation that has exactly one right answer."""
    for name in got:
        expect_equal(name, got[name], expected[name])


def expect_within(name: str, got: torch.Tensor, expected: torch.Tensor, rows: list[int], error: torch.Tensor) -> None:
    """Raise a `Violation` if `rows` differ by over twice the oracle's `error`: the reference may err the other way."""
    Bounded(expected[rows].cpu().double(), 2 * error.nan_to_num(math.inf)).compare(name, got[rows], rows)


def specified(
    got: torch.Tensor, expected: torch.Tensor, keep: float | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return both in fp32, with zeros where the reference is not finite, since such inputs may give anything.

    `keep` is an infinity that is a proper result, such as the LSE of a row without keys.
    """
    ignored = ~expected.isfinite() if keep is None else ~expected.isfinite() & (expected != keep)
    return got.float().masked_fill(ignored, 0), expected.float().masked_fill(ignored, 0)


def distance(got: torch.Tensor, expected: torch.Tensor, roundoff: float, atol: float = 0) -> torch.Tensor:
    """Return the largest difference along the last axis, in units of a rough tolerance.

    That tolerance is two roundings of the element, two of the largest element on the axis, and `atol`.
    """
    sizes = expected.abs().nan_to_num(posinf=0)
    tolerance = 2 * max(roundoff, MIN_ROUNDOFF) * (sizes + sizes.amax(-1, keepdim=True)) + atol
    return ((got - expected).abs() / tolerance).masked_fill(got == expected, 0).nan_to_num(math.inf).amax(-1).cpu()


def worst_rows(distances: torch.Tensor) -> list[int]:
    """Return the rows with a distance above 1, or the `MAX_ROWS` worst of them."""
    values, rows = distances.reshape(len(distances), -1).amax(1).topk(min(MAX_ROWS, len(distances)))
    return sorted(rows[values > 1].tolist())


def inputs_on_cpu(call: Any) -> dict[str, Any]:
    """Return the inputs of a call's record by name, with the tensors on the CPU."""
    others = "out", "result", "workspace_bytes", "batch_invariant"
    inputs = {name: value for name, value in call._asdict().items() if name not in others}
    return {name: value.detach().cpu() if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}
