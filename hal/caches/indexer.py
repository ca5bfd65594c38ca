"""The cache of the sparse indexer: one key per token, shared by the indexer's heads."""

import dataclasses

import torch

from hal.caches.base import Cache, paged_shape, reinterpret, without_head_axis
from hal.errors import InvalidInput
from hal.validation import FP8, check_shape, check_tensor, integer


@dataclasses.dataclass(frozen=True, eq=False)
class IndexerCache(Cache):
    """`keys [pages, page_size, D]`, or `[tokens, D]` if not paged.

    Keys of `float8_e4m3fn` store `x / scale`, with an fp32 scale for each: `[pages, page_size]` or `[tokens]`.
    """

    keys: torch.Tensor
    scales: torch.Tensor | None = None

    _PARTS = ("keys", "scales")
    _OWN_AXES = ("D",)

    def __post_init__(self) -> None:
        self._check_first()
        self._check_given_if_quantized("scales", self.scales)
        if self.scales is not None:
            check_tensor("scales", self.scales, (torch.float32,), self.device)
            check_shape("scales", self.scales, *self.keys.shape[:-1])
        super().__post_init__()

    @classmethod
    def from_packed(cls, packed: torch.Tensor, *, head_size: int = 128) -> "IndexerCache":
        """Views of vLLM's uint8 `[pages, page_size, 132]`. A page holds all its FP8 keys, and then their scales."""
        packed = without_head_axis(packed)
        check_tensor("the packed cache", packed, (torch.uint8, FP8), None)
        check_shape("the packed cache", packed, "pages", "page_size", integer("head_size", head_size, 1) + 4)
        if not packed[:1].is_contiguous():
            raise InvalidInput(f"the packed cache must have contiguous pages, got strides {packed.stride()}")
        page_size = integer("the packed cache's page size", packed.shape[1], 1)
        keys, scales = packed.view(torch.uint8).flatten(1).split([page_size * head_size, page_size * 4], 1)
        keys = keys.unflatten(1, (page_size, head_size))
        cache = cls(keys.view(FP8), reinterpret(scales, torch.float32))
        return cache._cut_from(packed, keys=(keys, 0), scales=(scales, page_size * head_size))

    @property
    def head_size(self) -> int:
        return self.keys.shape[-1]

    def stored(self) -> dict[str, torch.Tensor]:
        return {"keys": self.keys} if self.scales is None else {"keys": self.keys, "scales": self.scales}

    def paged(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Views of the keys and any scales that always start with the axes `[pages, page_size]`."""
        return self._with_pages(self.keys), None if self.scales is None else self._with_pages(self.scales)


def allocate(tokens: int, page_size: int, head_size: int, dtype: torch.dtype, device: torch.device) -> IndexerCache:
    shape, head_size = paged_shape(tokens, page_size, dtype), integer("head_size", head_size, 1)
    if dtype == FP8 and head_size % 4 == 0:
        packed = torch.zeros(*shape, head_size + 4, dtype=torch.uint8, device=device)
        return IndexerCache.from_packed(packed, head_size=head_size)
    keys = torch.zeros(*shape, head_size, dtype=dtype, device=device)
    return IndexerCache(keys, keys.new_zeros(shape, dtype=torch.float32) if dtype == FP8 else None)
