"""The recipe of a `chunked_kda` call. Its tensors are drawn as `recurrent_kda`'s are."""

import dataclasses

import numpy as np

from hal_conformance.chunked_kda.problem import ChunkedKDAProblem
from hal_conformance.harness.views import viewed
from hal_conformance.recurrent_kda.problem import PER_TOKEN
from hal_conformance.recurrent_kda.recipe import arrange, draw
from hal_conformance.state_slots.recipe import PromptRecipe


@dataclasses.dataclass(frozen=True)
class Recipe(PromptRecipe):
    heads: int = 1
    group: int = 1  # how many heads of v share one of q and k
    head_gate: bool = False
    sizes: tuple[int, int] = (32, 16)  # K and V
    lower_bound: float | None = -5.0
    bias: bool = True
    slowness: float = 3.0  # taken off the raw gates, so that a state outlasts a chunk
    fused: bool = False  # whether q, k and v are columns of one buffer
    leading_axis: bool = False

    def __call__(self, rng: np.random.Generator) -> ChunkedKDAProblem:
        indices, tokens, pool = self._sequences(rng)
        tensors = draw(self, rng, tokens, pool)
        tensors["raw_g"] -= self.slowness
        self._spoil(tensors, PER_TOKEN, indices)
        parts = arrange(self, tensors) | indices | {"lower_bound": self.lower_bound}
        return ChunkedKDAProblem(viewed(parts, self.views))
