"""The record of a `write_kv` call, and its validation. `hal.hookspecs.write_kv` has the contract."""

from typing import NamedTuple

import torch

from hal.caches import KVCache
from hal.errors import InvalidInput
from hal.ops import operation
from hal.ops.arguments import FLOATS, INDICES, check_instance, check_shape, check_tensor, check_writable, reject


class WriteKVCall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    cache: KVCache
    k: torch.Tensor  # [at least N, kv_heads, Dk], in the cache's dtype unless that is FP8
    v: torch.Tensor  # [at least N, kv_heads, Dv], in k's dtype
    slots: torch.Tensor  # [N]: int32 or int64
    workspace_bytes: int

    @property
    def op(self) -> str:
        return "write_kv"

    @property
    def device(self) -> torch.device:
        return self.cache.device

    @property
    def result(self) -> None:
        return None

    def options(self) -> dict[str, str]:
        options = {"unpaged": not self.cache.is_paged and "keys that are not paged"}
        options |= {"fp8": self.cache.is_fp8 and "an FP8 cache"}
        return {name: text for name, text in options.items() if text}

    def check_values(self) -> None:
        self.cache.check_values()
        size = self.cache.pages * self.cache.page_size
        reject("slots", self.slots, self.slots.long() >= size, f"below {size}, the cache's size")
        ordered, order = self.slots.sort(stable=True)
        repeats = torch.zeros_like(order, dtype=torch.bool).scatter_(0, order[1:], ordered.diff() == 0)
        reject("slots", self.slots, repeats & (self.slots >= 0), "different from the slots before it")

    def is_empty(self) -> bool:
        return not (len(self.slots) and self.cache.pages)

    def fill_empty(self) -> None:
        """There is nothing to write."""


def _validate(cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    check_instance("cache", cache, KVCache)
    check_tensor("slots", slots, INDICES, cache.device)
    check_shape("slots", slots, "N")
    check_tensor("k", k, FLOATS if cache.is_fp8 else (cache.k.dtype,), cache.device)
    check_tensor("v", v, (k.dtype,), cache.device)
    for name, rows, target in [("k", k, cache.k), ("v", v, cache.v)]:
        check_shape(name, rows, "tokens", *target.shape[-2:])
        if len(rows) < len(slots):
            raise InvalidInput(f"{name} must have a row for each of {len(slots)} slots, got {len(rows)}")
        check_writable(f"cache.{name}", target)


OPERATION = operation("write_kv", ("unpaged", "fp8"), _validate, WriteKVCall)
