"""Functions that give a tensor an awkward memory layout, mostly with the same values. Gaps hold poison."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from hal_conformance.harness.memory import poison
from hal_conformance.harness.problem import Spread

View: TypeAlias = Callable[[torch.Tensor], torch.Tensor | Spread]


def padded(before: int, after: int, step: int = 1, axis: int = -1) -> View:
    """Store the tensor in every `step`-th element of a longer axis, with padding `before` and `after` it."""

    def view(tensor: torch.Tensor) -> torch.Tensor:
        shape, span = list(tensor.shape), tensor.shape[axis] * step
        shape[axis] = before + span + after
        buffer = poison(tensor.new_empty(shape)).movedim(axis, -1)
        return buffer[..., before : before + span : step].movedim(-1, axis).copy_(tensor)

    return view


STRIDED = padded(1, 0, step=3)  # neither aligned nor contiguous


def padded_pages(after: int) -> View:
    """Keep each page contiguous, and put that many elements after it."""

    def view(tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.shape[1:].numel()
        return poison(tensor.new_empty(len(tensor), size + after))[:, :size].view(tensor.shape).copy_(tensor)

    return view


def swapped(first: int, second: int) -> View:
    """Swap the order of two axes in memory."""
    return lambda tensor: tensor.transpose(first, second).contiguous().transpose(first, second)


def transposed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mT.contiguous().mT


def broadcast(axis: int) -> View:
    """Repeat the first slice along `axis` with a stride of 0."""
    return lambda tensor: tensor.narrow(axis, 0, 1).clone().expand_as(tensor)


def folded(rows: int, inner: View = lambda tensor: tensor) -> View:
    """Reshape a vector to a matrix of `rows` rows, then apply `inner`."""
    return lambda tensor: inner(tensor.view(rows, -1))


def spread(*strides: int) -> View:
    """Give the tensor these strides, which may be huge."""
    return lambda tensor: Spread(tensor, strides)


def sparse_rows(every: int) -> View:
    """Store the rows `every` rows apart in a huge contiguous tensor, whose other rows are never touched."""
    return lambda tensor: Spread(tensor, tensor.stride(), every)


def changed(values: Mapping[int, int]) -> View:
    """Replace some elements of a vector. `values` maps an index to its new value."""

    def view(vector: torch.Tensor) -> torch.Tensor:
        return vector.index_put((torch.tensor(list(values)),), vector.new_tensor(list(values.values())))

    return view


def stated(value: Any) -> View:
    """Replace the part with `value`."""
    return lambda _: value


def viewed(parts: Mapping[str, Any], views: Mapping[str, View]) -> dict[str, Any]:
    """Return `parts` with each of `views` applied to the part of its name."""
    return {**parts, **{name: view(parts[name]) for name, view in views.items()}}
