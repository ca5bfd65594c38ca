"""Which schedules a `chunked_prefill` or a `decode` gets.

Decodes use split-KV, as do steps whose tiles are too few or too uneven to fill the GPU. Other chunks use the persistent
kernel, with a work queue. In most short steps it needs no queue, and takes the decodes too; see `short_steps`.
"""

import functools
import math
from collections.abc import Callable

import torch

import hal
from hal_cuda.attention import paged, widening
from hal_cuda.attention.params import MIN_KEYS_TO_SPLIT
from hal_cuda.attention.sm90 import short_steps
from hal_cuda.attention.sm90.fp8_planner import Fp8Planner, Widened
from hal_cuda.attention.sm90.schedules import Persistent, SplitKV, may_pack
from hal_cuda.attention.sm90.short_steps import Step
from hal_cuda.common.sequences import BatchSizes
from hal_cuda.common.sm90.layout import WGMMA_ROWS
from hal_cuda.compile.binding import Plan, Stage


class Paged:
    """Serves all calls of one layout, and makes a `Plan` for each new size."""

    def __init__(self, call: hal.AttentionCall) -> None:
        self._layout = layout = widening.layout_for(call, paged.describe(call), paged.traits_of(call))
        self._persistent, self._split_kv = Persistent(layout), SplitKV(layout, may_pack=may_pack(call))
        self._fp8 = Fp8Planner(call, layout) if layout.traits.fp8 else None

    def plan(self, call: hal.AttentionCall) -> Callable[[hal.AttentionCall], None]:
        layout, sizes = self._layout, paged.sizes_of(call)
        if call.batch_invariant:
            return Plan(layout.binder, self._plan_invariant(call, sizes)).run
        division = paged.divide_batch(call, sizes, layout.group, WGMMA_ROWS)
        if not division.has_long or sizes.tokens <= division.max_short:
            return Plan(layout.binder, self._split_kv.plan(sizes, sizes.sequences, division.max_short)).run
        step = self._assess(call, sizes, call.batch.most_keys(call.cache))
        if self._fp8 and (widened := self._fp8.plan(call, sizes, step, division)):
            return self._plan_widened(widened, step, division).run
        if stage := self._plan_few_tiles(call, sizes, step):
            return Plan(layout.binder, stage).run
        if step.is_queueless and not (step.is_mixed and self._keeps_split_kv(sizes, step)):
            return Plan(layout.binder, self._persistent.plan_queueless(sizes, 0, step.is_even)).run
        for_any = self._plan_with_long(sizes, step, division).run
        if step.most_keys < MIN_KEYS_TO_SPLIT or call.batch.longest() is None:
            return for_any
        for_short = self._plan_with_long(sizes, self._assess(call, sizes, MIN_KEYS_TO_SPLIT - 1), division).run
        return functools.partial(_run_by_lengths, for_short, for_any)

    def _assess(self, call: hal.AttentionCall, sizes: BatchSizes, most_keys: int) -> Step:
        return short_steps.assess(call, sizes, self._layout, self._persistent.tile_m, most_keys)

    def _keeps_split_kv(self, sizes: BatchSizes, step: Step) -> bool:
        """Return whether a short step's decodes stay in split-KV, which is faster on shared prefixes."""
        layout = self._layout
        keys_per_sm = sizes.sequences * layout.kv_heads * step.tile_keys / layout.gpu.multiprocessors
        return self._split_kv.may_pack and keys_per_sm > short_steps.QUEUE_COST

    def _plan_invariant(self, call: hal.AttentionCall, sizes: BatchSizes) -> Stage:
        """Use one kernel and one tile for every token, and split no keys."""
        layout, step = self._layout, self._assess(call, sizes, call.batch.most_keys(call.cache))
        if step.is_short:
            return self._persistent.plan_queueless(sizes, 0, step.is_even)
        queries = call.batch.max_q_len or (sizes.q_len if call.op == "decode" else sizes.tokens)
        is_memory_bound = queries * layout.group <= WGMMA_ROWS and not layout.traits.fp8
        return self._persistent.plan(sizes, 0, 0, 0, is_memory_bound=is_memory_bound)

    def _plan_few_tiles(self, call: hal.AttentionCall, sizes: BatchSizes, step: Step) -> Stage | None:
        """Plan split-KV for all sequences, if whole tiles would leave many SMs idle.

        Masks rule that out, as split-KV reads a sequence's key ranges in one thread. So does a long context in a ragged
        batch: a long decode would use only the first head tile, and slices would reread more keys than L2 holds.
        """
        layout = self._layout
        queries = min(sizes.most_queries, step.max_queries) if layout.is_ragged else sizes.q_len
        rows, sizes = queries * layout.group, sizes._replace(most_queries=queries)
        if rows <= WGMMA_ROWS or layout.params.masks:
            return None
        if step.is_lopsided and call.causal and self._split_kv.can_slice():
            return self._split_kv.plan(sizes, sizes.sequences, queries, rereads_keys=True, slices=True)
        tiles = sizes.sequences * layout.kv_heads * math.ceil(rows / self._persistent.tile_m)
        is_long = layout.is_ragged and sizes.sequences > 1 and step.tile_keys > short_steps.MAX_TILE_KEYS
        if 2 * tiles > layout.gpu.multiprocessors or is_long:
            return None
        # Few keys do not pay for a combine kernel. Split-KV is planned even then, so that a warmup finds its kernel.
        stage = self._split_kv.plan(sizes, sizes.sequences, queries)
        return None if step.is_queueless and step.tile_keys <= short_steps.SPLIT_KV_COST else stage

    def _plan_widened(self, widened: Widened, step: Step, division: paged.Division) -> Plan:
        (stage, schedules, sizes, max_short), spare = widened, widening.beside_widened(self._layout)
        stages = [stage, *(_plan_persistent(*schedule, step, max_short, spare) for schedule in schedules)]
        if max_short and division.has_short:
            stages.append(self._split_kv.plan(sizes, sizes.sequences, max_short, spare_bytes=spare))
        return Plan(self._layout.binder, *stages)

    def _plan_with_long(self, sizes: BatchSizes, step: Step, division: paged.Division) -> Plan:
        layout, (max_short, _, has_short) = self._layout, division
        # A small step is bound by its launches, so the persistent kernel takes its decodes with short contexts too.
        # If all contexts are short, the split-KV launch can then be left out without changing a bit of the result.
        is_small = has_short and sizes.sequences * layout.kv_heads <= 2 * layout.gpu.multiprocessors
        min_keys = MIN_KEYS_TO_SPLIT if is_small else 0
        if step.most_keys < min_keys:
            max_short, has_short = 0, False
        stages = [_plan_persistent(self._persistent, sizes, step, max_short, layout.workspace_bytes, min_keys)]
        if has_short:
            stages.append(self._split_kv.plan(sizes, sizes.sequences, max_short, min_keys=min_keys))
        return Plan(layout.binder, *stages)


def _plan_persistent(
    schedule: Persistent, sizes: BatchSizes, step: Step, max_short: int, spare_bytes: int, min_keys: int = 0
) -> Stage:
    if step.is_queueless:
        return schedule.plan_queueless(sizes, max_short, step.is_even, min_keys)
    return schedule.plan(sizes, max_short, step.most_keys, spare_bytes, min_keys)


def _run_by_lengths(
    for_short: Callable[[hal.AttentionCall], None],
    for_any: Callable[[hal.AttentionCall], None],
    call: hal.AttentionCall,
) -> None:
    """Choose by the lengths on the host, except for a graph, whose replays may have others. Both give the same bits."""
    is_short = (call.batch.longest() or 0) < MIN_KEYS_TO_SPLIT and not torch.cuda.is_current_stream_capturing()
    (for_short if is_short else for_any)(call)
