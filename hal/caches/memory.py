"""Where the parts of a cache lie, so that `torch.compile` can update them in place.

Given several inputs that lie in one buffer, torch makes copies to write to them, and refuses altogether if their
dtypes differ. So a compiled graph gets the buffer, as one tensor for all the parts of all the caches in it, and
only the operator makes the views.
"""

import contextlib
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import torch

# By the address of their storage, which they keep alive, and their dtype.
_buffers: weakref.WeakValueDictionary[tuple[int, torch.dtype], torch.Tensor] = weakref.WeakValueDictionary()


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
            buffer = _bytes(buffer, self.dtype.itemsize, torch.int8).view(self.dtype)
        return buffer.as_strided(self.shape, self.strides, start // self.dtype.itemsize)


def locate(parts: Mapping[str, torch.Tensor]) -> dict[str, View]:
    """Views for those of a cache's parts that share a storage, or leave gaps in which other caches may lie."""
    storages = [part.untyped_storage() for part in parts.values()]
    # No part has the buffer's dtype, so torch refuses a graph that writes to a buffer and has such a part as an input
    # too. Were their dtypes the same, it would go on, and under dynamic shapes read the wrong elements.
    byte = torch.uint8 if any(part.dtype == torch.int8 for part in parts.values()) else torch.int8
    return {
        name: View.of(part, _buffer(part, storage, byte), _start(part))
        for (name, part), storage in zip(parts.items(), storages, strict=True)
        if part.numel() and (storages.count(storage) > 1 or not part.is_contiguous())
    }


def _buffer(part: torch.Tensor, storage: torch.UntypedStorage, byte: torch.dtype) -> torch.Tensor:
    if (buffer := _buffers.get(key := (storage._cdata, byte))) is None:
        # In inference mode it would become an inference tensor, which no graph outside that mode may update.
        leaves_mode = torch.is_inference_mode_enabled() and not part.is_inference()
        with torch.inference_mode(False) if leaves_mode else contextlib.nullcontext():
            buffer = _buffers[key] = _bytes(part, storage.nbytes(), byte).detach()
    return buffer


def _bytes(tensor: torch.Tensor, count: int, byte: torch.dtype) -> torch.Tensor:
    """The first of its storage."""
    if tensor.dtype != byte:
        tensor = tensor.as_strided((1,), (1,), 0).view(byte)
    return tensor.as_strided((count,), (1,), 0)


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize
