"""The error bounds of the indexer: how far a correct kernel's score may be from the exact one.

- A product `x = q . key` is summed in fp32, and so is off by `(16 + 2 sqrt(D)) U32` times the sizes of its terms, as a
  score of attention is. TF32, or an operand rounded to the other's FP8, is far outside.
- Where both operands are FP8, and only there, `fp8_sum_error` comes on top.
- The ReLU passes that error on, unless the product is below 0 by more than it.
- The sum over the heads and the scale add `(Hi + 2) U32` of the terms' sizes, which is their worst.

Small integers are never rounded, in any order or format. With them a score has one right value, and ties are ties.
"""

import torch

from hal_conformance.harness.tolerance import FP8_STEP, U32, fp8_sum_error


def product_error(q: torch.Tensor, keys: torch.Tensor, products: torch.Tensor, both_fp8: bool) -> torch.Tensor:
    """Return the error bound of `products = q @ keys.T`."""
    sizes, size = q.abs() @ keys.abs().T, q.shape[-1]
    if _whole(q) and _whole(keys) and bool((sizes < 1 / FP8_STEP).all()):
        return torch.zeros_like(sizes)
    error: torch.Tensor = (16 + 2 * size**0.5) * U32 * sizes
    return error + fp8_sum_error(products, sizes, size) if both_fp8 else error


def score_error(
    products: torch.Tensor, errors: torch.Tensor, weights: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    """Return the scores' bounds `[queries, keys]`. `products` is `[queries, Hi, keys]`, `weights [queries, 1, Hi]`."""
    largest = (products + errors).relu()
    sizes, passed = (weights.abs() @ largest)[:, 0], (weights.abs() @ largest.minimum(errors))[:, 0]
    exact = not errors.any() and _whole(products) and _whole(weights) and _whole(scales.log2())
    rounded = 0 if exact and bool((sizes < 1 / U32).all()) else (weights.shape[-1] + 2) * U32
    return (passed + rounded * sizes) * scales


def _whole(values: torch.Tensor) -> bool:
    return torch.equal(values, values.round())
