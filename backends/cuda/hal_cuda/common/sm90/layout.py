"""The layout of tiles and pipelines in shared memory. The host needs it too, so this does not import the DSL."""

import math
from typing import NamedTuple

WGMMA_ROWS = 64  # M of one WGMMA
CHUNK = 64  # channels. Shared memory holds a tile as one chunk of channels after another
CHUNK_BYTES = 128  # of one row of a chunk
NORMAL, EVICT_FIRST = 0x1000 << 48, 0x12F0 << 48  # L2 cache policies, as `createpolicy` encodes them


def chunks(channels: int) -> int:
    return math.ceil(channels / CHUNK)


class Pipeline(NamedTuple):
    """A circular buffer that the producer fills and the consumers read. Each stage has a full and an empty mbarrier."""

    offset: int
    size: int  # bytes per stage
    stages: int
    barriers: int  # the offset of the mbarriers
    released_by_threads: bool  # and not by one thread of each warp
