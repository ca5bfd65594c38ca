"""The arguments of the schedulers, beside the `AttentionParams`."""

from typing import NamedTuple

import torch

from hal_cuda.attention.params import Selection, SplitRule
from hal_cuda.common.arguments import Divisor, Int32, Vector
from hal_cuda.common.sequences import Absent

MAX_PACKED_QUERIES = 16  # so that a warp has a lane for every sequence that can be in a pack with a given one
MAX_QUEUELESS_SEQUENCES = 128  # one for each of the producer's threads
TILE_COUNT_BITS = 16  # the width of a sequence's tile count in `queueless`


class Prefixes(NamedTuple):
    """What `shared_prefixes` needs."""

    lengths: Vector  # `Batch.prefix_lens`
    max_queries: Divisor  # of a pack


class SplitKVParams(NamedTuple):
    """The split-KV schedule, for the sequences that `rule` names."""

    partials: torch.Tensor  # partial results in fp32
    records: torch.Tensor  # a record for each end of each KV split, which says how to combine its partial result
    rows: Int32  # of each partial result; 0 if no sequence may be split
    rule: SplitRule
    prefixes: Prefixes | Absent = ()


class QueuelessParams(NamedTuple):
    """What `queueless` needs."""

    is_used: Int32  # whether this launch runs without a work queue
    claims: Int32  # whether CTAs take tiles from an atomic counter at `WorkQueue.tiles`, or in a fixed order
    rule: SplitRule
    selection: Selection


class WorkQueue(NamedTuple):
    """The persistent schedule, for the other sequences."""

    partials: torch.Tensor  # partial results in fp32, as in `TileSplits`
    tiles: torch.Tensor  # a header, and then the `WorkTile`s
    queueless: QueuelessParams | Absent = ()
