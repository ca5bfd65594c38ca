"""`find_prefixes`. `hal.hookspecs.find_prefixes` has the contract."""

from typing import NamedTuple

import torch

from hal.batch import Batch
from hal.ops.declare import Context, operation, options_of
from hal.ops.sequences import check_no_ratio
from hal.validation import check_instance, check_outputs, integer


class FindPrefixesCall(NamedTuple):
    """A validated call. Read its fields by name, as later versions add more."""

    batch: Batch  # paged, and not sharded
    page_size: int | None
    out: torch.Tensor  # int32 [B]
    workspace_bytes: int

    @property
    def op(self) -> str:
        return "find_prefixes"

    @property
    def device(self) -> torch.device:
        return self.out.device

    @property
    def result(self) -> torch.Tensor:
        return self.out

    def options(self) -> dict[str, str]:
        return options_of(self)

    def check_values(self) -> None:
        """Any value is valid."""

    def is_empty(self) -> bool:
        table = self.batch.page_table
        return table is None or self.batch.is_sharded or not (self.out.shape[0] and table.numel())

    def fill_empty(self) -> None:
        with torch.inference_mode():
            self.out.zero_()


@operation()
def find_prefixes(
    ctx: Context,
    batch: Batch,
    page_size: int | None = None,
    *,
    kernel: str | None = None,
    out: torch.Tensor | None = None,
) -> FindPrefixesCall:
    """Return `prefix_lens` for a batch, as int32 `[B]`, from its page table. Call it once a step.

    Pass the cache's `page_size`. Without it, the prefixes are shorter if the table is wider than their sequences need.
    """
    if ctx.validate:
        check_instance("batch", batch, Batch)
        batch.check_unchanged()
        check_no_ratio(batch)
        page_size = None if page_size is None else integer("page_size", page_size, 1)
        if out is not None:
            check_outputs(out, [(tuple(batch.kv_lens.shape), torch.int32)], batch.device)
    if out is None:
        out = batch.kv_lens.new_empty(batch.kv_lens.shape, dtype=torch.int32)
    return FindPrefixesCall(batch, page_size, out, ctx.workspace_bytes)
