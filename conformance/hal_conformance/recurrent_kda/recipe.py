"""The recipe of a `recurrent_kda` call. Slots that no sequence starts from, and rows of no sequence, hold NaN."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hal_conformance.harness.problem import Tensors
from hal_conformance.harness.recipe import BaseRecipe
from hal_conformance.harness.views import View, viewed
from hal_conformance.recurrent_kda.problem import PER_TOKEN, KDAProblem
from hal_conformance.state_slots.recipe import normal


@dataclasses.dataclass(frozen=True)
class Recipe(BaseRecipe):
    # an int means that many sequences of random lengths, padded to `steps` rows each
    lengths: Sequence[int] | int = (3, 2)
    steps: int | None = 3  # the width of `state_indices`. With None it is a vector, and there are no accepted counts
    slots: Sequence[Any] | None = None  # `state_indices`. By default, distinct slots in random order
    accepted: Sequence[int] | bool = True  # the accepted counts. True draws them at random, and False passes none
    bounds: Sequence[int] | bool = True  # `cu_seqlens`. True derives it from the lengths, and False passes none
    padding: int = 0  # rows after the last sequence
    pool: int | None = None  # the number of state slots
    heads: int = 1
    group: int = 1  # how many heads of v share one of q and k
    head_gate: bool = False
    sizes: tuple[int, int] = (128, 8)  # K and V
    lower_bound: float | None = -5.0
    bias: bool = True
    dtype: torch.dtype = torch.bfloat16
    # for the tensors whose dtype is not the default
    dtypes: Mapping[str, torch.dtype] = dataclasses.field(default_factory=dict)
    indices: torch.dtype = torch.int32
    pattern: Callable[[Tensors], object] = lambda tensors: None  # changes the tensors in place, while they are fp32
    fused: bool = False  # whether q, k and v are columns of one buffer
    leading_axis: bool = False
    views: Mapping[str, View] = dataclasses.field(default_factory=dict)

    def __call__(self, rng: np.random.Generator) -> KDAProblem:
        width = self.steps or 1
        if isinstance(self.lengths, int):
            lengths, tokens = rng.integers(0, width + 1, self.lengths).tolist(), self.lengths * width
        else:
            lengths, tokens = self.lengths, sum(self.lengths)
        bounds = np.cumsum([0, *lengths]).tolist() if isinstance(self.bounds, bool) else self.bounds
        accepted = rng.integers(1, width + 1, len(lengths)) if isinstance(self.accepted, bool) else self.accepted
        has_counts = self.accepted is not False and self.steps is not None
        pool = len(lengths) * width + 2 if self.pool is None else self.pool
        slots = 1 + rng.permutation(pool - 1)[: len(lengths) * width] if self.slots is None else self.slots
        table = np.reshape(slots, (len(lengths), width))

        tensors = draw(self, rng, tokens + self.padding, pool)
        self.pattern(tensors)
        columns = np.clip(accepted, 1, width) - 1 if has_counts else np.zeros(len(lengths), int)
        origins = table[np.arange(len(lengths)), columns]
        tensors["state"][sorted(set(range(pool)) - set(origins[origins > 0]))] = math.nan
        rows = torch.arange(tokens + self.padding)
        for name in PER_TOKEN:
            tensors[name][(rows < min(bounds)) | (rows >= max(bounds))] = math.nan

        vectors = {
            "state_indices": table if self.steps else table[:, 0],
            "cu_seqlens": None if self.bounds is False else bounds,
            "num_accepted_tokens": accepted if has_counts else None,
        }
        parts = {name: None if x is None else torch.tensor(x, dtype=self.indices) for name, x in vectors.items()}
        return KDAProblem(viewed(arrange(self, tensors) | parts | {"lower_bound": self.lower_bound}, self.views))


def draw(recipe: Any, rng: np.random.Generator, tokens: int, pool: int) -> dict[str, torch.Tensor]:
    """Draw the tensors in fp32. Most channels decay slowly, or the initial state would hardly affect the result."""
    heads, (keys, values) = recipe.heads, recipe.sizes
    channels = [] if recipe.head_gate else [keys]
    return {
        "q": normal(rng, tokens, heads // recipe.group, keys),
        "k": normal(rng, tokens, heads // recipe.group, keys),
        "v": normal(rng, tokens, heads, values),
        "raw_g": 2 * normal(rng, tokens, heads, *channels) - 3,
        "raw_beta": 2 * normal(rng, tokens, heads),
        "A_log": normal(rng, heads) / 2,
        "dt_bias": normal(rng, heads * math.prod(channels)),
        "state": normal(rng, pool, heads, values, keys),
        "out": torch.empty(tokens, heads, values),
    }


def arrange(recipe: Any, tensors: Tensors) -> dict[str, Any]:
    """Give the tensors of `draw` the recipe's dtypes and layout."""
    activations = (*PER_TOKEN, "out")
    dtypes = {**dict.fromkeys(activations, recipe.dtype), **recipe.dtypes}
    parts: dict[str, Any] = {name: x.to(dtypes.get(name, torch.float32)) for name, x in tensors.items()}
    if recipe.fused:
        flat = [parts[name].flatten(1) for name in "qkv"]
        columns = torch.cat(flat, 1).split([x.shape[1] for x in flat], 1)
        parts |= {name: x.view(parts[name].shape) for name, x in zip("qkv", columns, strict=True)}
    if recipe.leading_axis:
        parts |= {name: parts[name][None] for name in activations}
    return parts if recipe.bias else parts | {"dt_bias": None}
