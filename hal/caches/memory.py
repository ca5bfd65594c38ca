"""Where the parts of a cache lie, so that `torch.compile` can update them in place.

Given several inputs that lie in one buffer, torch makes copies to write to them, and refuses altogether if their
dtypes differ. So a compiled graph gets the buffer, as one tensor for all the parts of all the caches in it, and
only the operator makes the views.
"""

import weakref
from collections.abc import Mapping
from typing import NamedTuple

import torch

# By storage, first byte and end. An entry keeps its storage alive, so no other can take that address.
_buffers: weakref.WeakValueDictionary[tuple[int, int, int], torch.Tensor] = weakref.WeakValueDictionary()


class View(NamedTuple):
    """A tensor, by its place in another."""

    buffer: torch.Tensor
    offset: int  # in bytes, from the buffer's first element
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, part: torch.Tensor, buffer: torch.Tensor, offset: int) -> "View":
        return cls(buffer, offset, part.dtype, tuple(part.shape), part.stride())

    def to(self, dtype: torch.dtype) -> "View":
        """As `Tensor.view(dtype)`, for one that is at least as wide."""
        ratio = dtype.itemsize // self.dtype.itemsize
        if ratio == 1:
            return View(self.buffer, self.offset, dtype, self.shape, self.strides)
        strides = [stride // ratio for stride in self.strides[:-1]]
        return View(self.buffer, self.offset, dtype, (*self.shape[:-1], self.shape[-1] // ratio), (*strides, 1))

    def tensor(self) -> torch.Tensor:
        buffer, start = self.buffer, _start(self.buffer) + self.offset
        if buffer.dtype != self.dtype:
            buffer = _bytes(buffer, 0, self.dtype.itemsize).view(self.dtype)
        return buffer.as_strided(self.shape, self.strides, start // self.dtype.itemsize)


def locate(parts: Mapping[str, torch.Tensor]) -> dict[str, View]:
    """Views for those of a cache's parts that cannot enter a graph as they are."""
    by_storage: dict[int, dict[str, torch.Tensor]] = {}
    for name, part in parts.items():
        if part.numel():
            by_storage.setdefault(part.untyped_storage()._cdata, {})[name] = part
    views = {}
    for together in by_storage.values():
        first = next(iter(together.values()))
        if len(together) > 1 or not first.is_contiguous():
            buffer = _buffer(first, *_span(list(together.values())))
            views |= {name: View.of(part, buffer, _start(part) - _start(buffer)) for name, part in together.items()}
    return views


def offer(tensor: torch.Tensor) -> None:
    """Let the engine's own tensor be the buffer of caches that fill it, as it may enter the same graph."""
    if tensor.dtype == torch.uint8 and tensor.is_contiguous():
        start = tensor.storage_offset()
        _buffers.setdefault((tensor.untyped_storage()._cdata, start, start + tensor.nbytes), tensor)


def _span(parts: list[torch.Tensor]) -> tuple[int, int]:
    """The bytes that the parts fill, or the whole storage if they leave gaps, in which other caches may lie."""
    start, end = min(map(_start, parts)), max(map(_end, parts))
    return (start, end) if end - start == sum(p.nbytes for p in parts) else (0, parts[0].untyped_storage().nbytes())


def _buffer(part: torch.Tensor, start: int, end: int) -> torch.Tensor:
    """torch compares the offsets of inputs in elements, whatever their dtypes, so a share of a storage is in bytes."""
    storage = part.untyped_storage()
    if (buffer := _buffers.get(key := (storage._cdata, start, end))) is None:
        buffer = part._base
        if buffer is None or not (buffer.is_contiguous() and buffer.nbytes == end - start == storage.nbytes()):
            buffer = _bytes(part, start, end).detach()
        _buffers[key] = buffer
    return buffer


def _bytes(tensor: torch.Tensor, start: int, end: int) -> torch.Tensor:
    """Those of its storage."""
    if tensor.dtype != torch.uint8:
        tensor = tensor.as_strided((1,), (1,), 0).view(torch.uint8)
    return tensor.as_strided((end - start,), (1,), start)


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _end(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return _start(tensor) + (last + 1) * tensor.itemsize
