"""Which schedules a call gets. A planner serves all calls of one layout, and makes a `Plan` for each new size."""

import functools
import math
from collections.abc import Callable

import torch

import hal
from hal_cuda.attention import mla, mla_sequences, paged, widening
from hal_cuda.attention.layout import Layout
from hal_cuda.attention.params import MIN_KEYS_TO_SPLIT
from hal_cuda.attention.sm90.schedules import Persistent, SplitKV
from hal_cuda.attention.triton.queue_schedule import Selection
from hal_cuda.common.arguments import Int32, scratch_vector
from hal_cuda.common.sequences import BatchSizes, batch_sizes
from hal_cuda.common.sm90.layout import WGMMA_ROWS
from hal_cuda.compile.binding import Plan, Stage

MIN_ROWS_TO_WIDEN = 512  # for each KV head. With fewer, a pass over the keys costs more than it saves
MIN_READS_TO_WIDEN = 8  # of each key by sparse queries, on average
MAX_PARTIALS_BYTES = 40 << 20  # enough for two tiles on each SM


def _beside_widened(layout: Layout) -> int:
    """Return the part of the workspace that partial results keep if there is a widened copy of the keys."""
    return min(layout.workspace_bytes // 2, MAX_PARTIALS_BYTES)


def _may_pack(call: hal.AttentionCall | hal.MLACall) -> bool:
    """Return whether every query of a call sees all of a prefix, from the same pages."""
    is_masked = any(getattr(call, mask, None) is not None for mask in ("window", "key_ranges", "tree_mask"))
    return call.causal and not is_masked and call.cache.is_paged and not call.batch.is_sharded


class Paged:
    """Plans `chunked_prefill` or `decode`."""

    def __init__(self, call: hal.AttentionCall) -> None:
        self._layout = layout = widening.layout_for(call, paged.describe(call), paged.traits_of(call))
        self._persistent, self._split_kv = Persistent(layout), SplitKV(layout, may_pack=_may_pack(call))
        if layout.traits.fp8:
            self._widening, selected = widening.Widening(call, layout), scratch_vector("selected")
            self._widened = Persistent(self._widening.wide_layout, selection=Selection(selected, Int32(1)))
            self._not_widened = Persistent(layout, selection=Selection(selected, Int32(0)))

    def plan(self, call: hal.AttentionCall) -> Callable[[hal.AttentionCall], None]:
        layout, sizes = self._layout, paged.sizes_of(call)
        if call.batch_invariant:  # one kernel and one tile for every token, and no split keys
            queries = call.batch.max_q_len or (sizes.q_len if call.op == "decode" else sizes.tokens)
            is_memory_bound = queries * layout.group <= WGMMA_ROWS and not layout.traits.fp8
            return Plan(layout.binder, self._persistent.plan(sizes, 0, 0, 0, is_memory_bound=is_memory_bound)).run
        division = paged.divide_batch(call, sizes, layout.group, self._short_rows(sizes))
        if not division.has_long or sizes.tokens <= division.max_short:
            return Plan(layout.binder, self._split_kv.plan(sizes, sizes.sequences, division.max_short)).run
        longest = call.batch.most_keys(call.cache)
        for_any = self._plan_with_long(call, sizes, division, longest).run
        if longest < MIN_KEYS_TO_SPLIT or call.batch.longest() is None:
            return for_any
        return functools.partial(_run_by_lengths, self._plan_with_long(call, sizes, division, 0).run, for_any)

    def _plan_with_long(
        self, call: hal.AttentionCall, sizes: BatchSizes, division: paged.Division, longest: int
    ) -> Plan:
        layout, (max_short, _, has_short) = self._layout, division
        # A small step is bound by its launches, so the persistent kernel takes its decodes with short contexts too.
        # If all contexts are short, the split-KV launch can then be left out without changing a bit of the result.
        is_small = has_short and sizes.sequences * layout.kv_heads <= 2 * layout.gpu.multiprocessors
        min_keys = MIN_KEYS_TO_SPLIT if is_small else 0
        min_widened = max(max_short + 1, math.ceil(MIN_ROWS_TO_WIDEN / layout.group))
        if longest < min_keys:
            max_short, has_short = 0, False
        capacity = self._count_widened(call, sizes, min_widened) if layout.traits.fp8 else 0
        spare = _beside_widened(layout) if capacity else layout.workspace_bytes
        stages: list[Stage] = []
        if capacity:
            widen, wide_sizes = self._widening.plan(sizes, min_widened, capacity)
            stages += widen, self._widened.plan(wide_sizes, max_short, longest, spare, min_keys)
        others = self._not_widened if capacity else self._persistent
        stages.append(others.plan(sizes, max_short, longest, spare, min_keys))
        if has_short:
            stages.append(self._split_kv.plan(sizes, sizes.sequences, max_short, min_keys=min_keys, spare_bytes=spare))
        return Plan(layout.binder, *stages)

    def _count_widened(self, call: hal.AttentionCall, sizes: BatchSizes, min_queries: int) -> int:
        """Return how many tokens to make room for, of sequences with that many queries. The others stay FP8."""
        most_queries = sizes.tokens if self._layout.is_ragged else sizes.q_len
        if min(most_queries, call.batch.max_q_len or most_queries) < min_queries:
            return 0
        wanted = min(sizes.sequences, sizes.tokens // min_queries) * call.batch.most_keys(call.cache)
        return min(wanted, self._widening.room(self._layout.workspace_bytes - _beside_widened(self._layout), sizes))

    def _short_rows(self, sizes: BatchSizes) -> int:
        """Return the most rows for which a sequence uses split-KV: 64, or all if equal chunks leave half the SMs idle.

        A ragged batch stays at 64. It may hold decodes, which would use only the first of a split's head tiles. So
        does one with masks, as split-KV reads a sequence's key ranges in one thread.
        """
        layout, rows = self._layout, sizes.q_len * self._layout.group
        tiles = sizes.sequences * layout.kv_heads * math.ceil(rows / self._persistent.tile_m)
        is_even = sizes.sequences == 1 or not layout.is_ragged
        is_widened = layout.traits.fp8 and rows >= MIN_ROWS_TO_WIDEN
        is_few = is_even and not (is_widened or layout.params.masks) and 2 * tiles <= layout.gpu.multiprocessors
        return max(rows, WGMMA_ROWS) if is_few else WGMMA_ROWS


def _run_by_lengths(
    for_short: Callable[[hal.AttentionCall], None],
    for_any: Callable[[hal.AttentionCall], None],
    call: hal.AttentionCall,
) -> None:
    """Choose by the lengths on the host, except for a graph, whose replays may have others. Both give the same bits."""
    is_short = (call.batch.longest() or 0) < MIN_KEYS_TO_SPLIT and not torch.cuda.is_current_stream_capturing()
    (for_short if is_short else for_any)(call)


class Decode:
    """Plans `mla_decode`."""

    def __init__(self, call: hal.MLACall) -> None:
        self._preparation = mla_sequences.preparation(call)
        self._split_kv = SplitKV(self._preparation.layout, call.batch_invariant, _may_pack(call) and not call.ragged)

    def plan(self, call: hal.MLACall) -> Callable[[hal.MLACall], None]:
        first, sizes, sequences, queries = self._preparation.plan(call)
        stage = self._split_kv.plan(sizes, sequences, queries, rereads_keys=call.ragged)  # a chunk's runs share keys
        return Plan(self._preparation.layout.binder, *first, stage).run


class Sparse:
    """Plans `sparse_mla`, in which each query is a sequence."""

    def __init__(self, call: hal.MLACall) -> None:
        self._layout = layout = widening.layout_for(call, mla.describe(call), mla.traits_of(call))
        self._split_kv = SplitKV(layout, call.batch_invariant)
        if layout.params.tile_scales:
            self._widening = widening.Widening(call, layout)
            self._widened = SplitKV(self._widening.wide_layout, call.batch_invariant)

    def plan(self, call: hal.MLACall) -> Callable[[hal.MLACall], None]:
        assert call.positions is not None
        layout, sizes, k = self._layout, batch_sizes(call), call.positions.shape[1]
        all_keys, spare = sizes.sequences * call.batch.most_keys(call.cache), _beside_widened(layout)
        is_reread = layout.params.tile_scales and 0 < MIN_READS_TO_WIDEN * all_keys <= sizes.tokens * k
        if is_reread and all_keys <= self._widening.room(layout.workspace_bytes - spare, sizes):
            widen, sizes = self._widening.plan(batch_sizes(call, most_keys=call.batch.max_kv_len), 1, all_keys)
            stage = self._widened.plan(sizes, sizes.tokens, 1, rereads_keys=True, spare_bytes=spare)
            return Plan(layout.binder, widen, stage).run
        stage = self._split_kv.plan(sizes, sizes.tokens, 1, rereads_keys=sizes.q_len * k > sizes.capacity)
        return Plan(layout.binder, stage).run
