"""The compile-time configuration that the portable CuTe code needs. Each architecture extends `CuteConfig`."""

import abc
import dataclasses
from typing import NamedTuple

import torch

from hal_cuda.attention.params import Traits

GROUP = 16  # rows that the producer copies in one step, and the keys of one TMA copy
WORK_TILE_SLOTS = 4  # work tiles that shared memory holds at a time


class SchedulerMemory(NamedTuple):
    """The byte offsets in shared memory of the scheduler's state."""

    work_tiles: int  # `WORK_TILE_SLOTS` work tiles: the current one and those after it
    faults: int  # a word for each of those slots; see `work_tiles.report_fault`
    scratch: int  # six words, through which the producer's warps agree on the next work tile
    all_faulty: int  # a word; see `work_tiles.report_fault_in_all`
    sequences: int  # a word for each sequence of the batch; see `queueless`


@dataclasses.dataclass(frozen=True, kw_only=True)
class CuteConfig(abc.ABC):
    traits: Traits
    dtype: torch.dtype  # of the queries and the output
    tile_m: int  # rows of a work tile
    scaled: bool = False  # `k_scale` and `v_scale` apply

    @property
    @abc.abstractmethod
    def tile_n(self) -> int:
        """The number of keys in a KV block."""

    @property
    @abc.abstractmethod
    def scheduler_memory(self) -> SchedulerMemory:
        """Where the scheduler's state lies in shared memory."""
