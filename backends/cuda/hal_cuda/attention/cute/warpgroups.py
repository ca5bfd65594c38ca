"""Named barriers for the producer and the consumer warpgroups."""

from cutlass import Boolean, Int32, cute

from hal_cuda.common.cute_block import WARPGROUP_THREADS
from hal_cuda.common.cute_memory import run_if, uniform_warp
from hal_cuda.common.ptx import where

PRODUCER_BARRIER, BOTH_CONSUMERS_BARRIER = 1, 2
TURN_BARRIERS, CONSUMER_BARRIERS = 3, 6  # the first of three IDs each: consumer c adds c


def warp_in_warpgroup() -> Int32:
    return uniform_warp() & 3


def sync_producer() -> None:
    cute.arch.barrier(barrier_id=PRODUCER_BARRIER, number_of_threads=WARPGROUP_THREADS)


def sync_consumer(consumer: Int32) -> None:
    """Synchronize one consumer warpgroup."""
    cute.arch.barrier(barrier_id=CONSUMER_BARRIERS + consumer, number_of_threads=WARPGROUP_THREADS)


def any_in_warpgroup(flag: Boolean, consumer: Int32 | int = 0) -> Boolean:
    """Return whether any thread of the warpgroup has set `flag`. This is also that consumer's barrier."""
    return _any(flag, Int32(CONSUMER_BARRIERS + consumer))


def any_in_producer(flag: Boolean) -> Boolean:
    return _any(flag, Int32(PRODUCER_BARRIER))


def _any(flag: Boolean, barrier: Int32) -> Boolean:
    found = cute.arch.inline_ptx(
        "{ .reg .pred own, found; setp.ne.b32 own, {$r0}, 0;"
        f"bar.red.or.pred found, {{$r1}}, {WARPGROUP_THREADS}, own; selp.b32 {{$w0}}, 1, 0, found; }}",
        write_only_types=[Int32],
        read_only_args=[Int32(flag), barrier],
    )
    return cute.arch.vote_any_sync(found != 0)


def sync_both_consumers() -> None:
    """Synchronize two consumer warpgroups. They arrive from different code, which `bar.sync` does not allow."""
    cute.arch.inline_ptx(f"barrier.sync {BOTH_CONSUMERS_BARRIER}, {2 * WARPGROUP_THREADS};")


def wait_for_turn(consumer: Int32, wanted: Boolean | None = None) -> None:
    """Wait until the consumer before this one has called `pass_turn`."""
    run_if(wanted, f"barrier.sync {{$r0}}, {2 * WARPGROUP_THREADS};", TURN_BARRIERS + consumer)


def pass_turn(consumer: Int32, consumers: int, wanted: Boolean | None = None) -> None:
    """Give the turn to the next consumer. After the last comes the first."""
    following = 1 - consumer if consumers == 2 else where(consumer == consumers - 1, Int32(0), consumer + 1)
    run_if(wanted, f"barrier.arrive {{$r0}}, {2 * WARPGROUP_THREADS};", TURN_BARRIERS + following)
