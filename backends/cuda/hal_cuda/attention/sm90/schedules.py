"""The launches of the Hopper kernel's two schedules: split-KV for short sequences, and persistent for long ones."""

import functools
import math
from typing import NamedTuple

import torch

from hal_cuda.attention.cute.params import MAX_PACKED_QUERIES, Prefixes, SplitKVParams, WorkQueue
from hal_cuda.attention.layout import Layout, count_splits
from hal_cuda.attention.params import MIN_KEYS_TO_SPLIT, Span, SplitRule
from hal_cuda.attention.records import SPLIT_RECORD_WORDS, WORK_TILE_BYTES
from hal_cuda.attention.sm90 import launch
from hal_cuda.attention.sm90.configs import CHUNK, COMBINE_CTAS_PER_SM, WGMMA_ROWS
from hal_cuda.attention.sm90.load_policy import EVICT_FIRST, NORMAL
from hal_cuda.common.arguments import Int32, Vector, divisor, int32, pointer_to, vector
from hal_cuda.common.sequences import BatchSizes
from hal_cuda.compile import launch as triton_launch
from hal_cuda.compile.binding import BoundKernel, Stage

FLOATS_PER_COMBINE_CTA = 2048  # of one partial result
MIN_BUSY_UNSPLIT = 0.6  # the least share of the SMs that is better left with one sparse query each
COMBINE_PROGRAMS = 2  # of `combine_tiles`, for each slot
TILES_PER_QUEUE_PROGRAM = 512  # of `build_work_queue`, if the sequences are alike

PARTIALS, RECORDS = pointer_to("partials", torch.float32), pointer_to("records", torch.int32)
RULE = SplitRule(int32("max_short"), int32("min_keys"))
NO_ROUND = Span(Int32(0), Int32(0), Int32(0))


def tile_heights(layout: Layout) -> tuple[int, ...]:
    """Return the rows that a tile can have. The persistent schedule uses the most."""
    if not layout.params.v:
        return 16, 32, WGMMA_ROWS
    if not layout.traits.fp8:
        return WGMMA_ROWS, 2 * WGMMA_ROWS
    heights = 16, 32, WGMMA_ROWS, 2 * WGMMA_ROWS
    return heights if layout.traits.value_size <= 2 * CHUNK else heights[:-1]  # a transposed O needs the registers


