"""The part of a prefill's recipe that makes its sequences and slots."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hal_conformance.harness.problem import Tensors
from hal_conformance.harness.recipe import BaseRecipe
from hal_conformance.harness.views import View

RANDOM_LENGTH = 12  # the most tokens of a sequence whose length is drawn


@dataclasses.dataclass(frozen=True)
class PromptRecipe(BaseRecipe):
    """Slots that no sequence starts from, and the rows of padding, hold NaN."""

    lengths: Sequence[int] | int = (5, 2)  # an int means that many sequences of random lengths, and then padding
    slots: Sequence[int] | None = None  # `state_indices`. By default, distinct slots in random order
    initial: Sequence[int] | bool = True  # `initial_indices`. True repeats `state_indices`, and False passes none
    offsets: Sequence[Any] | None = None  # `checkpoint_offsets`
    checkpoints: Sequence[Any] | None = None  # `checkpoint_indices`. By default, slots of their own
    bounds: Sequence[int] | bool = True  # `cu_seqlens`. True derives it from the lengths, and False passes none
    padding: int = 0  # rows after the last sequence
    pool: int | None = None  # the number of state slots
    dtype: torch.dtype = torch.bfloat16
    # for the tensors whose dtype is not the default
    dtypes: Mapping[str, torch.dtype] = dataclasses.field(default_factory=dict)
    indices: torch.dtype = torch.int32
    pattern: Callable[[Tensors], object] = lambda tensors: None  # changes the tensors in place, while they are fp32
    views: Mapping[str, View] = dataclasses.field(default_factory=dict)

    def _sequences(self, rng: np.random.Generator, longest: int = RANDOM_LENGTH) -> tuple[dict[str, Any], int, int]:
        """Return the index tensors, the number of tokens and the size of the pool."""
        if isinstance(self.lengths, int):
            lengths, tokens = rng.integers(0, longest + 1, self.lengths).tolist(), self.lengths * longest
        else:
            lengths, tokens = self.lengths, sum(self.lengths)
        count, more = len(lengths), 0 if self.offsets is None else np.size(self.offsets)
        free = 1 + rng.permutation(count + more + 1)
        slots = free[:count] if self.slots is None else self.slots
        bounds = np.cumsum([0, *lengths]) if self.bounds is True else self.bounds
        lists = {"cu_seqlens": bounds, "state_indices": slots}
        lists["initial_indices"] = slots if self.initial is True else self.initial
        if self.offsets is not None:
            lists["checkpoint_offsets"] = self.offsets
            lists["checkpoint_indices"] = self.checkpoints or free[count:-1].reshape(np.shape(self.offsets))
        parts = {name: None if x is False else torch.tensor(x, dtype=self.indices) for name, x in lists.items()}
        return parts, tokens + self.padding, len(free) + 1 if self.pool is None else self.pool

    def _spoil(self, tensors: Tensors, per_token: Iterable[str], indices: Mapping[str, Any]) -> None:
        """Apply the pattern, and put NaN in all that the call must not use."""
        self.pattern(tensors)
        origins = [] if indices["initial_indices"] is None else indices["initial_indices"].tolist()
        tensors["state"][[slot for slot in range(len(tensors["state"])) if slot == 0 or slot not in origins]] = math.nan
        rows = torch.arange(len(tensors["out"]))
        bounds = torch.arange(len(rows) + 1) if indices["cu_seqlens"] is None else indices["cu_seqlens"]
        is_used = ((rows[:, None] >= bounds[:-1]) & (rows[:, None] < bounds[1:]) & (indices["state_indices"] > 0)).any(
            1
        )
        for name in per_token:
            tensors[name][~is_used] = math.nan


def normal(rng: np.random.Generator, *shape: int) -> torch.Tensor:
    return torch.from_numpy(rng.standard_normal(shape, np.float32))
