"""Which schedules a `chunked_prefill` or a `decode` gets."""

import functools
import math
from collections.abc import Callable

import torch

import hal
from hal_cuda.attention import paged, widening
from hal_cuda.attention.params import MIN_KEYS_TO_SPLIT, Selection
from hal_cuda.attention.sm90 import short_steps
from hal_cuda.attention.sm90.schedules import Persistent, SplitKV, may_pack
from hal_cuda.attention.sm90.short_steps import Lengths
from hal_cuda.common.arguments import Int32, scratch_vector
from hal_cuda.common.sequences import BatchSizes, batch_sizes
from hal_cuda.common.sm90.layout import WGMMA_ROWS
from hal_cuda.compile.binding import Plan, Stage

MIN_ROWS_TO_WIDEN = 512  # for each KV head. With fewer, a pass over the keys costs more than it saves
MAX_UNSPLIT_KEYS = 512  # a chunk's tiles run through so few faster than splits of them are combined


class Paged:
    """Serves all calls of one layout, and makes a `Plan` for each new size."""

    def __init__(self, call: hal.AttentionCall) -> None:
        self._layout = layout = widening.layout_for(call, paged.describe(call), paged.traits_of(call))
        self._persistent, self._split_kv = Persistent(layout), SplitKV(layout, may_pack=may_pack(call))
        if layout.traits.fp8:
            self._widening, selected = widening.Widening(call, layout), scratch_vector("selected")
            self._all_widened = Persistent(self._widening.wide_layout)
            self._widened = Persistent(self._widening.wide_layout, selection=Selection(selected, Int32(1)))
            self._not_widened = Persistent(layout, selection=Selection(selected, Int32(0)))

    def plan(self, call: hal.AttentionCall) -> Callable[[hal.AttentionCall], None]:
        layout, sizes = self._layout, paged.sizes_of(call)
        lengths = short_steps.lengths_of(call, sizes, layout, self._persistent.tile_m)
        if call.batch_invariant:
            return Plan(layout.binder, self._plan_invariant(call, sizes, lengths)).run
        division = paged.divide_batch(call, sizes, layout.group, self._short_rows(sizes, lengths))
        if not division.has_long or sizes.tokens <= division.max_short:
            return Plan(layout.binder, self._split_kv.plan(sizes, sizes.sequences, division.max_short)).run
        if lengths.fewest_queries > division.max_short and self._is_static(sizes, lengths):
            division = paged.Division(max_short=0, has_long=True, has_short=False)
        for_any = self._plan_with_long(call, sizes, division, lengths).run
        if lengths.most_keys < MIN_KEYS_TO_SPLIT or call.batch.longest() is None:
            return for_any
        for_short = self._plan_with_long(call, sizes, division, lengths._replace(most_keys=0, tile_keys=0)).run
        return functools.partial(_run_by_lengths, for_short, for_any)

    def _plan_invariant(self, call: hal.AttentionCall, sizes: BatchSizes, lengths: Lengths) -> Stage:
        """Use one kernel and one tile for every token, and split no keys."""
        layout, persistent = self._layout, self._persistent
        if persistent.may_be_static and short_steps.is_short(sizes, lengths, layout):
            return persistent.plan_static(sizes, 0)
        queries = call.batch.max_q_len or (sizes.q_len if call.op == "decode" else sizes.tokens)
        is_memory_bound = queries * layout.group <= WGMMA_ROWS and not layout.traits.fp8
        return persistent.plan(sizes, 0, 0, 0, is_memory_bound=is_memory_bound)

    def _plan_with_long(
        self, call: hal.AttentionCall, sizes: BatchSizes, division: paged.Division, lengths: Lengths
    ) -> Plan:
        layout, (max_short, _, has_short), is_static = self._layout, division, self._is_static(sizes, lengths)
        # A small step is bound by its launches, so the persistent kernel takes its decodes with short contexts too.
        # If all contexts are short, the split-KV launch can then be left out without changing a bit of the result.
        is_small = has_short and sizes.sequences * layout.kv_heads <= 2 * layout.gpu.multiprocessors
        min_keys = MIN_KEYS_TO_SPLIT if is_small else 0
        if (lengths.tile_keys if is_static else lengths.most_keys) < min_keys:
            max_short, has_short = 0, False
        stages, takers, spare = self._plan_widening(call, sizes, division, lengths)
        for persistent, own_sizes in takers:
            if is_static:
                stages.append(persistent.plan_static(own_sizes, max_short, min_keys))
            else:
                stages.append(persistent.plan(own_sizes, max_short, lengths.most_keys, spare, min_keys))
        if has_short:
            stages.append(self._split_kv.plan(sizes, sizes.sequences, max_short, min_keys=min_keys, spare_bytes=spare))
        return Plan(layout.binder, *stages)

    def _plan_widening(
        self, call: hal.AttentionCall, sizes: BatchSizes, division: paged.Division, lengths: Lengths
    ) -> tuple[list[Stage], list[tuple[Persistent, BatchSizes]], int]:
        """Return the widening, if any, the schedules that share the long sequences, and the workspace left to them."""
        layout = self._layout
        min_queries = max(division.max_short + 1, math.ceil(MIN_ROWS_TO_WIDEN / layout.group))
        capacity = self._count_widened(call, sizes, min_queries) if layout.traits.fp8 else 0
        if not capacity:
            return [], [(self._persistent, sizes)], layout.workspace_bytes
        spare, most_keys = widening.beside_widened(layout), call.batch.most_keys(call.cache)
        if not division.has_short and lengths.fewest_queries >= min_queries and capacity == sizes.sequences * most_keys:
            # A sequence with more keys than declared now breaks a bound, or it would take another's room.
            bounded = batch_sizes(call, is_decode=call.op == "decode", most_keys=call.batch.max_kv_len)
            widen, wide_sizes = self._widening.plan(bounded, 1, capacity)
            return [widen], [(self._all_widened, wide_sizes)], spare
        widen, wide_sizes = self._widening.plan(sizes, min_queries, capacity)
        return [widen], [(self._widened, wide_sizes), (self._not_widened, sizes)], spare

    def _count_widened(self, call: hal.AttentionCall, sizes: BatchSizes, min_queries: int) -> int:
        """Return how many tokens to make room for, of sequences with that many queries. The others stay FP8."""
        most_queries = sizes.tokens if self._layout.is_ragged else sizes.q_len
        if min(most_queries, call.batch.max_q_len or most_queries) < min_queries:
            return 0
        wanted = min(sizes.sequences, sizes.tokens // min_queries) * call.batch.most_keys(call.cache)
        room = self._widening.room(self._layout.workspace_bytes - widening.beside_widened(self._layout), sizes)
        return min(wanted, room)

    def _is_static(self, sizes: BatchSizes, lengths: Lengths) -> bool:
        layout, persistent = self._layout, self._persistent
        is_short = persistent.may_be_static and short_steps.is_short(sizes, lengths, layout)
        return is_short and not short_steps.needs_splits(sizes, lengths, layout, persistent.tile_m)

    def _short_rows(self, sizes: BatchSizes, lengths: Lengths) -> int:
        """Return the most rows for which a sequence uses split-KV: 64, or all if equal chunks leave half the SMs idle.

        A ragged batch stays at 64. It may hold decodes, which would use only the first of a split's head tiles. So
        does one with masks, as split-KV reads a sequence's key ranges in one thread.
        """
        layout, rows = self._layout, sizes.q_len * self._layout.group
        tiles = sizes.sequences * layout.kv_heads * math.ceil(rows / self._persistent.tile_m)
        is_even = sizes.sequences == 1 or not layout.is_ragged
        is_widened = layout.traits.fp8 and rows >= MIN_ROWS_TO_WIDEN
        is_few = is_even and not (is_widened or layout.params.masks) and 2 * tiles <= layout.gpu.multiprocessors
        return max(rows, WGMMA_ROWS) if is_few and lengths.tile_keys > MAX_UNSPLIT_KEYS else WGMMA_ROWS


def _run_by_lengths(
    for_short: Callable[[hal.AttentionCall], None],
    for_any: Callable[[hal.AttentionCall], None],
    call: hal.AttentionCall,
) -> None:
    """Choose by the lengths on the host, except for a graph, whose replays may have others. Both give the same bits."""
    is_short = (call.batch.longest() or 0) < MIN_KEYS_TO_SPLIT and not torch.cuda.is_current_stream_capturing()
    (for_short if is_short else for_any)(call)
