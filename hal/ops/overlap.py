"""Rejecting an `out=` that shares memory with another tensor of its call.

Kernels write some output rows while they still read inputs for other rows, so even `out=q` is unsafe. Only
`merge_attention` may overwrite one of its partial results, and `find_prefixes` its batch's `prefix_lens`. Views that
interleave in one buffer without sharing an element are valid.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from hal.errors import InvalidInput
from hal.ops.tensors import field_of, getter, named_tensors

MAY_ALIAS = {"out": "outs", "lse": "lses"}  # for each output, the input of `merge_attention` that it may overwrite
MAX_WORK = 1 << 20  # bounds `np.shares_memory`, which needs only a few steps for sliced and permuted views
MAX_DISTANCES = 1024


class Layout(NamedTuple):
    """A tensor's shape, and its strides in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # 0 for an axis of 1, whose stride means nothing
    itemsize: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        return cls(tuple(tensor.shape), tuple(step * tensor.itemsize * (n > 1) for n, step in axes), tensor.itemsize)

    @property
    def span(self) -> int:
        """The bytes from the start of the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        return sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)) + self.itemsize


@functools.lru_cache(MAX_DISTANCES)
def share_bytes(first: Layout, second: Layout, distance: int) -> bool:
    """Return whether two tensors have a byte in common, if the second starts `distance` bytes after the first."""
    if not (first.span and second.span and -second.span < distance < first.span):
        return False
    start = 1 + second.span  # numpy takes no null address
    try:
        return np.shares_memory(_array(first, start), _array(second, start + distance), MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _array(layout: Layout, address: int) -> np.ndarray[Any, Any]:
    """Return an array with that layout, for numpy to reason about. It has no memory and must never be read."""
    interface = {"shape": layout.shape, "strides": layout.strides, "typestr": f"|V{layout.itemsize}"}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface | {"data": (address, True), "version": 3}))


def check_disjoint(name: str, output: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    """Raise `InvalidInput` if an output shares memory with another tensor, unless a merge may overwrite that one."""
    if output.is_meta:
        return
    own, distance = Layout.of(output), other.data_ptr() - output.data_ptr()
    if not share_bytes(own, Layout.of(other), distance):
        return
    if other_name == "batch.prefix_lens" and not distance and Layout.of(other) == own:
        return  # no other operation has an output of that shape
    if field_of(other_name) != MAY_ALIAS.get(name):
        raise InvalidInput(f"{name} must not share memory with {other_name}")
    if other.ndim > output.ndim:
        for index, part in enumerate(other):
            check_disjoint(name, output, f"{other_name}[{index}]", part)
    elif distance or Layout.of(other) != own:
        raise InvalidInput(f"{name} must be exactly {other_name} or share no memory with it")


class OverlapGuard:
    """Checks the outputs of calls whose records have the same tensors as `first`."""

    def __init__(self, first: Any) -> None:
        self._names = list(named_tensors({name: value for name, value in first._asdict().items() if name != "result"}))
        self._get = getter(self._names)
        outputs = [index for index, name in enumerate(self._names) if name in MAY_ALIAS]
        everything = range(len(self._names))
        self._others = {own: [other for other in everything if other < own or other not in outputs] for own in outputs}

    def around(self, first: Any, function: Callable[[Any], None]) -> Callable[[Any], None]:
        """Wrap a kernel's function, for the calls with the dispatch key of `first`.

        Such calls have the same shapes and strides, so overlap depends only on the distance between two addresses. One
        subtraction clears most pairs. The exact test runs once for each distance at which two tensors interleave.
        """
        get, names = self._get, self._names
        spans = [tensor.nbytes if tensor.is_contiguous() else Layout.of(tensor).span for tensor in get(first)]
        # For each output: the other tensors, each with the range of distances at which their address ranges intersect.
        pairs = [(own, [(i, -spans[i], spans[own]) for i in others]) for own, others in self._others.items()]
        valid: set[tuple[int, int, int]] = set()

        def guarded(call: Any) -> None:
            tensors = get(call)
            for own, others in pairs:
                start = tensors[own].data_ptr()
                for other, low, high in others:
                    if low < (gap := tensors[other].data_ptr() - start) < high and (own, other, gap) not in valid:
                        check_disjoint(names[own], tensors[own], names[other], tensors[other])
                        if len(valid) >= MAX_DISTANCES:
                            valid.clear()
                        valid.add((own, other, gap))
            function(call)

        return guarded
