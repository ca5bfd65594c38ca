"""The oracle of `write_kv`, slot by slot on the CPU. It spells out the quantization, so there is no tolerance."""

import numpy as np
import torch

from hal_conformance.harness.caches import FP8

CODES = np.arange(0x7F)  # the bit patterns of the FP8 numbers from 0 to 448
EXPONENTS, MANTISSAS = np.divmod(CODES, 8)
NUMBERS = np.where(EXPONENTS > 0, 8 + MANTISSAS, 2 * MANTISSAS) * 2.0 ** (EXPONENTS - 10)
MIDPOINTS = (NUMBERS[:-1] + NUMBERS[1:]) / 2


def oracle(
    pool: torch.Tensor, rows: torch.Tensor, slots: list[int], scale: float | torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a cache's keys or values after the call, as `[slots, kv_heads, D]`, and which slots were written."""
    after = pool.flatten(0, -3).clone()
    written = torch.zeros(len(after), dtype=torch.bool)
    stored = rows if scale is None else (quantize if pool.dtype == FP8 else quantize_to_int8)(rows, scale)
    for row, slot in enumerate(slots):
        if 0 <= slot < len(after):
            after[slot], written[slot] = stored[row], True
    return after, written


def quantize(rows: torch.Tensor, scale: float | torch.Tensor) -> torch.Tensor:
    scaled = _divided(rows, scale)
    below, above = (np.searchsorted(MIDPOINTS, np.abs(scaled), side) for side in ("left", "right"))
    codes = np.where(below % 2 == 0, below, above)  # round to even: the two differ only at a tie
    codes = np.where(np.isnan(scaled), 0x7F, codes) | np.signbit(scaled) << 7
    return torch.from_numpy(codes.astype(np.uint8)).view(FP8)


def quantize_to_int8(rows: torch.Tensor, scale: float | torch.Tensor) -> torch.Tensor:
    scaled = _divided(rows, scale)
    return torch.from_numpy(np.rint(np.where(np.isnan(scaled), 0, scaled.clip(-128, 127))).astype(np.int8))


def _divided(rows: torch.Tensor, scale: float | torch.Tensor) -> np.ndarray:
    return (rows.float() / torch.as_tensor(scale, dtype=torch.float32).reshape(-1, 1)).numpy()
