"""Thread indices in a one-dimensional CTA, and sums, scans and appends across a warp or a CTA."""

from collections.abc import Sequence

from cutlass import Int32, const_expr, cute

from hal_cuda.common import ptx

WARPGROUP_THREADS = 128


def thread() -> Int32:
    return cute.arch.thread_idx()[0]


def lane() -> Int32:
    return thread() & 31


def warp() -> Int32:
    return thread() >> 5


def warp_sum(value: Int32) -> Int32:
    return cute.arch.warp_redux_sync(value, "add")


def warp_scan(value: Int32) -> Int32:
    """Return the inclusive prefix sum across the warp."""
    for distance in (1, 2, 4, 8, 16):
        # The shuffle's own predicate says whether the lane exists, which spares a compare and a select.
        value = cute.arch.inline_ptx(
            "{ .reg .b32 other; .reg .pred exists;"
            f"shfl.sync.up.b32 other|exists, {{$r0}}, {distance}, 0, -1;"
            "mov.b32 {$w0}, {$r0}; @exists add.s32 {$w0}, {$w0}, other; }",
            write_only_types=[Int32],
            read_only_args=[value],
        )
    return value


def block_scan(value: Int32, totals: cute.Pointer, warps: int) -> tuple[Int32, Int32]:
    """Return the exclusive prefix sum across the CTA, and the total. `totals` is free again after the next barrier."""
    upto = warp_scan(value)
    _store_in_last_lane(totals, upto)
    cute.arch.sync_threads()
    total = ptx.load_word(totals + (lane() & (warps - 1)))
    before = warp_sum(ptx.where(lane() < warp(), total, 0))
    return before + upto - value, warp_sum(ptx.where(lane() < warps, total, 0))


@cute.jit
def _store_in_last_lane(totals: cute.Pointer, value: Int32) -> None:
    if lane() == 31:
        ptx.store(totals + warp(), [value])


@cute.jit
def reserve(counter: cute.Pointer, count: Int32) -> tuple[Int32, Int32, Int32]:
    """Take `count` slots per lane from a shared counter, with one atomic per warp.

    Returns the warp's first slot, this lane's offset from it, and the warp's total.
    """
    upto = warp_scan(count)
    first = Int32(0)
    if lane() == 31:
        first = ptx.add(counter, upto)
    return cute.arch.shuffle_sync(first, 31), upto - count, cute.arch.shuffle_sync(upto, 31)


@cute.jit
def pack(target: cute.Pointer, records: Sequence[Sequence[Int32]], wanted: Int32, save_registers: bool = False) -> None:
    """Store the records whose bit is set in `wanted`, one after the other, in shared memory.

    `save_registers` stores word by word, as a vector store ties up a pair of registers for every record.
    """
    store = ptx.store_apart if const_expr(save_registers) else ptx.store
    for i, record in enumerate(records):
        if wanted & (1 << i) != 0:
            store(target, record)
            target += len(record)
