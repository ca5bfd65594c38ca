"""The recipe of a `write_kv` call. The cache starts full of other numbers, which must survive in unwritten slots."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hal_conformance.harness import caches
from hal_conformance.harness.caches import FP8, ScaleForm
from hal_conformance.harness.recipe import BaseRecipe
from hal_conformance.harness.views import View, viewed
from hal_conformance.write_kv.problem import WriteKVProblem


def draw_slots(rng: np.random.Generator, slots: Sequence[int] | int, pages: tuple[int, ...]) -> Sequence[int]:
    """Return `slots`, or for an int that many random slots, of which a fifth are -1."""
    if not isinstance(slots, int):
        return slots
    drawn = rng.permutation(int(np.prod(pages)))[:slots]
    drawn[rng.permutation(len(drawn))[: len(drawn) // 5]] = -1
    return list(map(int, drawn))


@dataclasses.dataclass(frozen=True)
class Recipe(BaseRecipe):
    slots: Sequence[int] | int = 21
    pages: tuple[int, ...] = (5, 16)  # the number of pages and the page size, or just the tokens of an unpaged cache
    kv_heads: int = 2
    sizes: tuple[int, int] = (64, 64)
    dtype: torch.dtype = torch.bfloat16
    fp8: ScaleForm | tuple[float, float] | None = None
    int8: ScaleForm | tuple[float, float] | None = None
    pattern: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = lambda rows, scale: rows * 30
    spare_rows: int = 0
    indices: torch.dtype = torch.int64
    views: Mapping[str, View] = dataclasses.field(default_factory=dict)

    def __call__(self, rng: np.random.Generator) -> WriteKVProblem:
        slots = draw_slots(rng, self.slots, self.pages)
        parts: dict[str, Any] = {"slots": torch.tensor(slots, dtype=self.indices)}
        parts |= caches.scales(self.fp8 or self.int8, self.kv_heads)
        for name, size in zip("kv", self.sizes, strict=True):
            pool, rows = (
                torch.from_numpy(rng.standard_normal((*axes, self.kv_heads, size), np.float32))
                for axes in (self.pages, [len(slots) + self.spare_rows])
            )
            scale = torch.as_tensor(parts.get(f"cache.{name}_scale", 1.0)).reshape(-1, 1)
            parts[f"cache.{name}"] = (
                caches.in_int8_steps(pool) if self.int8 else pool.to(FP8 if self.fp8 else self.dtype)
            )
            parts[name] = self.pattern(rows.to(self.dtype), scale)
        return WriteKVProblem(viewed(parts, self.views))
