"""Finds the sequence of each packed row, for kernels in plain torch."""

import torch


def sequence_of_rows(ends: torch.Tensor, rows: int) -> torch.Tensor:
    """For kernels: int64 `[rows]`, how many of the sequences' `ends` lie at or before each row. No sync.

    This is `searchsorted`, by a scan of int32. On Ascend, a search or a scan of int64 runs on the slow AI CPU.
    """
    ending = ends.new_zeros(rows + 1, dtype=torch.int32)
    ending.index_add_(0, ends.clamp(0, rows), torch.ones_like(ends, dtype=torch.int32))
    return ending[:rows].cumsum(0, dtype=torch.int32).long()
