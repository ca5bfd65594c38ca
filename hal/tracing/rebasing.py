"""An operator that writes to a view gets the view's base instead, and makes the view itself.

torch would do the same for it, through `as_strided`. But Inductor takes an offset that depends on a dynamic size for 0,
so that `KVCache(kv[0], kv[1])` would have its values written over its keys. As a plain operand, the offset survives.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch

NO_VIEW = -1


def to_bases(written: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[int]]:
    """While torch functionalizes a graph: the bases, and for each view its rank, offset, sizes and strides."""
    from torch._higher_order_ops.auto_functionalize import get_base

    bases, places = [], []
    for tensor in written:
        if (base := get_base(tensor)) is None:
            places.append(NO_VIEW)
        else:
            places += [tensor.ndim, tensor.storage_offset() - base.storage_offset(), *tensor.shape, *tensor.stride()]
        bases.append(tensor if base is None else base)
    return bases, places


def to_views(bases: Sequence[torch.Tensor], places: Sequence[int]) -> list[torch.Tensor]:
    numbers = iter(places)
    return [_view(base, numbers) for base in bases]


def _view(base: torch.Tensor, numbers: Iterator[int]) -> torch.Tensor:
    if (rank := next(numbers)) == NO_VIEW:
        return base
    offset, *layout = itertools.islice(numbers, 1 + 2 * rank)
    return base.as_strided(layout[:rank], layout[rank:], base.storage_offset() + offset)
