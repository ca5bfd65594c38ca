"""The error bounds of attention: how far a correct kernel's result may be from the exact one.

A kernel takes products and sums in fp32, may use a fast exponential in any base, may round the softmax's weights to the
activations' dtype for the second product, and rounds the result once. With u the roundoff of that dtype,
and U32 that of fp32:

- A score is off by `(16 + 2 sqrt(Dk)) U32` times the sum of its terms' magnitudes, plus 1 for the exponential.
  The root is the random walk of Dk roundings; the rest covers the scales, the change of base and subtracting the
  maximum. TF32 or a rounded `scale * q` is far outside. With 16-bit activations a tanh may be off by 2^-11 of itself.
  With FP8 queries, `fp8_sum_error` comes on top, and all other bounds are those of bf16.
- A score that is off by d moves its weight by d of itself, and the LSE by d times that weight.
- Rounding moves a weight by u of itself, or by half a subnormal step. It does not reach the LSE.
- The sum over n keys is off by `(16 + n / 4) U32` of its terms' magnitudes. It is linear in n, as tensor cores
  truncate. The denominator is added up in blocks and rounded to the nearest, so there it is `(16 + 2 sqrt(n)) U32`.

Each term is taken at its worst, so no seed is unlucky. One key too many among n equal ones still moves the LSE by 1/n,
which shows up to about 30000 keys.
"""

import torch

from hal_conformance.harness.caches import FP8
from hal_conformance.harness.tolerance import U32, rounding

FAST_TANH = 2.0**-11


def result_dtype(queries: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if queries == FP8 else queries


def score_error(sizes: torch.Tensor, capped: torch.Tensor | None, head_size: int, dtype: torch.dtype) -> torch.Tensor:
    """Return the error bound of each score.

    `sizes` is the sum of the magnitudes of a score's terms. `capped` is the score after the soft cap, if there is one.
    """
    error: torch.Tensor = (16 + 2 * head_size**0.5) * U32 * (sizes + 1)
    return error if capped is None or dtype == torch.float32 else error + FAST_TANH * capped.abs()


def result_errors(
    weights: torch.Tensor,
    score_errors: torch.Tensor,
    values: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the bounds on `out [..., Dv]` and `lse [...]`, given softmax weights `[..., n]` and values `[n, Dv]`."""
    keys = (weights > 0).sum(-1, keepdim=True).double()
    largest = weights.amax(-1, keepdim=True).clamp(min=1e-300)
    moved = weights * score_errors
    denominator = moved.sum(-1, keepdim=True) + (16 + 2 * keys.sqrt()) * U32
    # rounding of the LSE, also when splits are combined
    magnitude = U32 * 4 * lse.abs().nan_to_num(posinf=0)[..., None]
    moved = moved + largest * rounding(weights / largest, dtype) + ((16 + keys / 4) * U32 + magnitude) * weights
    error = moved @ values.abs() + denominator * out.abs()
    return error + rounding(out.abs() + error, dtype), (denominator + magnitude)[..., 0]
