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
MIN_SPLITS_NOT_TO_WIDEN, MAX_FP8_KEYS_PER_SPLIT = 4, 1536
MAX_WIDENED_DECODE_KEYS = 1 << 15  # of all sequences and KV heads. With more, split-KV on the FP8 keys is faster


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
        if call.batch_invariant:
            return Plan(layout.binder, self._plan_invariant(call, sizes)).run
        division = paged.divide_batch(call, sizes, layout.group, WGMMA_ROWS)
        if not division.has_long or sizes.tokens <= division.max_short:
            return Plan(layout.binder, self._split_kv.plan(sizes, sizes.sequences, division.max_short)).run
        queries = (
            min(sizes.most_queries, call.batch.max_q_len or sizes.tokens, sizes.tokens)
            if layout.is_ragged
            else sizes.q_len
        )
        if self._has_few_tiles(call, sizes, queries):
            return Plan(layout.binder, self._plan_few_tiles(call, sizes, queries)).run
        lengths = self._lengths(call, sizes)
        is_static = self._is_static(sizes, lengths)
        if is_static and lengths.fewest_queries > division.max_short:
            division = paged.Division(max_short=0, has_long=True, has_short=False)
        if is_static and (stages := self._plan_short_widened(call, sizes, division, lengths)):
            return Plan(layout.binder, *stages).run
        longest = lengths.tile_keys if is_static else lengths.most_keys
        for_any = self._plan_with_long(call, sizes, division, longest, is_static).run
        if longest < MIN_KEYS_TO_SPLIT or call.batch.longest() is None:
            return for_any
        is_static = self._is_static(sizes, lengths._replace(tile_keys=0))
        return functools.partial(
            _run_by_lengths, self._plan_with_long(call, sizes, division, 0, is_static).run, for_any
        )

    def _plan_invariant(self, call: hal.AttentionCall, sizes: BatchSizes) -> Stage:
        """Use one kernel and one tile for every token, and split no keys."""
        layout, persistent = self._layout, self._persistent
        if persistent.may_be_static and short_steps.is_short(sizes, self._lengths(call, sizes), layout):
            return persistent.plan_static(sizes, 0)
        queries = call.batch.max_q_len or (sizes.q_len if call.op == "decode" else sizes.tokens)
        is_memory_bound = queries * layout.group <= WGMMA_ROWS and not layout.traits.fp8
        return persistent.plan(sizes, 0, 0, 0, is_memory_bound=is_memory_bound)

    def _plan_few_tiles(self, call: hal.AttentionCall, sizes: BatchSizes, queries: int) -> Stage:
        """Use split-KV for chunks of up to `queries`, unless they have too few keys to pay for its combine kernel."""
        # It is planned in any case, so that a warmup finds its kernel at any context.
        split_kv = self._split_kv.plan(sizes._replace(most_queries=queries), sizes.sequences, queries)
        lengths = self._lengths(call, sizes)
        if lengths.tile_keys <= MAX_UNSPLIT_KEYS and self._is_static(sizes, lengths) and not self._layout.traits.fp8:
            return self._persistent.plan_static(sizes, 0)
        return split_kv

    def _plan_with_long(
        self, call: hal.AttentionCall, sizes: BatchSizes, division: paged.Division, longest: int, is_static: bool
    ) -> Plan:
        layout, (max_short, _, has_short) = self._layout, division
        # A small step is bound by its launches, so the persistent kernel takes its decodes with short contexts too.
        # If all contexts are short, the split-KV launch can then be left out without changing a bit of the result.
        is_small = has_short and sizes.sequences * layout.kv_heads <= 2 * layout.gpu.multiprocessors
        min_keys = MIN_KEYS_TO_SPLIT if is_small else 0
        min_widened, capacity = self._choose_widened(call, sizes, max_short)
        if longest < min_keys:
            max_short, has_short = 0, False
        spare = widening.beside_widened(layout) if capacity else layout.workspace_bytes
        stages, schedules = [], [(self._persistent, sizes)]
        if capacity:
            widen, wide_sizes = self._widening.plan(sizes, min_widened, capacity)
            stages, schedules = [widen], [(self._widened, wide_sizes), (self._not_widened, sizes)]
        for schedule, own_sizes in schedules:
            if is_static:
                stages.append(schedule.plan_static(own_sizes, max_short, min_keys))
            else:
                stages.append(schedule.plan(own_sizes, max_short, longest, spare, min_keys))
        if has_short:
            stages.append(self._split_kv.plan(sizes, sizes.sequences, max_short, min_keys=min_keys, spare_bytes=spare))
        return Plan(layout.binder, *stages)

    def _plan_short_widened(
        self, call: hal.AttentionCall, sizes: BatchSizes, division: paged.Division, lengths: Lengths
    ) -> list[Stage]:
        """Widen all long sequences of a short step, which saves the FP8 kernel's launch. Plan nothing if none gains.

        Decodes with few keys are widened too, which saves split-KV's launches.
        """
        layout, keys = self._layout, lengths.tile_keys
        if not self._choose_widened(call, sizes, division.max_short)[1]:
            return []
        is_small = keys < MIN_KEYS_TO_SPLIT and sizes.sequences * keys * layout.kv_heads <= MAX_WIDENED_DECODE_KEYS
        max_short = division.max_short if division.has_short and not is_small else 0
        capacity = min(sizes.sequences, sizes.tokens // (max_short + 1)) * lengths.most_keys
        if capacity > self._room(sizes):
            return []
        self._not_widened.compile()  # so that a warmup finds it, even if it tries only steps like this one
        # A sequence with more keys than declared must break a bound here, or it would take another's room.
        sizes = batch_sizes(call, is_decode=call.op == "decode", most_keys=call.batch.max_kv_len)
        widen, wide_sizes = self._widening.plan(sizes, max_short + 1, capacity)
        if not max_short:
            return [widen, self._all_widened.plan_static(wide_sizes, 0)]
        split_kv = self._split_kv.plan(sizes, sizes.sequences, max_short, spare_bytes=widening.beside_widened(layout))
        return [widen, self._widened.plan_static(wide_sizes, max_short), split_kv]

    def _choose_widened(self, call: hal.AttentionCall, sizes: BatchSizes, max_short: int) -> tuple[int, int]:
        """Return the fewest queries for which a sequence is widened, and for how many tokens to make room, or 0."""
        layout = self._layout
        min_queries = max(max_short + 1, math.ceil(MIN_ROWS_TO_WIDEN / layout.group))
        most_queries = sizes.tokens if layout.is_ragged else sizes.q_len
        if not layout.traits.fp8 or min(most_queries, call.batch.max_q_len or most_queries) < min_queries:
            return min_queries, 0
        wanted = min(sizes.sequences, sizes.tokens // min_queries) * call.batch.most_keys(call.cache)
        return min_queries, min(wanted, self._room(sizes))

    def _room(self, sizes: BatchSizes) -> int:
        return self._widening.room(self._layout.workspace_bytes - widening.beside_widened(self._layout), sizes)

    def _lengths(self, call: hal.AttentionCall, sizes: BatchSizes) -> Lengths:
        return short_steps.lengths_of(call, sizes, self._layout, self._persistent.tile_m)

    def _is_static(self, sizes: BatchSizes, lengths: Lengths) -> bool:
        layout, persistent = self._layout, self._persistent
        is_short = persistent.may_be_static and short_steps.is_short(sizes, lengths, layout)
        return is_short and not short_steps.needs_splits(sizes, lengths, layout, persistent.tile_m)

    def _has_few_tiles(self, call: hal.AttentionCall, sizes: BatchSizes, queries: int) -> bool:
        """Return whether chunks of that many queries leave half the SMs idle, so that they are better off in split-KV.

        Masks rule that out, as split-KV reads a sequence's key ranges in one thread.
        """
        layout, rows = self._layout, queries * self._layout.group
        tiles = sizes.sequences * layout.kv_heads * math.ceil(rows / self._persistent.tile_m)
        if (splits := layout.gpu.multiprocessors // tiles) < 2 or rows <= WGMMA_ROWS or layout.params.masks:
            return False
        keys = self._lengths(call, sizes).tile_keys
        if layout.traits.fp8 and rows >= MIN_ROWS_TO_WIDEN:
            return splits >= MIN_SPLITS_NOT_TO_WIDEN and MAX_UNSPLIT_KEYS < keys <= splits * MAX_FP8_KEYS_PER_SPLIT
        # A decode in a ragged batch would use only the first of a split's head tiles, which is slow on a long context.
        return sizes.sequences == 1 or not layout.is_ragged or keys <= short_steps.MAX_TILE_KEYS


def _run_by_lengths(
    for_short: Callable[[hal.AttentionCall], None],
    for_any: Callable[[hal.AttentionCall], None],
    call: hal.AttentionCall,
) -> None:
    """Choose by the lengths on the host, except for a graph, whose replays may have others. Both give the same bits."""
    is_short = (call.batch.longest() or 0) < MIN_KEYS_TO_SPLIT and not torch.cuda.is_current_stream_capturing()
    (for_short if is_short else for_any)(call)
