"""The launches of the Hopper kernel's two schedules: split-KV for short sequences, and persistent for long ones."""

import math
from collections.abc import Mapping

import hal
from hal_cuda.attention.cute.params import MAX_PACKED_QUERIES, Prefixes, QueuelessParams, SplitKVParams, WorkQueue
from hal_cuda.attention.layout import Layout, count_splits
from hal_cuda.attention.params import Selection, Span
from hal_cuda.attention.sm90 import launch
from hal_cuda.attention.sm90.configs import COMBINE_CTAS_PER_SM
from hal_cuda.attention.triton.queue_schedule import (
    EVERY_SEQUENCE,
    NO_ROUND,
    PARTIALS,
    QUEUE,
    RECORDS,
    RULE,
    QueueSchedule,
)
from hal_cuda.common.arguments import divisor, int32
from hal_cuda.common.sequences import BatchSizes
from hal_cuda.common.sm90.layout import CHUNK, EVICT_FIRST, NORMAL, WGMMA_ROWS
from hal_cuda.compile.binding import BoundKernel, Launch, Stage

FLOATS_PER_COMBINE_CTA = 2048  # of one partial result
MIN_BUSY_UNSPLIT = 0.6  # the least share of the SMs that is better left with one sparse query each


def tile_heights(layout: Layout) -> tuple[int, ...]:
    """Return the rows that a tile of split-KV can have."""
    if not layout.params.v:
        return 16, 32, WGMMA_ROWS
    return (16, 32, WGMMA_ROWS, 2 * WGMMA_ROWS) if layout.traits.fp8 else (WGMMA_ROWS, 2 * WGMMA_ROWS)


def persistent_tile_height(layout: Layout) -> int:
    """Return the rows of a persistent tile. Heads of up to 64 get three consumers; `consumer_dense` says why."""
    traits = layout.traits
    is_narrow = traits.keys == "cached" and not traits.fp8 and max(traits.key_size, traits.value_size) <= CHUNK
    return 3 * WGMMA_ROWS if is_narrow else tile_heights(layout)[-1]


def may_pack(call: hal.AttentionCall | hal.MLACall) -> bool:
    """Return whether every query of a call sees all of a prefix, from the same pages."""
    is_masked = any(getattr(call, mask, None) is not None for mask in ("window", "key_ranges", "tree_mask"))
    return call.causal and not is_masked and call.cache.is_paged and not call.batch.is_sharded


