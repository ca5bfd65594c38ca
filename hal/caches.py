"""Caches are the engine's own memory, in any strides. These classes only name its parts, and never copy it."""

import dataclasses

import torch

from hal.errors import InvalidInput
from hal.ops.arguments import FLOATS, FP8, Scale, check_scale, check_shape, check_tensor, describe, integer


@dataclasses.dataclass(frozen=True, eq=False)
class KVCache:
    """Keys `[pages, page_size, kv_heads, Dk]` and values `[..., Dv]`, or `[tokens, kv_heads, D]` if not paged.

    A cache of `float8_e4m3fn` stores `x / scale`. Each scale is above 0: a float, or fp32 `[]` or `[kv_heads]`.
    """

    k: torch.Tensor
    v: torch.Tensor
    k_scale: Scale | None = None
    v_scale: Scale | None = None

    def __post_init__(self) -> None:
        check_tensor("k", self.k, (*FLOATS, FP8), None)
        check_tensor("v", self.v, (self.k.dtype,), self.k.device)
        if self.k.ndim not in (3, 4) or 0 in self.k.shape[1:]:
            shapes = "[pages, page_size, kv_heads, Dk] or [tokens, kv_heads, Dk]"
            raise InvalidInput(f"k must have shape {shapes}, got {list(self.k.shape)}")
        check_shape("v", self.v, *self.k.shape[:-1], "Dv")
        integer("the head size of v", self.v.shape[-1], 1)
        for name, scale in {"k_scale": self.k_scale, "v_scale": self.v_scale}.items():
            if (scale is None) == self.is_fp8:
                wanted = "given for" if self.is_fp8 else "None for"
                raise InvalidInput(f"{name} must be {wanted} a cache of {self.k.dtype}, got {scale!r}")
            if scale is not None:
                check_scale(name, scale, self.device, per_head=self.kv_heads, positive=True)

    @property
    def device(self) -> torch.device:
        return self.k.device

    @property
    def is_fp8(self) -> bool:
        return self.k.dtype == FP8

    @property
    def is_paged(self) -> bool:
        return self.k.ndim == 4

    @property
    def pages(self) -> int:
        """A cache that is not paged counts as one with pages of one token."""
        return self.k.shape[0]

    @property
    def page_size(self) -> int:
        return self.k.shape[1] if self.is_paged else 1

    @property
    def kv_heads(self) -> int:
        return self.k.shape[-2]

    def paged(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of the keys and values that always have four axes."""
        return (self.k, self.v) if self.is_paged else (self.k[:, None], self.v[:, None])

    def check_values(self) -> None:
        """Validate the scales that lie on the device. This syncs."""
        for name, scale in {"k_scale": self.k_scale, "v_scale": self.v_scale}.items():
            if isinstance(scale, torch.Tensor) and not ((scale > 0) & scale.isfinite()).all():
                raise InvalidInput(f"{name} must be finite and above 0, got {scale.tolist()}")

    def signature(self) -> tuple[object, ...]:
        """All that validation and the choice of a kernel may depend on."""
        return describe(self.k), describe(self.v), describe(self.k_scale), describe(self.v_scale)
