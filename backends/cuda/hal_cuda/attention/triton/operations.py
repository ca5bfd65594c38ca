"""`triton`: the attention operations for any GPU from sm80 on."""

import functools
from collections.abc import Callable, Iterator

import torch

import hal
from hal_cuda.attention import compressed, mla, mla_sequences, paged
from hal_cuda.attention.layout import Layout
from hal_cuda.attention.params import keys_per_accumulator
from hal_cuda.attention.triton import mla_prefill as rounds
from hal_cuda.attention.triton import tiling
from hal_cuda.attention.triton.schedules import QTiled, Queued, SplitKV
from hal_cuda.common.declaring import triton_kernel
from hal_cuda.common.sequences import BatchSizes
from hal_cuda.compile.binding import Plan, Planner, Stage

OPTIONS = ("unpaged", "table_rows", "shard", "fp8", "int8", "tensor_scale", "lse")
PAGED_OPTIONS = (*OPTIONS, "noncausal", "window", "softcap", "alibi_slopes", "sinks", "key_ranges", "tree_mask")
MLA_OPTIONS = (*OPTIONS, "fp8_tiles")
MAX_HEAD_SIZE = 512
SHORT_ROWS = 16  # outside a decode, a sequence uses split-KV up to this many rows for each KV head


class Paged:
    """Plans the `chunked_prefill` or `decode` calls of one layout."""

    def __init__(self, call: hal.AttentionCall) -> None:
        self._layout = layout = Layout(call, paged.describe(call), paged.traits_of(call))
        self._q_tiled, self._queued, self._split_kv = QTiled(layout), Queued(layout), SplitKV(layout, may_split=True)
        self._tiles = functools.cache(
            functools.partial(tiling.for_short_queries, layout.traits, layout.dtype, layout.gpu)
        )

    def plan(self, call: hal.AttentionCall) -> Callable[[hal.AttentionCall], None]:
        layout, sizes = self._layout, paged.sizes_of(call)
        if call.batch_invariant:  # one kernel and one tile for every token, and no split keys
            return Plan(layout.binder, self._q_tiled.plan_all(sizes)).run
        max_short, has_long, has_short = paged.divide_batch(call, sizes, layout.group, SHORT_ROWS)
        stages = [self._plan_long(call, sizes, max_short)] if has_long else []
        if has_short:
            stages.append(self._split_kv.plan(sizes, sizes.sequences, max_short, self._tiles(max_short * layout.group)))
        return Plan(layout.binder, *stages).run

    def _plan_long(self, call: hal.AttentionCall, sizes: BatchSizes, max_short: int) -> Stage:
        """A queue takes more launches, so it is used only where a sequence may have too few tiles to fill the GPU."""
        if not self._queued.count_slots(sizes, max_short, call.workspace_bytes):
            return self._q_tiled.plan(sizes, max_short)
        return self._queued.plan(sizes, max_short, call.batch.most_keys(call.cache), call.workspace_bytes)


class Absorbed:
    """Plans the `mla_decode` or `sparse_mla` calls of one layout."""

    def __init__(self, call: hal.MLACall) -> None:
        self._preparation = mla_sequences.preparation(call)
        self._layout = layout = self._preparation.layout
        self._split_kv = SplitKV(layout, may_split=not call.batch_invariant)
        self._tiles = functools.cache(functools.partial(tiling.for_latents, layout.traits, layout.dtype, layout.gpu))

    def plan(self, call: hal.MLACall) -> Callable[[hal.MLACall], None]:
        first, sizes, sequences, queries = self._preparation.plan(call)
        # With `batch_invariant`, the tiles may not depend on the other sequences.
        tiles = self._tiles(self._layout.group * (1 if call.batch_invariant else queries))
        if call.positions is not None:
            is_short = call.positions.shape[1] <= keys_per_accumulator(call.out.dtype == torch.float16)
            tiles = tiles._replace(promotes=not (is_short and call.out.itemsize == 2))
        return Plan(self._layout.binder, *first, self._split_kv.plan(sizes, sequences, queries, tiles)).run


def _schedule_lists(layout: Layout, batch_invariant: bool) -> compressed.PlanAttention:
    tiles = tiling.for_latents(layout.traits, layout.dtype, layout.gpu, layout.group)
    split_kv = SplitKV(layout, may_split=not batch_invariant)
    return lambda sizes, spare_bytes: split_kv.plan(sizes, sizes.sequences, 1, tiles, spare_bytes)


def _declines_decode(call: hal.MLACall) -> Iterator[str]:
    yield from mla.declines_sizes(call)
    yield from mla.declines_ragged_trees(call)


_declines_paged = functools.partial(paged.declines, max_head_size=MAX_HEAD_SIZE)


@triton_kernel("chunked_prefill", options=PAGED_OPTIONS, declines=_declines_paged, any_size=True)
def chunked_prefill(call: hal.AttentionCall) -> Planner[hal.AttentionCall]:
    return Paged(call).plan


@triton_kernel("decode", options=PAGED_OPTIONS, declines=_declines_paged, any_size=True)
def decode(call: hal.AttentionCall) -> Planner[hal.AttentionCall]:
    return Paged(call).plan


@triton_kernel(
    "mla_decode",
    options=(*MLA_OPTIONS, "noncausal", "ragged", "fp8_q", "tree_mask"),
    declines=_declines_decode,
    any_size=True,
)
def mla_decode(call: hal.MLACall) -> Planner[hal.MLACall]:
    return Absorbed(call).plan


@triton_kernel("sparse_mla", options=(*MLA_OPTIONS, "sinks"), declines=mla.declines_sizes, any_size=True)
def sparse_mla(call: hal.MLACall) -> Planner[hal.MLACall]:
    return Absorbed(call).plan


@triton_kernel("mla_prefill", options=(*MLA_OPTIONS, "layer", "noncausal"), declines=rounds.declines, any_size=True)
def mla_prefill(call: hal.MLAPrefillCall) -> Planner[hal.MLAPrefillCall]:
    return rounds.MLAPrefill(call, QTiled).plan


@triton_kernel(
    "compressed_attention",
    options=(*compressed.OPTIONS, "tensor_scale"),
    declines=functools.partial(compressed.declines, multiple=16),
    any_size=True,
)
def compressed_attention(call: hal.CompressedAttentionCall) -> Planner[hal.CompressedAttentionCall]:
    return compressed.Compressed(call, _schedule_lists).plan
