"""What an operation tells the suite about one call."""

import abc
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch

Tensors: TypeAlias = Mapping[str, torch.Tensor]


class Spread(NamedTuple):
    """A tensor with strides so large that the memory between its elements must stay untouched."""

    values: torch.Tensor
    strides: tuple[int, ...]


class Problem(abc.ABC):
    """A call and its right answer. Its tensors are on the CPU, and reach the device with their strides and offsets."""

    inputs: Mapping[str, object]
    """The arguments of the `Backend` method that it only reads, by name."""
    outputs: Mapping[str, torch.Tensor | Spread]
    """The arguments that it writes. Only their layout counts."""
    work: int
    """About how many elements a kernel must visit."""
    repeatable: bool = True
    """Whether the contract allows only one `canonical` result from a kernel."""

    @abc.abstractmethod
    def check(self, results: Tensors) -> None:
        """Raise a `Violation` unless the outputs are right. The oracle's answer is worked out only once."""

    def canonical(self, results: Tensors) -> Tensors:
        """The outputs, rid of what may differ between runs."""
        return results
