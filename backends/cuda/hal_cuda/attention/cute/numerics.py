"""Scalar arithmetic of the base-2 softmax."""

import math

from cutlass import Float32, cute

from hal_cuda.common.ptx import where

NEG_INF = -math.inf


def finite(row_max: Float32) -> Float32:
    """Return what to subtract from the scores: the row max, or 0 if that is -inf, which would give NaN."""
    return where(row_max == NEG_INF, Float32(0), row_max)


def magnitude(scale: Float32) -> Float32:
    """Return the absolute value of a scale of the scores, but never 0, which would turn a masked -inf into NaN."""
    return cute.arch.fmax(cute.math.absf(scale), 2.0**-126, nan=True)
