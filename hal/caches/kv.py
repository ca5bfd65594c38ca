"""The cache of ordinary attention."""

import dataclasses

import torch

from hal.caches.base import STORED, Cache, check_scale_values, paged_shape
from hal.validation import INT8, Scale, check_scale, check_shape, check_tensor, integer


@dataclasses.dataclass(frozen=True, eq=False)
class KVCache(Cache):
    """Keys `[pages, page_size, kv_heads, Dk]` and values `[..., Dv]`, or `[tokens, kv_heads, D]` if not paged.

    A cache of `float8_e4m3fn` or int8 stores `x / scale`. Each scale is above 0: a float, or fp32 `[]` or `[kv_heads]`.
    """

    k: torch.Tensor
    v: torch.Tensor
    k_scale: Scale | None = None
    v_scale: Scale | None = None

    _PARTS = ("k", "v", "k_scale", "v_scale")
    _OWN_AXES = ("kv_heads", "Dk")
    _DTYPES = (*STORED, INT8)

    def __post_init__(self) -> None:
        self._check_first()
        check_tensor("v", self.v, (self.k.dtype,), self.k.device)
        check_shape("v", self.v, *self.k.shape[:-1], "Dv")
        integer("the head size of v", self.v.shape[-1], 1)
        for name, scale in {"k_scale": self.k_scale, "v_scale": self.v_scale}.items():
            self._check_given_if_quantized(name, scale)
            if scale is not None:
                check_scale(name, scale, self.device, per_head=self.kv_heads, positive=True)
        super().__post_init__()

    @property
    def kv_heads(self) -> int:
        return self.k.shape[-2]

    def stored(self) -> dict[str, torch.Tensor]:
        return {"k": self.k, "v": self.v}

    def paged(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of the keys and values that always have four axes."""
        return self._with_pages(self.k), self._with_pages(self.v)

    def check_values(self) -> None:
        check_scale_values("k_scale", self.k_scale)
        check_scale_values("v_scale", self.v_scale)


def allocate(
    tokens: int,
    page_size: int,
    kv_heads: int,
    head_size: int,
    value_size: int | None,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = *paged_shape(tokens, page_size, dtype, KVCache._DTYPES), integer("kv_heads", kv_heads, 1)
    head_size = integer("head_size", head_size, 1)
    value_size = head_size if value_size is None else integer("value_size", value_size, 1)
    k, v = (torch.zeros(*shape, size, dtype=dtype, device=device) for size in (head_size, value_size))
    return k, v
