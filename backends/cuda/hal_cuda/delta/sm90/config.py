"""What the Hopper kernels are compiled for, and the sizes of their tiles. This module imports no compiler."""

import dataclasses
from typing import Any

import torch

from hal_cuda.common.sm90.layout import CHUNK_BYTES, WGMMA_ROWS

TOKENS = WGMMA_ROWS  # of a chunk
WIDTH = 128  # K
MOST_CONSUMERS = 2  # of the scan
NARROW, WIDE = TOKENS * CHUNK_BYTES, 2 * TOKENS * CHUNK_BYTES  # the bytes of a tile of 64 channels, and of 128


@dataclasses.dataclass(frozen=True)
class Config:
    has_factors: bool  # a head has one gate; see `params.Scratch`
    state_itemsize: int = 0  # for the scan: 4 for fp32, and 2 for bf16
    types: Any = dataclasses.field(default=None, repr=False)  # of the arguments. The two fields above decide them
    dtype: torch.dtype = torch.bfloat16  # of the operands
