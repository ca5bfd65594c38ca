"""What the Hopper kernel is compiled for, and its shared memory. This module imports no compiler."""

import dataclasses
from typing import Any, NamedTuple

from hal_cuda.common.sm90.layout import CHUNK_BYTES, WGMMA_ROWS, Pipeline
from hal_cuda.indexer.traits import heads_in_tile

HEAD_SIZE = CHUNK_BYTES  # a key of FP8 is one row of a swizzled tile
COLUMNS = 128  # N of a WGMMA: a consumer's queries times their heads
QUERY_BYTES, BLOCK_BYTES = COLUMNS * HEAD_SIZE, WGMMA_ROWS * HEAD_SIZE
CONSUMERS = 3
STAGES, STAGE_BLOCKS = 4, 4  # a stage of the key pipeline has several blocks of 64 keys
STAGE_KEYS = STAGE_BLOCKS * WGMMA_ROWS
SCALES = STAGE_BLOCKS * BLOCK_BYTES  # their offset in a stage, behind the keys


class Work(NamedTuple):
    """What the producer hands to the consumers. Each field is a 32-bit word."""

    token: Any
    count: Any  # of the queries. 0 tells the consumers to exit
    begin: Any  # the columns to write, counted from the window's first
    end: Any


@dataclasses.dataclass(frozen=True)
class Config:
    heads: int
    types: Any = dataclasses.field(repr=False)  # of the arguments, which are the same in every call

    @property
    def tile_heads(self) -> int:
        return heads_in_tile(self.heads)

    @property
    def consumer_queries(self) -> int:
        return COLUMNS // self.tile_heads

    @property
    def tile_queries(self) -> int:
        return CONSUMERS * self.consumer_queries


def _pipe(start: int, size: int, stages: int) -> Pipeline:
    return Pipeline(start, size, stages, start + size * stages, released_by_threads=True)


# Shared memory has each consumer's queries, and then two pipelines.
KEY_PIPE = _pipe(CONSUMERS * QUERY_BYTES, SCALES + 4 * STAGE_KEYS, STAGES)
WORK_PIPE = _pipe(KEY_PIPE.barriers + 16 * KEY_PIPE.stages, 4 * len(Work._fields), 2)
SHARED_BYTES = WORK_PIPE.barriers + 16 * WORK_PIPE.stages
