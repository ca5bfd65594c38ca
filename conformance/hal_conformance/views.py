"""The same values in awkward memory. The gaps hold poison."""

from collections.abc import Callable
from typing import TypeAlias

import torch

from hal_conformance.memory import poison
from hal_conformance.problem import Spread

View: TypeAlias = Callable[[torch.Tensor], torch.Tensor | Spread]


def padded(before: int, after: int, step: int = 1) -> View:
    """Every `step`-th element of a longer last axis."""

    def view(tensor: torch.Tensor) -> torch.Tensor:
        span = tensor.shape[-1] * step
        buffer = poison(tensor.new_empty(*tensor.shape[:-1], before + span + after))
        return buffer[..., before : before + span : step].copy_(tensor)

    return view


def transposed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mT.contiguous().mT


def broadcast(axis: int) -> View:
    """The first slice along `axis`, repeated with a stride of 0."""
    return lambda tensor: tensor.narrow(axis, 0, 1).clone().expand_as(tensor)


def folded(rows: int, inner: View = lambda tensor: tensor) -> View:
    """A vector as a matrix."""
    return lambda tensor: inner(tensor.view(rows, -1))


def spread(*strides: int) -> View:
    return lambda tensor: Spread(tensor, strides)
