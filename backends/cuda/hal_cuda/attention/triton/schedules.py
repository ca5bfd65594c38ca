"""The launches of the Triton kernels' schedules: tiled by queries, with or without a work queue, and split-KV."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch

from hal_cuda.attention.layout import NAN_KEY, Layout, count_splits
from hal_cuda.attention.params import BAND, NAN_KEY_BYTES, Span, Traits
from hal_cuda.attention.triton import tiling
from hal_cuda.attention.triton.queue_schedule import PARTIALS, QUEUE, RECORDS, QueueSchedule
from hal_cuda.attention.triton.tiling import TileConfig
from hal_cuda.common.arguments import Int32, int32, pointer_to
from hal_cuda.common.sequences import BatchSizes
from hal_cuda.compile import launch
from hal_cuda.compile.binding import BoundKernel, Launch, Stage

COMBINE_PROGRAMS = 16  # per SM, at most


class QTiled:
    """A program for each tile of queries and KV head. With a `span` it attends to a round of an MLA prefill."""

    def __init__(self, layout: Layout, span: Span | None = None) -> None:
        self._layout, self._span, self._band = layout, span, min(BAND, layout.kv_heads)
        self._tiles = tiling.for_long_queries(layout.traits, layout.dtype, layout.gpu)

    @functools.cached_property
    def _kernel(self) -> BoundKernel:
        from hal_cuda.attention.triton.mla_rounds import attend_round
        from hal_cuda.attention.triton.q_tiled import q_tiled

        layout, tiles, band = self._layout, self._tiles, Int32(self._band)
        arguments: tuple[Any, ...] = layout.params, int32("max_short"), band
        if self._span:
            arguments = layout.params, band, PARTIALS, self._span
        function, constants = attend_round if self._span else q_tiled, tiles.constants(layout.traits)
        return launch.bind(layout.binder, function, arguments, constants, warps=tiles.warps, stages=tiles.stages)

    def plan(self, sizes: BatchSizes, max_short: int) -> Stage:
        """Plan for the sequences with more than `max_short` queries."""
        tiles = sizes.tokens * self._layout.group // self._tiles.tile_m + sizes.sequences  # see `find_tile`
        grid = tiles * self._band, math.ceil(self._layout.kv_heads / self._band), 1
        return Stage([self._kernel.at(grid, sizes._asdict() | {"max_short": max_short})], {})

    def plan_all(self, sizes: BatchSizes) -> Stage:
        """Plan for all sequences, and for the padding."""
        launches = [*self.plan(sizes, 0).launches]
        if self._layout.is_ragged:
            launches.append(self._padding.at((self._layout.gpu.multiprocessors, 1, 1), sizes._asdict()))
        return Stage(launches, {})

    @functools.cached_property
    def _padding(self) -> BoundKernel:
        from hal_cuda.attention.triton.q_tiled import write_padding

        return launch.bind(self._layout.binder, write_padding, (self._layout.params,), {"TRAITS": self._layout.traits})

    def plan_round(self, sizes: BatchSizes, longest: int, spare_bytes: int) -> Stage:
        return self.plan(sizes, 0)


class Queued(QueueSchedule):
    """A program for each work tile of a queue, which splits the keys of a few long tiles among all SMs."""

    def __init__(self, layout: Layout) -> None:
        self._tiles = tiling.for_long_queries(layout.traits, layout.dtype, layout.gpu)
        super().__init__(layout, self._tiles.applied_to(layout.traits), self._tiles.tile_m)

    def _bind_attention(self) -> tuple[BoundKernel, int]:
        from hal_cuda.attention.triton.q_tiled import attend_work_tile

        layout, tiles = self._layout, self._tiles
        constants = tiles.constants(layout.traits) | {"OVERLAP": layout.gpu.overlaps_launches}
        arguments, options = (layout.params, QUEUE, PARTIALS), {"warps": tiles.warps, "stages": tiles.stages}
        return launch.bind(layout.binder, attend_work_tile, arguments, constants, **options), tiles.tile_n

    def _launch_attention(self, kernel: BoundKernel, work_tiles: int, values: dict[str, int]) -> Launch:
        return kernel.at((work_tiles, 1, 1), values)


class SplitScratch(NamedTuple):
    """Scratch memory between `split_kv` and `combine`."""

    partials: torch.Tensor
    # Whether any sequence breaks a bound, in the first 16 bytes. Then for each split sequence: its first query, its
    # queries, its first split, and its later ones.
    records: torch.Tensor
    nan_key: torch.Tensor
    rows: Int32  # in each partial result; 0 if no sequence may be split
    by_sequence: Int32  # whether there is a slot for each sequence, or for each split. `combine` runs on the fewer


SCRATCH = SplitScratch(
    PARTIALS,
    RECORDS,
    pointer_to(NAN_KEY, torch.int32),
    int32("rows"),
    int32("by_sequence"),
)


class SplitKV:
    """Equal splits of all sequences' keys, and a kernel that combines their partial results and fills the padding."""

    def __init__(self, layout: Layout, may_split: bool) -> None:
        self._layout, self._may_split = layout, may_split
        self._kernels: dict[TileConfig, tuple[BoundKernel, BoundKernel, Traits, Traits]] = {}

    def plan(
        self, sizes: BatchSizes, sequences: int, max_short: int, tiles: TileConfig, spare_bytes: int | None = None
    ) -> Stage:
        """Plan for those of `sequences` with at most `max_short` queries. By default it may use all the workspace."""
        if tiles not in self._kernels:
            self._kernels[tiles] = self._bind(tiles)
        (split, combine, traits, combined), layout = self._kernels[tiles], self._layout
        head_tiles = layout.kv_heads * math.ceil(max_short * layout.group / tiles.tile_m)
        rows, sms = min(max_short * layout.group, tiles.tile_m), layout.gpu.multiprocessors
        split_bytes = 2 * head_tiles * rows * traits.partial_width * 4  # a partial result for each end of a split
        most = tiles.resident * sms // head_tiles
        spare_bytes = layout.workspace_bytes if spare_bytes is None else spare_bytes
        splits = count_splits(min(most, spare_bytes // (split_bytes + 16)) if self._may_split else most, sequences)
        if not self._may_split or splits == 1:
            rows = split_bytes = 0
        slots = min(splits, sequences)
        pieces = min(max(1, rows * combined.value_chunks), max(4, COMBINE_PROGRAMS * sms // (head_tiles * slots)))
        values = sizes._asdict() | {"max_short": max_short, "rows": rows, "by_sequence": slots < splits}
        launches = [split.at((head_tiles, 1, splits), values), combine.at((head_tiles, pieces, slots), values)]
        return Stage(launches, {"partials": splits * split_bytes, "records": 16 * (1 + slots), NAN_KEY: NAN_KEY_BYTES})

    def _bind(self, tiles: TileConfig) -> tuple[BoundKernel, BoundKernel, Traits, Traits]:
        from hal_cuda.attention.triton.split_kv import combine, split_kv

        layout, traits = self._layout, tiles.applied_to(self._layout.traits)
        arguments, overlap = (layout.params, int32("max_short"), SCRATCH), {"OVERLAP": layout.gpu.overlaps_launches}
        constants = tiles.constants(traits) | overlap
        options = {"warps": tiles.warps, "stages": tiles.stages, "registers": tiles.registers}
        split = launch.bind(layout.binder, split_kv, arguments, constants, **options)
        block_d = 128 if traits.value_width % 128 == 0 else traits.block_d
        # `combine` computes no scores, so it is the same kernel with or without a bias or promotion.
        combined = dataclasses.replace(traits, block_d=block_d, promotes=True, biased=False)
        arguments = layout.params._replace(bias=()), *arguments[1:]
        # With few registers, `combine` fits beside the programs that it waits for, which hides its launch.
        loaded_rows, registers = (32, 0) if traits.warps_split_keys else (16, 64)
        constants = {"M": tiles.tile_m, "LOADED_ROWS": loaded_rows, "TRAITS": combined, **overlap}
        return split, launch.bind(layout.binder, combine, arguments, constants, registers=registers), traits, combined
