"""Setting up the pipelines for Q, K and V, and waiting for a work tile."""

from cutlass import Boolean, Int32, cute

from hal_cuda.attention.cute import work_tiles
from hal_cuda.attention.cute.config import WORK_TILE_SLOTS
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.common.cute_memory import shared, store
from hal_cuda.common.sm90 import pipeline


def init(config: Sm90Config) -> None:
    """Initialize the mbarriers and the fault words. One thread calls this, before a CTA barrier."""
    for pipe in (config.memory.queries, config.memory.keys, config.memory.values):
        pipeline.init(pipe, config.consumers)
    store(shared(config.memory.scheduler.faults), [0] * WORK_TILE_SLOTS)
    if config.traits.keys == "compressed":
        store(shared(config.memory.scheduler.all_faulty), [0])
    cute.arch.mbarrier_init_fence()


def wait_work_tile(work_index: Int32, config: Sm90Config) -> Boolean:
    """Wait for the next work tile and its Q. Return false if the producer has no more."""
    pipeline.consumer_wait(config.memory.queries, work_index)
    work = work_tiles.fetch(work_index, config)
    return work.block_begin < work.block_end
