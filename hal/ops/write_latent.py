"""`write_mla` and `write_indexer`. `hal.hookspecs` has their contracts."""

from typing import Literal, NamedTuple, TypeAlias

import torch

from hal.caches import IndexerCache, MLACache
from hal.errors import InvalidInput
from hal.ops.declare import Context, Options, operation, options_of
from hal.ops.mla import CACHE_OPTIONS
from hal.ops.slots import FP8, UNPAGED, check_rows, check_slots, updates
from hal.validation import check_instance, check_writable

ScaleFormat: TypeAlias = Literal["ue8m0", "fp32"]


class WriteMLACall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    cache: MLACache
    latent: torch.Tensor  # [at least N, Dc], in the cache's dtype unless that is quantized
    rope: torch.Tensor  # [at least N, Dr], in the latent's dtype
    slots: torch.Tensor  # [N]: int32 or int64
    scale_format: ScaleFormat  # used only if the cache has `tile_scales`
    workspace_bytes: int

    @property
    def op(self) -> str:
        return "write_mla"

    @property
    def device(self) -> torch.device:
        return self.cache.device

    @property
    def result(self) -> None:
        return None

    def options(self) -> dict[str, str]:
        return options_of(self)

    def check_values(self) -> None:
        check_slots(self.cache, self.slots)

    def is_empty(self) -> bool:
        return not (len(self.slots) and self.cache.pages)

    def fill_empty(self) -> None:
        """There is nothing to write."""


class WriteIndexerCall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    cache: IndexerCache
    keys: torch.Tensor  # [at least N, D], in the cache's dtype unless that is FP8
    slots: torch.Tensor  # [N]: int32 or int64
    scale_format: ScaleFormat  # used only if the cache is FP8
    workspace_bytes: int

    @property
    def op(self) -> str:
        return "write_indexer"

    @property
    def device(self) -> torch.device:
        return self.cache.device

    @property
    def result(self) -> None:
        return None

    def options(self) -> dict[str, str]:
        return options_of(self)

    def check_values(self) -> None:
        check_slots(self.cache, self.slots)

    def is_empty(self) -> bool:
        return not (len(self.slots) and self.cache.pages)

    def fill_empty(self) -> None:
        """There is nothing to write."""


FP32_SCALES: Options = {
    "fp32_scales": lambda call: (
        "scales" in call.cache.stored() and call.scale_format == "fp32" and "scale_format='fp32'"
    )
}


@operation(options={**UNPAGED, **CACHE_OPTIONS, **FP32_SCALES}, updates=updates)
def write_mla(
    ctx: Context,
    cache: MLACache,
    latent: torch.Tensor,
    rope: torch.Tensor,
    slots: torch.Tensor,
    *,
    scale_format: ScaleFormat = "ue8m0",
    kernel: str | None = None,
) -> WriteMLACall:
    """Store latents `[T, Dc]` and rope parts `[T, Dr]` at their slots, as `write_kv` does.

    New scales are rounded up to powers of two, unless `scale_format` is "fp32".
    """
    if ctx.validate:
        check_instance("cache", cache, MLACache)
        check_rows(cache, slots, latent=latent, rope=rope)
        _check_scales(cache.tile_scales, scale_format)
    return WriteMLACall(cache, latent, rope, slots, scale_format, ctx.workspace_bytes)


@operation(options={**UNPAGED, **FP8, **FP32_SCALES}, updates=updates)
def write_indexer(
    ctx: Context,
    cache: IndexerCache,
    keys: torch.Tensor,
    slots: torch.Tensor,
    *,
    scale_format: ScaleFormat = "ue8m0",
    kernel: str | None = None,
) -> WriteIndexerCall:
    """Store the indexer's keys `[T, D]` at their slots, as `write_mla` does."""
    if ctx.validate:
        check_instance("cache", cache, IndexerCache)
        check_rows(cache, slots, keys=keys)
        _check_scales(cache.scales, scale_format)
    return WriteIndexerCall(cache, keys, slots, scale_format, ctx.workspace_bytes)


def _check_scales(scales: torch.Tensor | None, scale_format: ScaleFormat) -> None:
    if not isinstance(scale_format, str) or scale_format not in ("ue8m0", "fp32"):
        raise InvalidInput(f"scale_format must be 'ue8m0' or 'fp32', got {scale_format!r}")
    if scales is not None:
        if scales.dtype == torch.uint8 and scale_format == "fp32":
            raise InvalidInput("scale_format must be 'ue8m0' for a cache whose scales are exponent bytes, got 'fp32'")
        check_writable("cache.scales", scales)
