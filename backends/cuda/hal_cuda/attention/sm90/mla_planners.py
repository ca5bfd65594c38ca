"""Which schedules `mla_decode` and `sparse_mla` get. A planner serves one layout, with a `Plan` for each new size."""

from collections.abc import Callable

import hal
from hal_cuda.attention import mla, mla_sequences, widening
from hal_cuda.attention.sm90.schedules import SplitKV, may_pack
from hal_cuda.common.sequences import batch_sizes
from hal_cuda.compile.binding import Plan

MIN_READS_TO_WIDEN = 8  # of each key by sparse queries, on average


class Decode:
    """Plans `mla_decode`."""

    def __init__(self, call: hal.MLACall) -> None:
        self._preparation = mla_sequences.preparation(call)
        self._split_kv = SplitKV(self._preparation.layout, call.batch_invariant, may_pack(call) and not call.ragged)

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
        all_keys, spare = sizes.sequences * call.batch.most_keys(call.cache), widening.beside_widened(layout)
        is_reread = layout.params.tile_scales and 0 < MIN_READS_TO_WIDEN * all_keys <= sizes.tokens * k
        if is_reread and all_keys <= self._widening.room(layout.workspace_bytes - spare, sizes):
            widen, sizes = self._widening.plan(batch_sizes(call, most_keys=call.batch.max_kv_len), 1, all_keys)
            stage = self._widened.plan(sizes, sizes.tokens, 1, rereads_keys=True, spare_bytes=spare)
            return Plan(layout.binder, widen, stage).run
        stage = self._split_kv.plan(sizes, sizes.tokens, 1, rereads_keys=sizes.q_len * k > sizes.capacity)
        return Plan(layout.binder, stage).run
