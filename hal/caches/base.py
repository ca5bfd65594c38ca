"""What all kinds of cache have in common."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import torch

from hal.caches import memory
from hal.errors import InvalidInput
from hal.validation import FLOATS, FP8, INT8, check_tensor, integer, interned, is_tracing, key_of, states_of

STORED = (*FLOATS, FP8)


class _Key(NamedTuple):
    tensors: list[torch.Tensor]
    states: object
    key: Hashable


@dataclasses.dataclass(frozen=True, eq=False)
class Cache:
    """The base of the caches. A part has the axes `[pages, page_size]`, or `[tokens]` if unpaged, and then its own."""

    _PARTS: ClassVar[tuple[str, ...]]  # its fields, without any that a subclass adds
    _OWN_AXES: ClassVar[tuple[str, ...]]  # those of the first
    _DTYPES: ClassVar[tuple[torch.dtype, ...]] = STORED  # what the first may be
    _views: ClassVar[Mapping[str, memory.View]] = {}  # an instance has its own for the parts that need one
    _known: ClassVar[_Key | None] = None  # an instance has its own after its first call

    def __post_init__(self) -> None:
        """Locate the parts for `torch.compile`. Inside a graph, torch knows each view's base already."""
        if not is_tracing() and not self._first.is_meta and (views := memory.locate(self.stored())):
            object.__setattr__(self, "_views", views)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what depends on addresses, as a copy's parts lie elsewhere."""
        return {name: value for name, value in vars(self).items() if name not in ("_views", "_known")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Cache.__post_init__(self)

    @property
    def _first(self) -> torch.Tensor:
        first: torch.Tensor = getattr(self, self._PARTS[0])
        return first

    @property
    def device(self) -> torch.device:
        return self._first.device

    @property
    def shape(self) -> torch.Size:
        """The shape of its first part."""
        shape: torch.Size = getattr(self, self._PARTS[0]).shape
        return shape

    @property
    def dtype(self) -> torch.dtype:
        return self._first.dtype

    @property
    def is_fp8(self) -> bool:
        return self._first.dtype == FP8

    @property
    def is_int8(self) -> bool:
        return self._first.dtype == INT8

    @property
    def is_quantized(self) -> bool:
        """Whether it stores `x / scale`, in FP8 or int8."""
        return self._first.dtype in (FP8, INT8)

    @property
    def is_paged(self) -> bool:
        axes: int = getattr(self, self._PARTS[0]).ndim
        return axes == len(self._OWN_AXES) + 2

    @property
    def pages(self) -> int:
        """A cache that is not paged counts as one with pages of one token."""
        return self.shape[0]

    @property
    def page_size(self) -> int:
        return self.shape[1] if self.is_paged else 1

    def check_values(self) -> None:
        """Validate the scales that lie on the device and serve all tokens. This syncs."""

    def dispatch_key(self) -> Hashable:
        """Return all that validation and the choice of a kernel may depend on. It is kept until a part changes."""
        if (known := self._known) is None or states_of(known.tensors) != known.states:
            parts = [getattr(self, name) for name in self._PARTS]
            tensors = [part for part in parts if isinstance(part, torch.Tensor)]
            known = _Key(tensors, states_of(tensors), interned((type(self), self._arrangement(), *map(key_of, parts))))
            object.__setattr__(self, "_known", known)
        return known.key

    def _arrangement(self) -> Hashable:
        """Return what a kernel may ask about the parts' places relative to each other."""
        return None

    def layout_key(self) -> Hashable:
        """Return what `dispatch_key` last did. None of a cache's sizes changes from step to step."""
        return self.dispatch_key() if self._known is None else self._known.key

    def stored(self) -> dict[str, torch.Tensor]:
        """Return the parts that hold something for each token, by name."""
        raise NotImplementedError

    def _cut_from(self, packed: torch.Tensor, **pieces: tuple[torch.Tensor, int]) -> Self:
        """Record where the parts lie in `packed`. Inside a graph, a view in another dtype would be a copy.

        For each part: the piece of `packed` that it reinterprets, and the byte at which that begins.
        """
        if is_tracing():
            parts = self.stored()
            views = {name: memory.View.of(raw, packed, at).to(parts[name].dtype) for name, (raw, at) in pieces.items()}
            object.__setattr__(self, "_views", views)
        return self

    def _with_pages(self, part: torch.Tensor) -> torch.Tensor:
        return part if self.is_paged else part[:, None]

    def _check_first(self) -> None:
        name = self._PARTS[0]
        check_tensor(name, self._first, self._DTYPES, None)
        if self._first.ndim - len(self._OWN_AXES) not in (1, 2) or 0 in self._first.shape[1:]:
            own = ", ".join(self._OWN_AXES)
            raise InvalidInput(
                f"{name} must have shape [pages, page_size, {own}] or [tokens, {own}], got {list(self._first.shape)}"
            )

    def _check_given_if_quantized(self, name: str, scale: object) -> None:
        if (scale is None) == self.is_quantized:
            wanted = "given for" if self.is_quantized else "None for"
            got = "a tensor" if isinstance(scale, torch.Tensor) else repr(scale)
            raise InvalidInput(f"{name} must be {wanted} a cache of {self.dtype}, got {got}")


def check_scale_values(name: str, scale: object) -> None:
    if isinstance(scale, torch.Tensor) and not ((scale > 0) & scale.isfinite()).all():
        raise InvalidInput(f"{name} must be finite and above 0, got {scale.tolist()}")


def paged_shape(
    tokens: int, page_size: int, dtype: torch.dtype, allowed: tuple[torch.dtype, ...] = STORED
) -> tuple[int, int]:
    """The first two axes of a new cache."""
    if dtype not in allowed:
        raise InvalidInput(f"dtype must be {' or '.join(map(str, allowed))}, got {dtype!r}")
    page_size = integer("page_size", page_size, 1)
    return -(-integer("tokens", tokens, 0, math.inf) // page_size), page_size


def without_head_axis(packed: Any) -> torch.Tensor:
    """View a packed cache as `[pages, page_size, width]` or `[tokens, width]`. Some engines add a head axis of 1."""
    check_tensor("the packed cache", packed, (*STORED, INT8, torch.uint8), None)
    if packed.ndim not in (2, 3) and (packed.ndim != 4 or packed.shape[2] != 1):
        raise InvalidInput(f"the packed cache must have shape [pages, page_size, width], got {list(packed.shape)}")
    result: torch.Tensor = packed[:, :, 0] if packed.ndim == 4 else packed
    return result


def reinterpret(raw: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """View bytes as wider elements."""
    offset = 0 if is_tracing() else raw.storage_offset()  # which a graph cannot ask for
    if raw.stride(-1) != 1 or any(step % dtype.itemsize != 0 for step in (offset, *raw.stride()[:-1])):
        raise InvalidInput(
            "the packed cache must have contiguous rows that start at multiples of 4 bytes, "
            f"got strides {raw.stride()} and an offset of {offset}"
        )
    return raw.view(dtype)
