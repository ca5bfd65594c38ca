"""The arguments of the two schedulers, beside the `AttentionParams`."""

from typing import NamedTuple

import torch

from hal_cuda.attention.params import SplitRule
from hal_cuda.common.arguments import Int32


class SplitKVParams(NamedTuple):
    """The split-KV schedule, for the sequences that `rule` names."""

    partials: torch.Tensor  # partial results in fp32
    records: torch.Tensor  # a record for each end of each KV split, which says how to combine its partial result
    rows: Int32  # of each partial result; 0 if no sequence may be split
    rule: SplitRule


class WorkQueue(NamedTuple):
    """The persistent schedule, for the other sequences."""

    partials: torch.Tensor  # partial results in fp32, as in `TileSplits`
    tiles: torch.Tensor  # a header, and then the `WorkTile`s
