"""A problem: the arguments of one call, and the check of its results."""

import abc
import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch

Tensors: TypeAlias = Mapping[str, torch.Tensor]


class Spread(NamedTuple):
    """A tensor with huge strides, for offsets past 2^31. Only its `values` are ever written, and not the gaps."""

    values: torch.Tensor
    strides: tuple[int, ...]
    every: int = 1  # the tensor has this many rows for each row of `values`, and only the first of them holds data


class Alias(NamedTuple):
    """A part that is the same tensor as another part, or as one row of it."""

    name: str
    row: int | None = None

    def within(self, parts: Mapping[str, Any]) -> Any:
        return parts[self.name] if self.row is None else parts[self.name][self.row]


class Problem(abc.ABC):
    """A call and its expected result. Its tensors are on the CPU, and keep their strides and offsets on the device.

    The arguments are given as named parts. A part is an argument of the `Backend` method, a field of one such as
    `cache.k`, or an item of one such as `out.0`.
    """

    inputs: Mapping[str, object]
    """The parts that the call only reads."""
    outputs: Mapping[str, torch.Tensor | Spread] = {}
    """The parts that the call writes in full. Only their layout matters."""
    updated: Mapping[str, torch.Tensor | Spread] = {}
    """The parts that the call changes in place, with their initial values."""
    classes: Mapping[str, Callable[..., object]] = {}
    """The constructor of each argument that has fields."""
    work: int
    """Roughly how many elements a kernel must visit. An interpreter skips problems where this is large."""
    empty: bool = False
    """Whether there is nothing to read, so that no kernel is called."""
    repeatable: bool = True
    """Whether the contract requires repeated calls to give the same `canonical` result."""

    @abc.abstractmethod
    def check(self, results: Tensors) -> None:
        """Raise a `Violation` unless the outputs and updated parts are right. The oracle runs only the first time."""

    def canonical(self, results: Tensors) -> Tensors:
        """Return the results without what may differ between runs, such as the order of top-k positions."""
        return results

    def without_lse(self) -> "Problem":
        """Return the problem for a kernel that has no LSE, which would otherwise decline most cases of attention."""
        return self

    @property
    def written_bytes(self) -> int:
        return sum(plain(part).nbytes for part in [*self.outputs.values(), *self.updated.values()])

    def assemble(self, parts: Mapping[str, object]) -> dict[str, Any]:
        """Return the keyword arguments of the `Backend` method, built from `parts`."""
        arguments: dict[str, Any] = {}
        composites: dict[str, dict[str, object]] = collections.defaultdict(dict)
        for path, part in parts.items():
            name, _, field = path.partition(".")
            (composites[name] if field else arguments)[field or name] = (
                part.within(parts) if isinstance(part, Alias) else part
            )
        for name, fields in composites.items():
            if name in self.classes:
                arguments[name] = self.classes[name](**fields)
            else:
                arguments[name] = tuple(fields[index] for index in sorted(fields, key=int))
        return arguments


def plain(part: Any) -> Any:
    """Return a part as an oracle reads it: a `Spread` without its gaps, and anything else as it is."""
    return part.values if isinstance(part, Spread) else part