class SplitKV:
    """Equal splits of all sequences' keys, and a kernel that combines their partial results and fills the padding."""

    def __init__(self, layout: Layout, batch_invariant: bool = False, may_pack: bool = False, tile_m: int = 0) -> None:
        """With `may_pack`, it reads the shared prefixes that the batch names once. `tile_m` fixes the tiles' height."""
        self.may_pack = may_pack and bool(layout.prefix_lens.kind) and not batch_invariant
        self._layout, self._batch_invariant = layout, batch_invariant
        self._tiles = (tile_m,) if tile_m else tile_heights(layout)
        self._kernels: dict[tuple[int, bool], BoundKernel] = {}

    def can_slice(self) -> bool:
        """Return whether a tile holds a whole query, and the workspace holds two partial results for each SM."""
        layout, tile_m = self._layout, self._tiles[-1]
        needed = 2 * layout.gpu.multiprocessors * tile_m * layout.partial_bytes
        return layout.group <= tile_m and needed <= layout.workspace_bytes

    def plan(
        self,
        sizes: BatchSizes,
        sequences: int,
        max_short: int,
        *,
        min_keys: int = 0,
        rereads_keys: bool = False,
        slices: bool = False,
        spare_bytes: int | None = None,
        combines: bool = True,
        variables: Mapping[str, int] | None = None,
    ) -> Stage:
        """Plan for those of `sequences` that have at most `max_short` queries, and `min_keys` keys or more.

        L2 keeps the keys only if `rereads_keys`. `spare_bytes` is by default the whole workspace. Without
        `combines`, which only compressed keys allow, the CTAs take whole sequences round-robin and no combine kernel
        follows. `variables` stands in for `sizes` if the layout has more variables. With `slices`, the splits also
        divide the queries; see `cute.ragged_splits`. That needs a causal call, and tiles of more than 64 rows.
        """
        layout, all_rows = self._layout, max_short * self._layout.group
        # Tiles of different heights round differently, so with `batch_invariant` only the heads choose the height.
        least = layout.group if self._batch_invariant else all_rows
        tile_m = min([rows for rows in self._tiles if rows >= least], default=self._tiles[-1])
        # Packs get the tallest tile with one consumer, which is about as fast as a lower one if nothing is shared.
        pack_m = self._tiles[0] if self._tiles[0] == WGMMA_ROWS else WGMMA_ROWS // 2
        packs = self.may_pack and sequences > 1 and tile_m <= pack_m and 2 * layout.group <= pack_m
        tile_m = pack_m if packs else tile_m
        kernel = self._kernels.get((tile_m, packs)) or self._bind(tile_m, packs)
        rows = min(all_rows, tile_m)
        head_tiles = layout.kv_heads * (1 if slices else math.ceil(all_rows / tile_m))
        floats = (tile_m // 2 if packs else rows) * layout.traits.value_size
        rows = tile_m if packs else 0 if self._batch_invariant or not combines else rows
        split_bytes = 2 * head_tiles * rows * layout.partial_bytes  # a partial result for each end of a split
        spare_bytes = layout.workspace_bytes if spare_bytes is None else spare_bytes
        most = min(layout.gpu.multiprocessors // head_tiles, spare_bytes // (split_bytes + 32))
        # Sparse queries are equally long, and idle SMs then cost less than their large partial results would.
        is_whole = layout.traits.keys == "sparse" and MIN_BUSY_UNSPLIT * most <= sequences <= most
        splits = count_splits(most, 1 if slices else sequences)
        if is_whole or not combines:
            splits = min(sequences, max(most, 1))
        combining = min(math.ceil(floats / FLOATS_PER_COMBINE_CTA), COMBINE_CTAS_PER_SM) if combines else 0
        values = dict(variables or sizes._asdict())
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


class Persistent(QueueSchedule):
    """A CTA on each SM works through the queue, or finds its tiles without one."""

    def __init__(self, layout: Layout, span: Span = NO_ROUND, selection: Selection = EVERY_SEQUENCE) -> None:
        super().__init__(layout, layout.traits, persistent_tile_height(layout), span, selection)

    def _bind_attention(self) -> tuple[BoundKernel, int]:
        queueless = QueuelessParams(int32("is_queueless"), int32("claims"), RULE, self._selection)
        # Only the queue knows MLA's rounds, and which blocks `key_ranges` leaves out.
        needs_queue = self._traits.keys == "expanded" or self._traits.masked
        queue = WorkQueue(PARTIALS, QUEUE, () if needs_queue else queueless)
        attend, config = launch.bind(self._layout, self.tile_m, queue)
        return attend, config.tile_n

    def _launch_attention(self, kernel: BoundKernel, work_tiles: int, values: dict[str, int]) -> Launch:
        ctas = min(work_tiles, self._layout.gpu.multiprocessors)
        return kernel.at((ctas, 1, 0), values | {"l2_policy": NORMAL, "is_queueless": False, "claims": False})

    def plan_queueless(self, sizes: BatchSizes, max_short: int, is_even: bool, min_keys: int = 0) -> Stage:
        """Plan for the sequences of `plan`, in a short step. With `is_even` they are alike; see `cute.queueless`."""
        (_, attend, _), sms = self._kernels, self._layout.gpu.multiprocessors
        work_tiles = self.count_tiles(sizes, max_short, min_keys)
        claims = work_tiles > sms and not is_even
        values = sizes._asdict()
        values.update(max_short=max_short, min_keys=min_keys, l2_policy=NORMAL, is_queueless=True, claims=claims)
        return Stage([attend.at((max(1, min(work_tiles, sms)), 1, int(claims)), values)], {"work_queue": 4 * claims})

    def plan_round(self, sizes: BatchSizes, longest: int, spare_bytes: int) -> Stage:
        return self.plan(sizes, 0, longest, spare_bytes)
