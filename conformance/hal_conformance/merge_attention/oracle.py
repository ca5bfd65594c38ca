"""The oracle of `merge_attention`, in float64 on the CPU, and its error bounds.

The difference of two LSEs is rounded in fp32, perhaps after a change of base, and the exponential may be a fast one. So
a weight is off by `4 U32` times the sizes of its LSE and the result's, plus `(16 + N) U32` for the exponential and the
sums. The result is rounded once.
"""

import math
from collections.abc import Iterable

import torch

from hal_conformance.attention.oracle import Answer
from hal_conformance.harness.tolerance import U32, Bounded


def oracle(outs: Iterable[torch.Tensor], lses: Iterable[torch.Tensor]) -> Answer:
    parts, logs = torch.stack(list(outs)), torch.stack(list(lses)).double()
    counts = logs.isfinite()
    values = torch.where(counts[..., None], parts.double(), 0)
    lse = torch.where(counts, logs, -math.inf).logsumexp(0)
    weights = torch.where(counts, (logs - lse).exp(), 0)
    out = (weights[..., None] * values).sum(0)

    moved = torch.where(counts, weights * U32 * (4 * (logs.abs() + lse.abs()) + 16 + len(logs)), 0)
    error = (moved[..., None] * (values.abs() + out.abs())).sum(0)
    return Answer(Bounded(out, error).rounded(parts.dtype), Bounded(lse, moved.sum(0)))
