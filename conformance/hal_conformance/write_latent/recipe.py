"""The recipe of a `write_mla` or `write_indexer` call. The cache starts full of other numbers, which must survive."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np
import torch

from hal_conformance.harness.caches import FP8
from hal_conformance.harness.recipe import BaseRecipe
from hal_conformance.harness.views import View, viewed
from hal_conformance.topk.oracle import Values
from hal_conformance.write_kv.oracle import MIDPOINTS
from hal_conformance.write_kv.recipe import draw_slots
from hal_conformance.write_latent.problem import PACKED, WriteProblem

Pattern: TypeAlias = Callable[[np.random.Generator, Values, torch.finfo], Values]
"""Turns Gaussian tiles of 128 channels into the values to write."""


def uneven(rng: np.random.Generator, tiles: Values, limits: torch.finfo) -> Values:
    """Neighbouring tiles need very different scales."""
    return tiles * 2.0 ** rng.uniform(-3, 11, (len(tiles), 1))


def at_powers_of_two(rng: np.random.Generator, tiles: Values, limits: torch.finfo) -> Values:
    """The largest magnitude is 448 times a power of two, or the number just above or below that."""
    largest = np.resize([448, 448 + 256 * limits.eps, 448 - 256 * limits.eps], len(tiles))
    tiles[np.arange(len(tiles)), rng.integers(0, 128, len(tiles))] = largest * rng.choice([-1, 1], len(tiles))
    tiles *= 2.0 ** rng.choice([-12, -9, -5, 4, 6], (len(tiles), 1))
    return tiles


def around_the_floors(rng: np.random.Generator, tiles: Values, limits: torch.finfo) -> Values:
    tiles *= np.resize([0, limits.tiny / 8, 1e-6, 3e-5, 1e-4, 1e-3, 0.015, 0.03], (len(tiles), 1))
    return tiles


def huge(rng: np.random.Generator, tiles: Values, limits: torch.finfo) -> Values:
    tiles = np.clip(tiles / 2, -1, 1)
    tiles *= limits.max
    return tiles


def ties(rng: np.random.Generator, tiles: Values, limits: torch.finfo) -> Values:
    """Return values that, divided by an unrounded scale, fall on or next to the midpoints between FP8 numbers."""
    tiles[:, 0], tiles[:, 1:-1] = 448, MIDPOINTS
    return tiles * rng.uniform(-3, 3, (len(tiles), 1))


def not_finite(rng: np.random.Generator, tiles: Values, limits: torch.finfo) -> Values:
    """Put NaN or an infinity in every third tile. The tiles beside it must still be right."""
    tiles[::3, 77] = np.resize([np.nan, np.inf, -np.inf], len(tiles[::3]))
    return tiles


@dataclasses.dataclass(frozen=True)
class Recipe(BaseRecipe):
    sizes: Mapping[str, int]  # of `latent` and `rope`, or of `keys`
    # per-token scales in their own tensor or in vLLM's packed bytes, or one scale as a float or a tensor
    fp8: Literal["own", "packed", "float", "tensor"] | None = None
    exponents: bool = False  # with per-token scales: whether they are bytes, one for each 64 channels
    int8: bool = False  # with per-token scales: whether the latent is int8 in place of FP8
    slots: Sequence[int] | int = 7
    pages: tuple[int, ...] = (5, 16)  # the number of pages and the page size, or just the tokens of an unpaged cache
    dtype: torch.dtype = torch.bfloat16
    rope_dtype: torch.dtype = torch.bfloat16  # used when the latent is FP8
    scale_format: str = "ue8m0"
    pattern: Pattern = uneven
    spare_rows: int = 0
    indices: torch.dtype = torch.int64
    views: Mapping[str, View] = dataclasses.field(default_factory=dict)

    def __call__(self, rng: np.random.Generator) -> WriteProblem:
        slots = draw_slots(rng, self.slots, self.pages)
        parts = {"slots": torch.tensor(slots, dtype=self.indices), "scale_format": self.scale_format}
        for name, size in self.sizes.items():
            rows, tiles = len(slots) + self.spare_rows, -(-size // 128)
            values = self.pattern(rng, rng.standard_normal((rows * tiles, 128)), torch.finfo(self.dtype))
            parts[name] = torch.from_numpy(values.reshape(rows, 128 * tiles)[:, :size].copy()).to(self.dtype)
        return WriteProblem(viewed(parts | self._cache(rng), self.views))

    def _cache(self, rng: np.random.Generator) -> dict[str, object]:
        def pool(*sizes: int) -> torch.Tensor:
            return torch.from_numpy(rng.standard_normal((*self.pages, *sizes), np.float32))

        are_keys = "keys" in self.sizes
        if self.fp8 == "packed":
            width = 132 if are_keys else 584 if self.exponents else 656
            packed = torch.from_numpy(rng.integers(0, 256, (*self.pages, width), np.uint8))
            return {PACKED: packed.view(torch.int8) if self.int8 else packed}
        cache: dict[str, object] = {}
        for name, size in self.sizes.items():
            cache[f"cache.{name}"] = pool(size).to(
                (self.rope_dtype if name == "rope" else torch.int8 if self.int8 else FP8) if self.fp8 else self.dtype
            )
        if self.exponents:
            cache["cache.scales"] = pool(-(-self.sizes["latent"] // 512) * 8).abs().mul(20).add(100).to(torch.uint8)
        elif self.fp8 == "own":
            cache["cache.scales"] = pool() if are_keys else pool(self.sizes["latent"] // 128)
        elif self.fp8:
            cache["cache.scales"] = 0.7 if self.fp8 == "float" else torch.tensor(0.7)
        return cache
