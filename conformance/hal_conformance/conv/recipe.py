"""The recipes of `chunked_conv` and `recurrent_conv`. The rows of a slot that are not its history hold NaN."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hal_conformance.conv.problem import ConvProblem
from hal_conformance.harness.views import viewed
from hal_conformance.state_slots.recipe import PromptRecipe, normal


@dataclasses.dataclass(frozen=True)
class Recipe(PromptRecipe):
    channels: int = 24
    width: int = 4
    steps: int = 3  # Q: a slot has W - 2 + Q rows
    bias: bool = False
    activation: str | None = "silu"

    def __call__(self, rng: np.random.Generator) -> ConvProblem:
        indices, tokens, pool = self._sequences(rng)
        tensors = self._draw(rng, indices, tokens, pool)
        tensors["state"][:, self.width - 1 :] = math.nan
        return self._problem(tensors, indices)

    def _draw(self, rng: np.random.Generator, indices: Mapping[str, Any], tokens: int, pool: int) -> dict[str, Any]:
        tensors = {
            "x": normal(rng, tokens, self.channels),
            "weight": normal(rng, self.channels, self.width),
            "bias": normal(rng, self.channels),
            "state": normal(rng, pool, self.width - 2 + self.steps, self.channels),
            "out": torch.empty(tokens, self.channels),
        }
        self._spoil(tensors, ["x"], indices)
        return tensors

    def _problem(self, tensors: Mapping[str, torch.Tensor], indices: Mapping[str, Any]) -> ConvProblem:
        parts: dict[str, Any] = {name: x.to(self.dtypes.get(name, self.dtype)) for name, x in tensors.items()}
        parts |= {"bias": parts["bias"] if self.bias else None, "activation": self.activation}
        return ConvProblem(viewed({**parts, **indices}, self.views))


@dataclasses.dataclass(frozen=True)
class DecodeRecipe(Recipe):
    lengths: Sequence[int] | int = (3, 2)
    accepted: Sequence[int] | bool = True  # the accepted counts. True draws them at random, and False passes none

    def __call__(self, rng: np.random.Generator) -> ConvProblem:
        indices, tokens, pool = self._sequences(rng, self.steps)
        tensors, slots = self._draw(rng, indices, tokens, pool), indices.pop("initial_indices").tolist()
        drawn = rng.integers(1, self.steps + 1 if self.accepted else 2, len(slots)).tolist()
        counts = drawn if isinstance(self.accepted, bool) else self.accepted
        for slot, count in zip(slots, counts, strict=True):
            if 0 < slot < pool:
                first = min(max(count, 1), self.steps) - 1
                tensors["state"][slot, :first] = tensors["state"][slot, first + self.width - 1 :] = math.nan
        indices["num_accepted_tokens"] = None if self.accepted is False else torch.tensor(counts, dtype=self.indices)
        return self._problem(tensors, indices)
