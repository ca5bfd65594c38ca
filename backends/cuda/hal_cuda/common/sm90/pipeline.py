"""mbarrier pipelines, which a producer warpgroup fills and every consumer warpgroup reads.

An `iteration` counts the buffers that have gone through a pipeline, and gives the stage and the phase. A stage is full
once every producer thread's `cp.async` copies have landed, every producer warp has committed, and all TMA bytes have
arrived. It is empty once every consumer warp has released it. With `released_by_threads`, for stages that are read
with `ldmatrix`, every thread arrives: racecheck cannot see that one lane's arrival follows the other lanes' loads.
"""

from cutlass import AddressSpace, Boolean, Int32, Int64, Uint32, cute

from hal_cuda.common.cute_block import WARPGROUP_THREADS
from hal_cuda.common.cute_memory import run_if, shared
from hal_cuda.common.ptx import quotient
from hal_cuda.common.sm90.layout import Pipeline


def stage(pipe: Pipeline, iteration: Int32) -> Int32:
    return Int32(Uint32(iteration) % pipe.stages)


def buffer(pipe: Pipeline, iteration: Int32) -> Int32:
    return shared(pipe.offset + stage(pipe, iteration) * pipe.size)


def full_barrier(pipe: Pipeline, iteration: Int32) -> Int32:
    return shared(pipe.barriers + stage(pipe, iteration) * 16)


def as_barrier(address: Int32) -> cute.Pointer:
    return cute.make_ptr(Int64, address, AddressSpace.smem, assumed_align=8)


def _phase(pipe: Pipeline, iteration: Int32) -> Int32:
    return quotient(iteration, pipe.stages) & 1


def _wait(barrier: Int32, parity: Int32) -> None:
    cute.arch.mbarrier_wait(as_barrier(barrier), parity)


def _by_one_lane(code: str, barrier: Int32) -> None:
    cute.arch.inline_ptx(f"{{ .reg .pred one; elect.sync _|one, -1; @one {code} }}", read_only_args=[barrier])


def _arrive(barrier: Int32, count: int = 1) -> None:
    cute.arch.sync_warp()
    _by_one_lane(f"mbarrier.arrive.shared.b64 _, [{{$r0}}], {count};", barrier)


def producer_acquire(pipe: Pipeline, iteration: Int32) -> Int32:
    """Wait until the stage is empty, and return the address of its buffer."""
    _wait(full_barrier(pipe, iteration) + 8, _phase(pipe, iteration) ^ 1)
    return buffer(pipe, iteration)


def expect_bytes(pipe: Pipeline, iteration: Int32, count: int) -> None:
    """Add the bytes of this warp's TMA copies to the stage's transaction count."""
    _by_one_lane(f"mbarrier.expect_tx.shared.b64 [{{$r0}}], {count};", full_barrier(pipe, iteration))


def producer_commit_tma(pipe: Pipeline, iteration: Int32) -> None:
    """Commit a stage without `cp.async` copies. Each warp also arrives for its 32 threads."""
    _arrive(full_barrier(pipe, iteration), 1 + 32)


def producer_commit_cp_async(pipe: Pipeline, iteration: Int32) -> None:
    """Commit a stage. Each thread arrives once its copies have landed, and each warp at once."""
    producer_commit_copies(pipe, iteration)
    producer_commit_stores(pipe, iteration)


def producer_commit_copies(pipe: Pipeline, iteration: Int32) -> None:
    """Do the first half of `producer_commit_cp_async`. The stage does not wait for copies that start after this."""
    cute.arch.cp_async_mbarrier_arrive_noinc(as_barrier(full_barrier(pipe, iteration)))


def producer_commit_stores(pipe: Pipeline, iteration: Int32) -> None:
    """Do the second half, after the warp's ordinary stores to the stage."""
    _arrive(full_barrier(pipe, iteration))


def consumer_wait(pipe: Pipeline, iteration: Int32) -> Int32:
    """Wait until the stage is full, and return the address of its buffer."""
    _wait(full_barrier(pipe, iteration), _phase(pipe, iteration))
    return buffer(pipe, iteration)


def consumer_wait_operand(pipe: Pipeline, iteration: Int32, gathered: Boolean | None = None) -> Int32:
    """Wait for a stage that a WGMMA will read, and return the address of its buffer.

    WGMMA needs a proxy fence to see what `cp.async` or plain stores wrote. The fence is slow, so it is skipped if
    `gathered` is false, which means that TMA filled the stage.
    """
    address = consumer_wait(pipe, iteration)
    run_if(gathered, "fence.proxy.async.shared::cta;")
    return address


def consumer_release(pipe: Pipeline, iteration: Int32) -> None:
    if pipe.released_by_threads:
        cute.arch.mbarrier_arrive(as_barrier(full_barrier(pipe, iteration) + 8))
    else:
        _arrive(full_barrier(pipe, iteration) + 8)


def init(pipe: Pipeline, consumers: Int32 | int) -> None:
    """Initialize the mbarriers. One thread calls this, before `mbarrier_init_fence` and a CTA barrier."""
    for index in range(pipe.stages):
        full = shared(pipe.barriers + 16 * index)
        cute.arch.mbarrier_init(as_barrier(full), WARPGROUP_THREADS + 4)
        cute.arch.mbarrier_init(
            as_barrier(full + 8), (WARPGROUP_THREADS if pipe.released_by_threads else 4) * consumers
        )
