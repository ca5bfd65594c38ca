"""The cache of multi-head latent attention: one row per token, shared by all heads."""

import dataclasses
from typing import Any

import torch

from hal.caches.base import STORED, Cache, check_scale_values, paged_shape, reinterpret, without_head_axis
from hal.errors import InvalidInput
from hal.validation import FLOATS, FP8, INT8, Scale, check_scale, check_shape, check_tensor, flag, integer

FP8_TILE = 128  # channels of an FP8 latent that share a scale
EXPONENT_TILE = 64  # channels that share an exponent byte
V4_LATENT, V4_ROPE, V4_ROW_BYTES = 448, 64, 584


@dataclasses.dataclass(frozen=True, eq=False)
class MLACache(Cache):
    """`latent [pages, page_size, Dc]` and `rope [pages, page_size, Dr]`, or `[tokens, D]` if not paged. Dr may be 0.

    A part of `float8_e4m3fn` stores `x / scale`. There are three such formats:

    - One scale above 0, a float or fp32 `[]`, for the latent, and for `rope` if that is FP8 too.
    - fp32 `[pages, page_size, Dc / 128]`: a scale for each 128 channels of each latent. `rope` is not FP8.
    - uint8 `[pages, page_size, Dc / 64]`, padded with zeros to a multiple of 8: a byte e scales 64 channels by
      `2^(e - 127)`. `rope` is not FP8.

    An int8 latent has the second form of scales.
    """

    latent: torch.Tensor
    rope: torch.Tensor
    scales: Scale | None = None

    _PARTS = ("latent", "rope", "scales")
    _OWN_AXES = ("Dc",)
    _DTYPES = (*STORED, INT8)

    def __post_init__(self) -> None:
        self._check_first()
        self._check_given_if_quantized("scales", self.scales)
        tokens = self.latent.shape[:-1]
        if (tile_scales := self.tile_scales) is not None and self.has_exponents:
            check_tensor("scales", tile_scales, (torch.uint8,), self.device)
            check_shape("scales", tile_scales, *tokens, exponent_bytes(self.latent_size))
        elif tile_scales is not None:
            check_tensor("scales", tile_scales, (torch.float32,), self.device)
            check_shape("scales", tile_scales, *tokens, _tiles(self.latent_size))
        elif self.is_int8:
            raise InvalidInput(f"scales must have shape {[*tokens, _tiles(self.latent_size)]} for a latent of int8")
        elif self.scales is not None:
            check_scale("scales", self.scales, self.device, positive=True)
        allowed = (self.dtype,) if not self.is_quantized else STORED if tile_scales is None else FLOATS
        check_tensor("rope", self.rope, allowed, self.device)
        check_shape("rope", self.rope, *tokens, "Dr")
        super().__post_init__()

    @classmethod
    def from_packed(
        cls,
        packed: torch.Tensor,
        scales: Scale | None = None,
        *,
        latent_size: int | None = None,
        rope_size: int = 64,
        scales_last: bool = False,
    ) -> "MLACache":
        """Views of a cache whose rows are the latent and then the rope part, 576 wide. An FP8 one needs its scale.

        uint8 rows of 656 are vLLM's `fp8_ds_mla`: 512 FP8 values, their four fp32 scales, and 64 bf16 values. With
        `scales_last` the scales follow the bf16 values, as Ascend's kernels want. int8 rows always have that order.

        uint8 rows of 584 are DeepSeek-V4's, with a latent of 448 channels. A page holds each token's 448 FP8 values and
        64 bf16 values, and then each token's 8 exponent bytes. Otherwise `latent_size` is 512 by default.
        """
        packed = without_head_axis(packed)
        is_v4 = packed.dtype in (torch.uint8, FP8) and packed.shape[-1] == V4_ROW_BYTES and rope_size == V4_ROPE
        if is_v4 and latent_size in (None, V4_LATENT):
            if scales is not None or flag("scales_last", scales_last):
                raise InvalidInput(f"rows of {V4_ROW_BYTES} bytes take neither scales nor scales_last")
            return cls._from_v4_pages(packed)
        latent_size = 512 if latent_size is None else latent_size
        sizes = integer("latent_size", latent_size, 1), integer("rope_size", rope_size, 0)
        width, tiled = packed.shape[-1], (latent_size, 4 * (latent_size // FP8_TILE), 2 * rope_size)
        scales_last = flag("scales_last", scales_last) or packed.dtype == INT8
        if packed.itemsize == 1 and width == sum(tiled) and latent_size % FP8_TILE == 0:
            if scales is not None:
                raise InvalidInput(f"scales must be None for rows of {width} bytes, which hold their own")
            scales_at, rope_at = (width - tiled[1], tiled[0]) if scales_last else (tiled[0], width - tiled[2])
            latent, tile_scales, rope = (
                packed.view(torch.uint8).narrow(-1, at, size)
                for at, size in zip((0, scales_at, rope_at), tiled, strict=True)
            )
            stored = latent.view(INT8 if packed.dtype == INT8 else FP8)
            cache = cls(stored, reinterpret(rope, torch.bfloat16), reinterpret(tile_scales, torch.float32))
            return cache._cut_from(packed, latent=(latent, 0), scales=(tile_scales, scales_at), rope=(rope, rope_at))
        if scales_last:
            raise InvalidInput(f"the packed cache must be {sum(tiled)} bytes wide, got {width} in {packed.dtype}")
        if width != sum(sizes):
            raise InvalidInput(
                f"the packed cache must be {sum(sizes)} wide, or {sum(tiled)} in uint8, got {width} in {packed.dtype}"
            )
        latent, rope = (packed.view(FP8) if packed.itemsize == 1 else packed).split(sizes, -1)
        rope_offset = latent_size * packed.stride(-1) * packed.itemsize
        return cls(latent, rope, scales)._cut_from(packed, latent=(latent, 0), rope=(rope, rope_offset))

    @classmethod
    def _from_v4_pages(cls, packed: torch.Tensor) -> "MLACache":
        check_shape("the packed cache", packed, "pages", "page_size", V4_ROW_BYTES)
        if not packed[:1].is_contiguous():
            raise InvalidInput(f"the packed cache must have contiguous pages, got strides {packed.stride()}")
        page_size, values = integer("the packed cache's page size", packed.shape[1], 1), V4_LATENT + 2 * V4_ROPE
        pages = packed.view(torch.uint8).flatten(1).split([page_size * values, page_size * (V4_ROW_BYTES - values)], 1)
        rows, exponents = (part.unflatten(1, (page_size, -1)) for part in pages)
        latent, rope = rows.split([V4_LATENT, 2 * V4_ROPE], 2)
        cache = cls(latent.view(FP8), reinterpret(rope, torch.bfloat16), exponents)
        return cache._cut_from(
            packed, latent=(latent, 0), rope=(rope, V4_LATENT), scales=(exponents, page_size * values)
        )

    @property
    def latent_size(self) -> int:
        return self.latent.shape[-1]

    @property
    def rope_size(self) -> int:
        return self.rope.shape[-1]

    @property
    def tile_scales(self) -> torch.Tensor | None:
        """`scales`, if each token has its own."""
        return self.scales if isinstance(self.scales, torch.Tensor) and self.scales.ndim > 1 else None

    @property
    def has_exponents(self) -> bool:
        """Whether `tile_scales` are exponent bytes, as in the 584-byte row."""
        return self.is_fp8 and self.tile_scales is not None and self.tile_scales.dtype == torch.uint8

    @property
    def has_scales_last(self) -> bool:
        """Whether each token's latent, rope part and `tile_scales` follow each other in memory, without gaps."""
        if self.tile_scales is None:
            return False
        end, strides = self.latent.data_ptr(), self.latent.stride()[:-1]
        for part in (self.latent, self.rope, self.tile_scales):
            own = tuple(step * part.itemsize for step in part.stride()[:-1])
            if part.data_ptr() != end or part.stride(-1) != 1 or own != strides:
                return False
            end += part.shape[-1] * part.itemsize
        return True

    def _arrangement(self) -> bool:
        return self.has_scales_last

    def stored(self) -> dict[str, torch.Tensor]:
        scales = {} if self.tile_scales is None else {"scales": self.tile_scales}
        return {"latent": self.latent, "rope": self.rope, **scales}

    def paged(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Views of the latent, the rope part and any `tile_scales` that always have three axes."""
        scales = None if self.tile_scales is None else self._with_pages(self.tile_scales)
        return self._with_pages(self.latent), self._with_pages(self.rope), scales

    def check_values(self) -> None:
        if self.tile_scales is None:
            check_scale_values("scales", self.scales)


def allocate(
    tokens: int,
    page_size: int,
    latent_size: int,
    rope_size: int,
    dtype: torch.dtype,
    scale: Scale | None,
    device: torch.device,
    packed: bool,
) -> MLACache:
    shape = paged_shape(tokens, page_size, dtype, MLACache._DTYPES)
    sizes: dict[str, Any] = {
        "latent_size": integer("latent_size", latent_size, 1),
        "rope_size": integer("rope_size", rope_size, 0),
    }
    if dtype == FP8 and scale is None and (latent_size, rope_size) == (V4_LATENT, V4_ROPE):
        page_bytes = shape[1] * V4_ROW_BYTES  # padded below, so that every row starts at a multiple of 16 bytes
        pages = torch.zeros(shape[0], page_bytes + -page_bytes % 16, dtype=torch.uint8, device=device)
        return MLACache.from_packed(pages[:, :page_bytes].unflatten(1, (shape[1], V4_ROW_BYTES)))
    if dtype == INT8 or (dtype == FP8 and scale is None):
        width = latent_size + 4 * _tiles(latent_size) + 2 * rope_size
        rows = torch.zeros(*shape, width + -width % 4, dtype=INT8 if dtype == INT8 else torch.uint8, device=device)
        return MLACache.from_packed(rows[..., :width], scale, **sizes)
    if packed:
        rows = torch.zeros(*shape, latent_size + rope_size, dtype=dtype, device=device)
        return MLACache.from_packed(rows, scale, **sizes)
    latent, rope = (torch.zeros(*shape, size, dtype=dtype, device=device) for size in sizes.values())
    return MLACache(latent, rope, scale)


def exponent_bytes(latent_size: int) -> int:
    """Return how many exponent bytes a token has, with their padding."""
    if latent_size % EXPONENT_TILE:
        raise InvalidInput(
            f"a latent with exponent bytes must be a multiple of {EXPONENT_TILE} wide, got {latent_size}"
        )
    return -(-latent_size // (8 * EXPONENT_TILE)) * 8


def _tiles(latent_size: int) -> int:
    if latent_size % FP8_TILE:
        raise InvalidInput(
            f"a latent with scales for each token must be a multiple of {FP8_TILE} wide, got {latent_size}"
        )
    return latent_size // FP8_TILE