class SplitKV:
    """Equal splits of all sequences' keys, and a kernel that combines their partial results and fills the padding."""

    def __init__(self, layout: Layout, batch_invariant: bool = False, may_pack: bool = False) -> None:
        """With `may_pack`, it reads the shared prefixes that the batch names once."""
        self._may_pack = may_pack and bool(layout.prefix_lens.kind) and not batch_invariant
        self._layout, self._tiles, self._batch_invariant = layout, tile_heights(layout), batch_invariant
        self._kernels: dict[tuple[int, bool], BoundKernel] = {}

    def plan(
        self,
        sizes: BatchSizes,
        sequences: int,
        max_short: int,
        *,
        min_keys: int = 0,
        rereads_keys: bool = False,
        spare_bytes: int | None = None,
    ) -> Stage:
        """Plan for those of `sequences` that have at most `max_short` queries, and `min_keys` keys or more.

        L2 keeps the keys only if `rereads_keys`. `spare_bytes` is by default the whole workspace.
        """
        layout, all_rows = self._layout, max_short * self._layout.group
        # Tiles of different heights round differently, so with `batch_invariant` only the heads choose the height.
        least = layout.group if self._batch_invariant else all_rows
        tile_m = min([rows for rows in self._tiles if rows >= least], default=self._tiles[-1])
        # Packs get the tallest tile with one consumer, which is about as fast as a lower one if nothing is shared.
        pack_m = self._tiles[0] if self._tiles[0] == WGMMA_ROWS else WGMMA_ROWS // 2
        packs = self._may_pack and sequences > 1 and tile_m <= pack_m and 2 * layout.group <= pack_m
        tile_m = pack_m if packs else tile_m
        kernel = self._kernels.get((tile_m, packs)) or self._bind(tile_m, packs)
        head_tiles, rows = layout.kv_heads * math.ceil(all_rows / tile_m), min(all_rows, tile_m)
        floats = (tile_m // 2 if packs else rows) * layout.traits.value_size
        rows = tile_m if packs else 0 if self._batch_invariant else rows
        split_bytes = 2 * head_tiles * rows * layout.partial_bytes  # a partial result for each end of a split
        spare_bytes = layout.workspace_bytes if spare_bytes is None else spare_bytes
        most = min(layout.gpu.multiprocessors // head_tiles, spare_bytes // (split_bytes + 32))
        # Sparse queries are equally long, and idle SMs then cost less than their large partial results would.
        is_whole = layout.traits.keys == "sparse" and MIN_BUSY_UNSPLIT * most <= sequences <= most
        splits = sequences if is_whole else count_splits(most, sequences)
        combining = min(math.ceil(floats / FLOATS_PER_COMBINE_CTA), COMBINE_CTAS_PER_SM)
        values = sizes._asdict()
        values.update(
            rows=rows, max_short=max_short, min_keys=min_keys, l2_policy=NORMAL if rereads_keys else EVICT_FIRST
        )
        scratch = {"partials": splits * split_bytes if splits > 1 else 0, "records": 32 * splits}
        return Stage([kernel.at((head_tiles, splits, combining), values)], scratch)

    def _bind(self, tile_m: int, packs: bool) -> BoundKernel:
        layout = self._layout
        max_queries = min(tile_m // layout.group, MAX_PACKED_QUERIES)
        prefixes = Prefixes(layout.prefix_lens, divisor(max_queries)) if packs else ()
        kernel, _ = launch.bind(layout, tile_m, SplitKVParams(PARTIALS, RECORDS, int32("rows"), RULE, prefixes))
        self._kernels[tile_m, packs] = kernel
        return kernel


class TileSplits(NamedTuple):
    """Scratch memory for the KV splits of long tiles. Each split has a slot."""

    partials: torch.Tensor  # the slots' partial results, and then those that go from one MLA round to the next
    records: torch.Tensor
    slots: Int32


class Selection(NamedTuple):
    """The sequences that a persistent launch takes, beside its `SplitRule`: those whose flag is `wanted`."""

    flags: Vector  # without them, it takes all
    wanted: Int32


EVERY_SEQUENCE = Selection(vector(None), Int32(0))


class Persistent:
    """One kernel builds a queue of work tiles, a CTA on each SM works through it, and a third combines split tiles."""

    def __init__(self, layout: Layout, span: Span = NO_ROUND, selection: Selection = EVERY_SEQUENCE) -> None:
        self._selection = selection
        self._layout, self._span, self.tile_m = layout, span, tile_heights(layout)[-1]

    @functools.cached_property
    def _kernels(self) -> tuple[BoundKernel, BoundKernel, BoundKernel]:
        from hal_cuda.attention.triton.combine_tiles import combine_tiles
        from hal_cuda.attention.triton.work_queue import build_work_queue

        layout, queue = self._layout, pointer_to("work_queue", torch.int32)
        splits = TileSplits(PARTIALS, RECORDS, int32("slots"))
        attend, config = launch.bind(layout, self.tile_m, WorkQueue(PARTIALS, queue))
        constants = {"M": config.tile_m, "TRAITS": layout.traits, "OVERLAP": layout.gpu.overlaps_launches}
        arguments = layout.params, (RULE, self._selection), queue, int32("queue_size"), splits, self._span
        build = triton_launch.bind(layout.binder, build_work_queue, arguments, {"N": config.tile_n, **constants})
        return build, attend, triton_launch.bind(layout.binder, combine_tiles, (layout.params, splits), constants)

    def plan(self, sizes: BatchSizes, max_short: int, longest: int, spare_bytes: int, min_keys: int = 0) -> Stage:
        """Plan for the sequences with more than `max_short` queries, or fewer than `min_keys` keys.

        With a `max_short` of 0, this also fills the padding. `longest` is a guess at the most keys of a sequence, and
        a wrong one costs only time.
        """
        layout, (build, attend, combine) = self._layout, self._kernels
        slots = self._count_slots(sizes, max_short, spare_bytes) if longest >= MIN_KEYS_TO_SPLIT else 0
        sequences = min(sizes.sequences, sizes.tokens if min_keys else sizes.tokens // (max_short + 1))
        tiles = sizes.tokens * layout.group // self.tile_m + sequences
        queue_size = tiles * layout.kv_heads + slots
        programs = min(math.ceil((1 + queue_size) / sizes.sequences / TILES_PER_QUEUE_PROGRAM), 64)
        values = sizes._asdict()
        values.update(max_short=max_short, min_keys=min_keys, queue_size=queue_size, slots=slots, l2_policy=NORMAL)
        launches = [
            build.at((sizes.sequences, programs, 1), values),
            attend.at((max(1, min(queue_size, layout.gpu.multiprocessors)), 1, 1), values),
        ]
        if slots:
            launches.append(combine.at((slots, COMBINE_PROGRAMS, 1), values))
        scratch = {
            "partials": slots * self.tile_m * layout.partial_bytes,
            "records": slots * SPLIT_RECORD_WORDS * 4,
            "work_queue": (1 + queue_size) * WORK_TILE_BYTES,
        }
        return Stage(launches, scratch)

    def plan_round(self, sizes: BatchSizes, longest: int, spare_bytes: int) -> Stage:
        return self.plan(sizes, 0, longest, spare_bytes)

    def _count_slots(self, sizes: BatchSizes, max_short: int, spare_bytes: int) -> int:
        """Return two slots for each SM, or 0 if every sequence has so many tiles that none would be split."""
        layout = self._layout
        slot_bytes = self.tile_m * layout.partial_bytes + 4 * SPLIT_RECORD_WORDS + WORK_TILE_BYTES
        slots = min(2 * layout.gpu.multiprocessors, spare_bytes // slot_bytes)
        fewest_rows = (max_short + 1 if layout.is_ragged else sizes.q_len) * layout.group
        return slots if 3 * layout.kv_heads * math.ceil(fewest_rows / self.tile_m) <= slots else 0
