"""The launches of a work queue: one kernel builds it, an attention kernel runs it, and a third combines split tiles."""

import abc
import dataclasses
import functools
import math
from typing import NamedTuple

import torch

from hal_cuda.attention.layout import Layout
from hal_cuda.attention.params import MIN_KEYS_TO_SPLIT, Selection, Span, SplitRule, Traits
from hal_cuda.attention.records import SPLIT_RECORD_WORDS, WORK_TILE_BYTES
from hal_cuda.common.arguments import Int32, int32, pointer_to, vector
from hal_cuda.common.sequences import BatchSizes
from hal_cuda.compile import launch
from hal_cuda.compile.binding import BoundKernel, Launch, Stage

COMBINE_PROGRAMS = 2  # of `combine_tiles`, for each slot
SATURATING_SHARE = 0.45  # of the SMs: on an H100, these are enough to saturate the memory
TILES_PER_QUEUE_PROGRAM = 512  # of `build_work_queue`, if the sequences are alike

PARTIALS, RECORDS = pointer_to("partials", torch.float32), pointer_to("records", torch.int32)
QUEUE = pointer_to("work_queue", torch.int32)
RULE = SplitRule(int32("max_short"), int32("min_keys"))
NO_ROUND = Span(Int32(0), Int32(0), Int32(0))


class TileSplits(NamedTuple):
    """Scratch memory for the KV splits of long tiles. Each split has a slot."""

    partials: torch.Tensor  # the slots' partial results, and then those that go from one MLA round to the next
    records: torch.Tensor
    slots: Int32


EVERY_SEQUENCE = Selection(vector(None), Int32(0))


class QueueSchedule(abc.ABC):
    """A subclass supplies the attention kernel, which has these `traits` and tiles of `tile_m` rows."""

    def __init__(
        self, layout: Layout, traits: Traits, tile_m: int, span: Span = NO_ROUND, selection: Selection = EVERY_SEQUENCE
    ) -> None:
        self._layout, self._traits, self.tile_m, self._span, self._selection = layout, traits, tile_m, span, selection
        self._tile_bytes = tile_m * 4 * traits.partial_width  # of a tile's partial results

    @abc.abstractmethod
    def _bind_attention(self) -> tuple[BoundKernel, int]:
        """Return the attention kernel, and the keys in its KV block."""

    @abc.abstractmethod
    def _launch_attention(self, kernel: BoundKernel, work_tiles: int, values: dict[str, int]) -> Launch:
        """Return its launch for a queue of at most that many work tiles."""

    @functools.cached_property
    def _kernels(self) -> tuple[BoundKernel, BoundKernel, BoundKernel]:
        from hal_cuda.attention.triton.combine_tiles import combine_tiles
        from hal_cuda.attention.triton.work_queue import build_work_queue

        layout, splits = self._layout, TileSplits(PARTIALS, RECORDS, int32("slots"))
        attend, tile_n = self._bind_attention()
        # The other two kernels compute no scores, so calls with and without a bias share them.
        params, traits = layout.params._replace(bias=()), dataclasses.replace(self._traits, biased=False)
        constants = {"M": self.tile_m, "TRAITS": traits, "OVERLAP": layout.gpu.overlaps_launches}
        limits = int32("queue_size"), int32("fewest_ctas")
        arguments = params, (RULE, self._selection), QUEUE, *limits, splits, self._span
        build = launch.bind(layout.binder, build_work_queue, arguments, {"N": tile_n, **constants})
        return build, attend, launch.bind(layout.binder, combine_tiles, (params, splits), constants)

    def compile(self) -> None:
        """Compile the kernels now, and not in the first `plan`."""
        _ = self._kernels

    def plan(
        self,
        sizes: BatchSizes,
        max_short: int,
        longest: int,
        spare_bytes: int,
        min_keys: int = 0,
        is_memory_bound: bool = False,
    ) -> Stage:
        """Plan for the sequences with more than `max_short` queries, or fewer than `min_keys` keys.

        With a `max_short` of 0, this also fills the padding. `longest` is a guess at the most keys of a sequence, and
        a wrong one costs only time. With `is_memory_bound`, the queue may leave SMs idle; see `work_queue`.
        """
        layout, (build, attend, combine) = self._layout, self._kernels
        slots = self.count_slots(sizes, max_short, spare_bytes) if longest >= MIN_KEYS_TO_SPLIT else 0
        queue_size = self.count_tiles(sizes, max_short, min_keys) + slots
        programs = min(math.ceil((1 + queue_size) / sizes.sequences / TILES_PER_QUEUE_PROGRAM), 64)
        values = sizes._asdict()
        values.update(max_short=max_short, min_keys=min_keys, queue_size=queue_size, slots=slots)
        values["fewest_ctas"] = math.ceil(layout.gpu.multiprocessors * (SATURATING_SHARE if is_memory_bound else 1))
        launches = [
            build.at((sizes.sequences, programs, 1), values),
            self._launch_attention(attend, max(1, queue_size), values),
        ]
        if slots:
            launches.append(combine.at((slots, COMBINE_PROGRAMS, 1), values))
        scratch = {
            "partials": slots * self._tile_bytes,
            "records": slots * SPLIT_RECORD_WORDS * 4,
            "work_queue": (1 + queue_size) * WORK_TILE_BYTES,
        }
        return Stage(launches, scratch)

    def count_tiles(self, sizes: BatchSizes, max_short: int, min_keys: int) -> int:
        """Return the most work tiles that the sequences of `plan` can have, if none is split."""
        sequences = min(sizes.sequences, sizes.tokens if min_keys else sizes.tokens // (max_short + 1))
        return (sizes.tokens * self._layout.group // self.tile_m + sequences) * self._layout.kv_heads

    def count_slots(self, sizes: BatchSizes, max_short: int, spare_bytes: int) -> int:
        """Return two slots for each SM, or 0 if every sequence has so many tiles that none would be split."""
        layout = self._layout
        slot_bytes = self._tile_bytes + 4 * SPLIT_RECORD_WORDS + WORK_TILE_BYTES
        slots = min(2 * layout.gpu.multiprocessors, spare_bytes // slot_bytes)
        fewest_rows = (max_short + 1 if layout.is_ragged else sizes.q_len) * layout.group
        return slots if 3 * layout.kv_heads * math.ceil(fewest_rows / self.tile_m) <= slots else 0
