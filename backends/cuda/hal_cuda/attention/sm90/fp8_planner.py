"""Which sequences of an FP8 `chunked_prefill` are widened first, and the persistent launches that then share them."""

import math
from typing import NamedTuple

import hal
from hal_cuda.attention import paged, widening
from hal_cuda.attention.layout import Layout
from hal_cuda.attention.params import Selection
from hal_cuda.attention.sm90.schedules import Persistent
from hal_cuda.attention.sm90.short_steps import Step
from hal_cuda.common.arguments import Int32, scratch_vector
from hal_cuda.common.sequences import BatchSizes, batch_sizes
from hal_cuda.compile.binding import Stage

MIN_ROWS_TO_WIDEN = 1024  # for each KV head. With fewer, a pass over the keys costs more than it saves
MAX_EXTRA_WIDENED_KEYS = 1 << 16  # over all KV heads: widening this many costs as much as the launches it saves
# Each tile converts its FP8 keys again. Beyond this many extra conversions, the launches that widen them once pay off.
# A short step without decodes needs fewer launches, so its limit is half of this.
MAX_EXTRA_FP8_READS = 800_000
TILE_COST = 128  # a tile's fixed cost in keys, for filling its pipeline and for its partly used blocks
CHANNELS_PER_READ = 256  # a key and value with more channels than this count as two conversions


class Widened(NamedTuple):
    """A plan to widen some sequences."""

    stage: Stage
    schedules: list[tuple[Persistent, BatchSizes]]  # the persistent launches, each with its own sizes
    sizes: BatchSizes  # for split-KV
    max_short: int  # the most queries of a sequence that is left to split-KV


class Fp8Planner:
    def __init__(self, call: hal.AttentionCall, layout: Layout) -> None:
        self._layout, self._widening, selected = layout, widening.Widening(call, layout), scratch_vector("selected")
        self._all_widened = Persistent(self._widening.wide_layout)
        self._widened = Persistent(self._widening.wide_layout, selection=Selection(selected, Int32(1)))
        self._not_widened = Persistent(layout, selection=Selection(selected, Int32(0)))

    def _pays(self, sizes: BatchSizes, step: Step) -> bool:
        """Return whether widening saves more than its launches cost, assuming that each chunk has `max_queries`."""
        layout, tile_m = self._layout, self._not_widened.tile_m
        extra_rows = sizes.tokens * (layout.group - MIN_ROWS_TO_WIDEN / step.max_queries) * layout.kv_heads
        mean_keys = min(step.tile_keys, step.most_keys - min(step.max_queries, step.most_keys) // 2)  # causal mask
        channels = layout.traits.key_size + layout.traits.value_size
        reads = extra_rows / tile_m * (mean_keys + TILE_COST) * math.ceil(channels / CHANNELS_PER_READ)
        return reads > MAX_EXTRA_FP8_READS / (2 if step.is_short and not step.is_mixed else 1)

    def plan(self, call: hal.AttentionCall, sizes: BatchSizes, step: Step, division: paged.Division) -> Widened | None:
        """Plan to widen the sequences with many rows, as far as they fit. Return None if that does not pay."""
        layout = self._layout
        min_queries = max(division.max_short + 1, math.ceil(MIN_ROWS_TO_WIDEN / layout.group))
        if step.max_queries < min_queries:
            return None
        # A warmup must find these kernels even if it tries no step that uses them.
        for part in (self._widening, self._widened, self._not_widened):
            part.compile()
        if not self._pays(sizes, step):
            return None
        room = self._widening.room(layout.workspace_bytes - widening.beside_widened(layout), sizes)
        wanted = min(sizes.sequences, sizes.tokens // min_queries)
        if not (capacity := min(wanted * step.most_keys, room)):
            return None
        if step.is_short and (widened := self._plan_short(call, sizes, step, division, wanted, room)):
            return widened
        stage, wide_sizes = self._widening.plan(sizes, min_queries, capacity)
        return Widened(stage, [(self._widened, wide_sizes), (self._not_widened, sizes)], sizes, division.max_short)

    def _plan_short(
        self, call: hal.AttentionCall, sizes: BatchSizes, step: Step, division: paged.Division, wanted: int, room: int
    ) -> Widened | None:
        """Widen more than the `wanted` sequences of a short step, if that is cheaper than the launches it saves.

        With all long sequences widened, the FP8 kernel needs no launch. With the decodes too, split-KV needs none.
        """
        affordable = MAX_EXTRA_WIDENED_KEYS // (step.tile_keys * self._layout.kv_heads)  # in sequences
        takes_all = step.is_queueless and (not step.is_mixed or sizes.sequences <= affordable)
        max_short = division.max_short if division.has_short and not takes_all else 0
        most = expected = min(sizes.sequences, sizes.tokens // (max_short + 1))
        if max_short:  # count the long sequences, assuming that no sequence is empty
            expected = min(most, 1 + (sizes.tokens - step.likely_queries - sizes.sequences + 1) // max_short)
        if most * step.most_keys > room or expected - wanted > affordable:
            return None
        # A sequence with more keys than declared must break a bound here, or it would take another's room.
        sizes = batch_sizes(call, is_decode=call.op == "decode", most_keys=call.batch.max_kv_len)
        stage, wide_sizes = self._widening.plan(sizes, max_short + 1, most * step.most_keys)
        return Widened(stage, [(self._widened if max_short else self._all_widened, wide_sizes)], sizes, max_short)
