"""How the blocks of a cluster hand their survivors to block 0.

Each block tells every other its count, from which all work out the same offsets and the same verdict. Then it sends its
survivors. Both travel as asynchronous stores that complete on the receiver's mbarrier, which spares the memory fence of
a cluster barrier.
"""

import cutlass
from cutlass import Int32, Int64, cute

from hal_cuda.dsl import ptx
from hal_cuda.dsl.block import lane, thread, warp_sum
from hal_cuda.topk.cute.shared import Shared
from hal_cuda.topk.cute.sizes import ITEM_BYTES, THREADS


def _barriers(smem: Shared) -> tuple[cute.Pointer, cute.Pointer]:
    first = cute.recast_ptr(smem.barriers, dtype=Int64)
    return first, first + 1


@cute.jit
def open_barriers(smem: Shared) -> None:
    counted, gathered = _barriers(smem)
    if thread() == 0:
        cute.arch.mbarrier_init(counted, 1)
        cute.arch.mbarrier_init(gathered, 1)
        cute.arch.mbarrier_init_fence()
    cute.arch.cluster_arrive_relaxed()


def await_barriers() -> None:
    """After this, every block of the cluster has started and can be written to."""
    cute.arch.cluster_wait()


@cute.jit
def share_counts(count: Int32, part: Int32, parts: Int32, smem: Shared) -> tuple[Int32, Int32]:
    """The survivors of the blocks before this one, and of all."""
    counted, _ = _barriers(smem)
    if thread() == 0:
        cute.arch.mbarrier_arrive_and_expect_tx(counted, 4 * parts)
    if thread() < parts:
        cute.arch.store_async_dsmem(smem.counts + part, count, counted, thread())
    cute.arch.mbarrier_wait(counted, 0)
    theirs = ptx.load_word(smem.counts + ptx.minimum(lane(), parts - 1))
    return warp_sum(ptx.where(lane() < part, theirs, 0)), warp_sum(ptx.where(lane() < parts, theirs, 0))


@cute.jit
def gather(count: Int32, offset: Int32, total: Int32, part: Int32, smem: Shared) -> None:
    """Append the other blocks' survivors to those of block 0, which waits for them."""
    _, gathered = _barriers(smem)
    if part == 0:
        if thread() == 0:
            cute.arch.mbarrier_arrive_and_expect_tx(gathered, ITEM_BYTES * (total - count))
        cute.arch.mbarrier_wait(gathered, 0)
    else:
        for i in cutlass.range(thread(), count, THREADS, unroll=2):
            target = (smem.survivors + 2 * (offset + i)).align(8)
            cute.arch.store_async_dsmem(target, tuple(ptx.load(smem.survivors + 2 * i, 2)), gathered, 0)
