"""The masks of test calls: the key ranges of real models and awkward ones, and draft trees."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch

Ranges: TypeAlias = Callable[[torch.Tensor, int], tuple[torch.Tensor, torch.Tensor]]
"""From the positions of a sequence's queries and its length, to the start and the end of each query's keys."""


def chunks(size: int) -> Ranges:
    """Llama 4's chunked-local attention."""
    return lambda positions, _: (positions // size * size, positions + 1)


def images(period: int, size: int, window: int | None = None, overrides_window: bool = False) -> Ranges:
    """Gemma's: the last `size` of every `period` tokens are an image, whose tokens see each other."""

    def ranges(positions: torch.Tensor, _: int) -> tuple[torch.Tensor, torch.Tensor]:
        image_end = (positions // period + 1) * period
        in_image = positions >= image_end - size
        starts = torch.zeros_like(positions) if window is None else positions - window + 1
        if overrides_window:
            starts = starts.minimum((image_end - size).where(in_image, positions))
        return starts, image_end.where(in_image, positions + 1)

    return ranges


def scattered(positions: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Ranges in the last three quarters, in no order. Some are empty or reversed, and some end past the sequence."""
    rng = np.random.default_rng([length, len(positions)])
    starts = length // 4 + torch.from_numpy(rng.integers(0, length - length // 4 + 1, len(positions)))
    return starts, starts + torch.from_numpy(rng.integers(-length // 8 - 1, length // 2 + 2, len(positions)))


def far_outside(limit: int = 2**31 - 1) -> Ranges:
    """Ranges with ends at `-limit` and `limit`, which in turn hold all keys, the last ten, and none."""

    def ranges(positions: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        choices = torch.tensor([[-limit, limit], [length - 10, limit], [limit, limit], [-limit, -limit]])
        starts, ends = choices[(positions + length) % 4].unbind(1)
        return starts, ends

    return ranges


def empty(positions: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.full_like(positions, length // 2), torch.full_like(positions, length // 2)


def tree(queries: int, width: int, length: int) -> torch.Tensor:
    """Return one sequence's rows of a tree mask: each node and its ancestors, or any bits if the tree does not fit."""
    rng = np.random.default_rng([queries, length])
    mask = torch.from_numpy(rng.random((queries, width)) < 0.5)
    if queries <= width:
        mask[:, :queries] = torch.eye(queries, dtype=torch.bool)
        for node in range(1, queries):
            mask[node, :queries] |= mask[rng.integers(node), :queries]
    return mask
