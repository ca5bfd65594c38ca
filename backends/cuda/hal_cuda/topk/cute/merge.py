"""The merge of candidates: the three steps of `kernel`, on `Candidates` in the place of a window.

What differs is that a row's padding may stand anywhere, so the number of its real items is unknown. Padding never
survives. If the threshold lets all real items in, the survivors are that number; else k of them show that there are
enough. A row that fits into shared memory needs no sample, and takes that threshold at once.

Positions should not repeat, but do in a buffer that was never filled. Such a row gets some of its positions, and -1.
"""

from collections.abc import Callable

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, const_expr, cute
from quack.compile_utils import make_fake_tensor

from hal_cuda.dsl import ptx
from hal_cuda.dsl.block import lane
from hal_cuda.topk.cute import cluster, shared
from hal_cuda.topk.cute.candidates import Candidates
from hal_cuda.topk.cute.cut import glance
from hal_cuda.topk.cute.items import LOWEST, Item
from hal_cuda.topk.cute.kernel import admit_next_kernel, compile_launch, launch_options
from hal_cuda.topk.cute.result import Result, write_all
from hal_cuda.topk.cute.rulers import ScoreRuler
from hal_cuda.topk.cute.select import select
from hal_cuda.topk.cute.shared import Shared
from hal_cuda.topk.cute.sift import collect, estimate
from hal_cuda.topk.cute.sizes import ITEM_BYTES, Plan, Variant
from hal_cuda.topk.cute.sources import Row, Sample, Survivors, fetch_first, unpack_first

PREFETCHED_TILES = 4  # per warp. All blocks together then ask for less than L2 holds


def compile_merge(variant: Variant) -> Callable[..., None]:
    """Needs no GPU. The result takes the arguments of `_launch` between `variant` and `stream`."""
    rows = cute.sym_int()
    candidates = make_fake_tensor(Float32, (cute.sym_int(), rows, cute.sym_int(), 2), leading_dim=None)
    out = make_fake_tensor(Int32, (rows, cute.sym_int()), leading_dim=None)
    return compile_launch(_launch, variant, candidates, Int64(0), Int32(0), out)


@cute.jit
def _launch(
    variant: cutlass.Constexpr,
    candidates: cute.Tensor,
    magic: Int64,
    bits: Int32,
    out: cute.Tensor,
    ordered: Boolean,
    plan: Plan,
    stream: object,
) -> None:
    options = launch_options(variant, out.shape[0], plan)
    hal_merge_topk(variant, candidates, magic, bits, out, ordered, plan).launch(**options, stream=stream)


@cute.kernel
def hal_merge_topk(
    variant: cutlass.Constexpr,
    candidates: cute.Tensor,
    magic: Int64,
    bits: Int32,
    out: cute.Tensor,
    ordered: Boolean,
    plan: Plan,
) -> None:
    index, part, _ = cute.arch.block_idx()
    smem = shared.allocate()
    window, result = Candidates.of(candidates, index, magic, bits, variant), Result.of(out, index, ordered, variant)
    sample = Sample.of(window, plan)
    row = Row(window, part, plan.parts) if const_expr(variant.clustered) else Row(window)
    if const_expr(variant.arch >= 90 and not variant.strided):
        _prefetch(sample, row)
    if const_expr(variant.clustered):
        cluster.open_barriers(smem)
    cute.arch.sync_threads()
    if const_expr(variant.arch >= 90):
        cute.arch.griddepcontrol_wait()  # up to here, the kernel before this one may still be running

    sample_words, row_words = fetch_first(sample), fetch_first(row)
    if part == 0:
        write_all(Int32(0), result)
    worst = Item(Float32(LOWEST), window.beyond - 1)
    threshold, high = worst, Float32(LOWEST)
    if window.length > plan.short:
        threshold, high = estimate(sample, sample_words, result.k, smem)
        threshold = Item(threshold.score, Int32(ptx.minimum(Uint32(threshold.position), worst.position)))

    count = total = collect(row, row_words, threshold, plan.capacity, smem)
    admit_next_kernel(variant)
    if const_expr(variant.clustered):
        cluster.await_barriers()
        offset, total = cluster.share_counts(count, part, plan.parts, smem)
    all_in = (threshold.score == LOWEST) & (threshold.position == worst.position)
    if ((total >= result.k) | all_in) & (total <= plan.capacity):
        if const_expr(variant.clustered):
            cluster.gather(count, offset, total, part, smem)
        if part == 0:
            _select(Survivors(window, smem.survivors, total), total, threshold.score, high, result, smem.stage, smem)
    elif part == 0:
        cute.arch.sync_threads()  # all have read the counter, which now goes on
        whole = Row(window)
        real = collect(whole, fetch_first(whole), worst, Int32(0), smem) - count
        _select(whole, real, worst.score, high, result, smem.survivors, smem)


@cute.jit
def _prefetch(sample: Sample, row: Row) -> None:
    """Into L2, where what the kernel before this one has yet to write will replace it."""
    ptx.prefetch(row.window.at(sample.position(Int32(0))))
    first, stop, step = row.walk()
    for i in cutlass.range_constexpr(PREFETCHED_TILES):
        if (lane() == 0) & (first + i * step < stop):
            ptx.prefetch_bulk(row.window.at(row.start(first + i * step)), ITEM_BYTES * row.tile_size)


@cute.jit
def _select(
    source: Row | Survivors, real: Int32, low: Float32, high: Float32, result: Result, stage: cute.Pointer, smem: Shared
) -> None:
    """From a source with that many real items. Their scores were seen to lie between `low` and `high`, if finite."""
    if real > 0:
        items = unpack_first(source, fetch_first(source))
        if low == LOWEST:
            low, high = glance(items, smem)
        best = result._replace(k=ptx.minimum(result.k, real))
        select(source, items, ScoreRuler.spanning(low, high), best, stage, smem)
