"""The producer's load of a work tile's Q, with which it also publishes the tile to the consumers."""

import math

from cutlass import Int32, Int64, cute

from hal_cuda.attention.cute import lookups, work_tiles
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.records import USES_TMA, WorkTile
from hal_cuda.attention.sm90 import copies
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.attention.sm90.load_policy import LoadPolicy
from hal_cuda.common.cute_block import WARPGROUP_THREADS
from hal_cuda.common.ptx import where
from hal_cuda.common.sm90 import pipeline
from hal_cuda.common.sm90.layout import CHUNK_BYTES, NORMAL


def _for_consumers(work: WorkTile, policy: LoadPolicy, config: Sm90Config) -> WorkTile:
    """The masks take a tile's last query for the sequence's last token. In a pack, later members' queries follow it."""
    if config.packs:
        later = work.q_len - 32 + Int32(cute.arch.clz(work.only_queries))
        work = work._replace(kv_len=work.kv_len + where(work.only_queries != 0, later, 0))
    return work._replace(flags=work.flags | policy.use_tma * USES_TMA)


def load(p: AttentionParams, policy: LoadPolicy, work: WorkTile, work_index: Int32, config: Sm90Config) -> None:
    """Publish a work tile to the consumers, and load its Q."""
    pipe = config.memory.queries
    # Each thread addresses one row, so a tile of over 128 rows takes two copies. Q is stored chunk by chunk, and the
    # second copy's rows follow the first's only if there is one chunk.
    assert config.tile_m <= WARPGROUP_THREADS or config.key_chunks == 1
    parts = range(0, config.tile_m, WARPGROUP_THREADS)
    rows = [work_tiles.row_of(p, work, first + lookups.own_row()) for first in parts]
    target = pipeline.producer_acquire(pipe, work_index)
    work_tiles.publish(_for_consumers(work, policy, config), work_index, config)
    for first, row in zip(parts, rows, strict=True):
        count = min(WARPGROUP_THREADS, config.tile_m - first)
        _copy_queries(p, row, target + first * CHUNK_BYTES, count, config)
    pipeline.producer_commit_cp_async(pipe, work_index)


def _copy_queries(p: AttentionParams, row: work_tiles.Row, target: Int32, count: int, config: Sm90Config) -> None:
    """Copy `count` rows of Q and of its rope part. This thread supplies the address of `row`."""
    for queries, size in [(p.q, config.traits.key_size), (p.q_rope, config.traits.rope_size)]:
        if queries:
            address = where(row.is_real, work_tiles.address_of(queries, row, config.q_itemsize), 0)
            copies.copy_cp_async(target, address, count, config.q_itemsize * size, Int64(NORMAL))
            target += math.ceil(config.q_itemsize * size / CHUNK_BYTES) * count * CHUNK_BYTES
