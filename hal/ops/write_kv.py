"""`write_kv`. `hal.hookspecs.write_kv` has the contract."""

from typing import NamedTuple

import torch

from hal.caches import KVCache
from hal.ops.declare import Context, operation, options_of
from hal.ops.slots import FP8, INT8, UNPAGED, check_rows, check_slots, updates
from hal.validation import check_instance


class WriteKVCall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    cache: KVCache
    k: torch.Tensor  # [at least N, kv_heads, Dk], in the cache's dtype unless that is quantized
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
        return options_of(self)

    def check_values(self) -> None:
        check_slots(self.cache, self.slots)

    def is_empty(self) -> bool:
        return not (len(self.slots) and self.cache.pages)

    def fill_empty(self) -> None:
        """There is nothing to write."""


@operation(options={**UNPAGED, **FP8, **INT8}, updates=updates)
def write_kv(
    ctx: Context, cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor, *, kernel: str | None = None
) -> WriteKVCall:
    """Store the first `len(slots)` rows of `k` and `v` at `page * page_size + offset`. -1 skips a row."""
    if ctx.validate:
        check_instance("cache", cache, KVCache)
        check_rows(cache, slots, k=k, v=v)
    return WriteKVCall(cache, k, v, slots, ctx.workspace_bytes)
